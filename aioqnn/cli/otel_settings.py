"""Checking the ``OTEL_*`` variables before OpenTelemetry's packages read them.

The specification says to warn of a value that is not understood, and to go on as if it were unset.
The Python packages raise for many instead, some while they are being imported.
"""

import math
import os
import re
from collections.abc import Callable, Collection
from importlib.metadata import entry_points

from aioqnn.cli import terminal

_Check = Callable[[str], str | None]
"""Checks a variable's value, and may return its standard spelling. Raises ValueError if bad."""

_LARGEST = 2**31 - 1  # the specification's limit for integers
_BATCH, _QUEUE = "OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "OTEL_BSP_MAX_QUEUE_SIZE"
_DEFAULT_BATCH, _DEFAULT_QUEUE = 512, 2048


def setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def warn(text: str) -> None:
    terminal.note("warning", text)


def drop_invalid() -> None:
    """Remove from the environment the ``OTEL_*`` values that OpenTelemetry would raise for.

    Each gets a warning. Empty variables are removed too, and valid values get their standard
    spelling.
    """
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        if not (value := setting(name)):
            del os.environ[name]  # empty means unset
            continue
        for pattern, check in _CHECKS.items():
            if re.fullmatch(f"OTEL_(?:{pattern})", name):
                try:
                    os.environ[name] = check(value) or value
                except ValueError as expected:
                    warn(f'{name} is ignored: it is "{value}", and must be {expected}.')
                    del os.environ[name]
    keep_installed("OTEL_PROPAGATORS", "opentelemetry_propagator", ["none"])
    keep_installed("OTEL_PYTHON_TRACER_PROVIDER", "opentelemetry_tracer_provider")
    keep_installed("OTEL_PYTHON_METER_PROVIDER", "opentelemetry_meter_provider")
    _fit_batch_in_queue()


def keep_installed(variable: str, group: str, also: Collection[str] = ()) -> None:
    """Remove the names that nothing provides from `variable`, a comma-separated environment list.

    A name stays if it is an installed entry point of `group`, or is in `also`. Each other name gets
    a warning, and the variable is unset if none is left.
    """
    if not setting(variable):
        return
    known = {*entry_points(group=group).names, *also}
    kept = []
    for typed in filter(None, map(str.strip, setting(variable).split(","))):
        if (name := typed if typed in known else typed.lower()) in known:
            kept.append(name)
        else:
            warn(
                f'"{typed}" in {variable} is ignored, since no installed package provides it. '
                f"The choices are: {', '.join(sorted(known))}."
            )
    if kept:
        os.environ[variable] = ",".join(dict.fromkeys(kept))
    else:
        del os.environ[variable]


def _fit_batch_in_queue() -> None:
    queue = int(setting(_QUEUE) or _DEFAULT_QUEUE)
    if int(setting(_BATCH) or _DEFAULT_BATCH) > queue:
        if setting(_BATCH):
            warn(f"{_BATCH} is lowered to {queue}, the size of the queue.")
        os.environ[_BATCH] = str(queue)


def _one_of(*choices: str) -> _Check:
    def check(value: str) -> str:
        if value.lower() not in choices:
            raise ValueError(" or ".join(choices))
        return value.lower()

    return check


def _number(kind: Callable[[str], float], least: float, most: float, expected: str) -> _Check:
    def check(value: str) -> None:
        try:
            number = kind(value)
        except ValueError:
            number = math.nan
        if not least <= number <= most:
            raise ValueError(expected)

    return check


def _sampler_argument(value: str) -> None:
    if setting("OTEL_TRACES_SAMPLER").lower().endswith("traceidratio"):
        _number(float, 0, 1, "a number from 0 to 1")(value)


_CHECKS: dict[str, _Check] = {
    "EXPORTER_OTLP_(TRACES_|METRICS_)?PROTOCOL": _one_of("http/protobuf", "grpc"),
    "EXPORTER_OTLP_(TRACES_|METRICS_)?COMPRESSION": _one_of("gzip", "deflate", "none"),
    "EXPORTER_OTLP_(TRACES_|METRICS_)?TIMEOUT|METRIC_EXPORT_(INTERVAL|TIMEOUT)": _number(
        float, 1e-3, _LARGEST, "a number above 0"
    ),
    "BSP_.*|EXPORTER_ZIPKIN_TIMEOUT": _number(int, 1, _LARGEST, "a whole number above 0"),
    ".*_(COUNT|LENGTH)_LIMIT": _number(int, 0, _LARGEST, "a whole number, 0 or more"),
    "METRICS_EXEMPLAR_FILTER": _one_of("trace_based", "always_on", "always_off"),
    "TRACES_SAMPLER_ARG": _sampler_argument,
}
