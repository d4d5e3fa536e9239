"""`Tracing`, the settings that say where spans and metrics go, and how many spans there may be."""

from dataclasses import dataclass

from opentelemetry.metrics import Meter, MeterProvider
from opentelemetry.trace import Tracer, TracerProvider

from .._version import __version__
from ..errors import InputError

SCOPE = "aioqnn"


def tracer_of(provider: TracerProvider) -> Tracer:
    return provider.get_tracer(SCOPE, __version__)


def meter_of(provider: MeterProvider) -> Meter:
    return provider.get_meter(SCOPE, __version__)


@dataclass(frozen=True, kw_only=True)
class Tracing:
    """OpenTelemetry settings for a `Backend`.

        Backend("htp", profile="sampled", tracing=Tracing(op_spans_per_call=32))

    ``tracer_provider`` and ``meter_provider`` default to the global ones. The three limits keep
    aioqnn's spans from pushing the application's own out of an exporter's queue. Each `Backend`
    counts its spans separately.

    A call's costliest ops, and the groups that nest them by module or name, get up to
    ``op_spans_per_call`` spans together, and one more span stands for the rest. Past
    ``op_spans_per_second``, calls get no op spans. A call's stages are its ``queue``, ``device``
    and ``accelerator`` spans, and those of its parts. Past ``stage_spans_per_second``, calls get
    none of those either, only ``qnn.execute``. Failed calls have a reserve of a third as many
    again.
    """

    tracer_provider: TracerProvider | None = None
    meter_provider: MeterProvider | None = None
    op_spans_per_call: int = 128
    op_spans_per_second: int = 600
    stage_spans_per_second: int = 300

    def __post_init__(self) -> None:
        for name in ("op_spans_per_call", "op_spans_per_second", "stage_spans_per_second"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int) or value < 0:
                raise InputError(f"{name} must be a whole number, 0 or more, and is {value!r}.")
        for name, method in (("tracer_provider", "get_tracer"), ("meter_provider", "get_meter")):
            provider = getattr(self, name)
            if provider is not None and not hasattr(provider, method):
                raise InputError(
                    f"{name} must be an OpenTelemetry provider, with {method}(), "
                    f"and is a {type(provider).__name__}."
                )
