"""Tells whoever loads a model what its check found."""

import logging
import sys
import warnings

from ...errors import AccuracyWarning, ModelError
from .options import Verify
from .report import RANDOM, AccuracyReport

_logger = logging.getLogger("aioqnn.accuracy")

_MOST_CULPRITS = 3
# Outputs that are further off than this get a line in the log, though no node is at fault.
_NOTABLE = 0.1


def _refuse_if_wrong(report: AccuracyReport | None, verify: Verify) -> None:
    """A crash is refused unless `verify` is False, and any other fault if it asks for a check."""
    if report is None or verify is False:
        return
    kinds = {culprit.kind for culprit in report.culprits} - {"hazard"}
    if "crash" in kinds:
        raise ModelError(_message(report, "crashes"))
    if kinds and verify is not None:
        raise ModelError(_message(report, "gives wrong results"))


def announce(report: AccuracyReport | None, verify: Verify) -> AccuracyReport | None:
    """Raise or warn, in the name of the first caller outside aioqnn. Gives it if a check ran."""
    _refuse_if_wrong(report, verify)
    if report is None:
        return None
    if report.culprits:
        warnings.warn(_message(report, "may give wrong results"), AccuracyWarning, _users_level())
    elif report.inputs and not report.outputs:
        _logger.warning("%s is unchecked. %s", report.model, report.notes[0])
    elif any(not one.relative_error < _NOTABLE for one in report.outputs.values()):
        why = "".join(report.notes[:1])
        level = logging.INFO if why.startswith(RANDOM) else logging.WARNING
        _logger.log(level, "No fault was found in %s. %s", report.model, why)
    return report if report.inputs else None


def _message(report: AccuracyReport, verdict: str) -> str:
    found = [str(culprit) for culprit in report.culprits]
    more = len(found) - _MOST_CULPRITS
    lines = [f"{report.model} {verdict}.", *found[:_MOST_CULPRITS]]
    lines += [f"There are {more} more, which `aioqnn check` lists."] if more > 0 else []
    lines += [f"It was checked on {report.where}, with {report.inputs}."] if report.inputs else []
    return " ".join(lines)


def _users_level() -> int:
    """The `stacklevel` that passes over aioqnn's frames, and those of `async with`."""
    level, frame = 1, sys._getframe(1)  # noqa: SLF001
    while frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("aioqnn", "contextlib"):
            break
        level, frame = level + 1, frame.f_back
    return level
