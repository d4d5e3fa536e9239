"""A short storm. storm.py runs a long one."""

from tests.conformance import MODES

from .storm import storm


async def test_a_storm_leaves_nothing_wrong_lost_or_leaked(rig, mode):
    outcomes = await storm(rig, seed=MODES.index(mode), calls=800)
    assert min(outcomes[outcome] for outcome in ("completed", "cancelled", "timed_out")) > 0
    assert rig.qnn.gauge("restarts") > 0
