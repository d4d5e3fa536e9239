"""Acts on a load's accuracy report: raises for a fault, and warns of a model that is unchecked."""

import logging
import sys
import warnings

from .._model.options import Policy
from .._model.report import OUTPUTS_OFF, RANDOM, AccuracyReport
from ..errors import AccuracyWarning, ModelError

_logger = logging.getLogger("aioqnn.accuracy")

_MOST_CULPRITS = 3
# Outputs that are further off than this get a line in the log, though no node is at fault.
_NOTABLE = 0.1
_COMPILE_AGAIN = (
    " This model came compiled, so no option of a load can mend it. Compile it again with the "
    "default options, or load it with verify=False to run it as it is."
)


def announce(
    report: AccuracyReport | None,
    policy: Policy,
    *,
    came_compiled: bool = False,
    warns: bool = True,
) -> AccuracyReport | None:
    """Raise `ModelError` if the accuracy `report` has an unmended fault. Otherwise return it.

    If the check could not run, this raises when `policy` requires one, and otherwise warns unless
    `warns` is False. Outputs that are far off, though no node is at fault, may get a line in the
    log. `came_compiled` says that the user gave a compiled model, which changes the error's advice.

    If `policy` wants no check, or there is no report, it does nothing and returns None.
    """
    if report is None or policy.check == "never":
        return None
    if report.culprits:
        raise ModelError(_refusal(report) + (_COMPILE_AGAIN if came_compiled else ""))
    if absurd := next((one for one in report.moved if one.kind == "scale"), None):
        _logger.warning("%s gives useless answers, as it does on the CPU. %s", report.model, absurd)
    if not report.checked:
        unchecked = " ".join([f"{report.model} is unchecked.", *report.notes[:1]])
        if policy.check == "required":
            raise ModelError(f"{unchecked} To run it without a check, load it with verify=False.")
        remedy = "Nothing has shown its results to be right. To accept that, pass verify=False."
        if warns:
            warnings.warn(f"{unchecked} {remedy}", AccuracyWarning, _users_level())
    elif any(not one.relative_error < _NOTABLE for one in report.outputs.values()):
        # With no such note, the error is one that does not count, as in tiny probabilities.
        for start, level in ((OUTPUTS_OFF, logging.WARNING), (RANDOM, logging.INFO)):
            if why := next((note for note in report.notes if note.startswith(start)), None):
                _logger.log(level, "No fault was found in %s. %s", report.model, why)
    return report


def _refusal(report: AccuracyReport) -> str:
    """The error message for a model whose accuracy `report` has faults.

    It gives the first three with their remedies, and says where and on what the model was checked.
    """
    kinds = {culprit.kind for culprit in report.culprits}
    verdict = "may give wrong results" if kinds == {"hazard"} else "gives wrong results"
    if "crash" in kinds:
        verdict = "crashes"
    found = [str(culprit) for culprit in report.culprits]
    more = len(found) - _MOST_CULPRITS
    lines = [f"{report.model} {verdict}.", *found[:_MOST_CULPRITS]]
    lines += [f"There are {more} more, which `aioqnn check` lists."] if more > 0 else []
    lines += [f"It was checked on {report.where}, with {report.inputs}."] if report.inputs else []
    return " ".join(lines)


def _users_level() -> int:
    """The `stacklevel` that points a warning at the user's code, past aioqnn and contextlib."""
    level, frame = 1, sys._getframe(1)  # noqa: SLF001
    while frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("aioqnn", "contextlib"):
            break
        level, frame = level + 1, frame.f_back
    return level
