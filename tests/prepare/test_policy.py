"""What a load logs about a model in which the check found no fault."""

import pytest

from aioqnn._model.options import ModelOptions
from aioqnn._model.report import AccuracyReport, OutputAccuracy
from aioqnn._prepare.policy import announce

OFF = "Its outputs are up to 20% off, and no node is at fault: rounding can do that much."
EMULATED = "The emulator's faults may not be a device's, and a device may have its own."


@pytest.mark.parametrize(
    "notes, logged",
    [
        ((OFF, EMULATED), [f"No fault was found in m. {OFF}"]),
        ((EMULATED, OFF), [f"No fault was found in m. {OFF}"]),  # the reports of several sizes
        ((EMULATED,), []),  # probabilities near zero are far off only as a share of their peak
        ((), []),
    ],
)
def test_outputs_that_are_far_off_get_a_warning_only_with_its_explanation(caplog, notes, logged):
    report = AccuracyReport("m", "", "", {"y": OutputAccuracy(0.99, 1e-6, 0.2)}, notes=notes)
    announce(report, ModelOptions().policy)
    assert caplog.messages == logged
