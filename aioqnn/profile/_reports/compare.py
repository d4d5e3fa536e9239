"""Which ops got slower from one profile to another."""

from typing import NamedTuple

from ...errors import InputError
from .. import _statistics as statistics
from .._data import ProfileData


class Change(NamedTuple):
    name: str
    type: str | None
    before: float | None  # medians; None where the op is absent
    after: float | None
    verdict: str  # "slower", "faster", "same", "new" or "gone"


class Comparison(NamedTuple):
    unit: str  # "cycles" or "seconds"
    total: Change
    ops: list[Change]  # from the largest rise to the largest fall

    @property
    def slower(self) -> bool:
        return any(change.verdict == "slower" for change in (self.total, *self.ops))


class _Cost(NamedTuple):
    type: str | None
    median: float
    p95: float


def compare_profiles(
    before: ProfileData, after: ProfileData, threshold: float, min_share: float
) -> Comparison:
    """A change counts if it is more than `threshold` of the op, at least `min_share` of the whole
    run, and beyond the noise: the slower side's median must pass the faster side's p95.
    """
    both = before, after
    counted = all(p.ops and all(op.cycles is not None for op in p.ops) for p in both)
    with_ops = all(profile.ops for profile in both)
    totals = [_total(profile, counted) for profile in both]
    floor = totals[0].median * min_share

    def change(name: str, old: _Cost | None, new: _Cost | None) -> Change:
        if old is None or new is None:
            verdict = "new" if old is None else "gone"
        else:
            low, high = sorted((old, new), key=lambda cost: cost.median)
            rise = high.median - low.median
            counts = rise > low.median * threshold and rise >= floor and high.median > low.p95
            verdict = "same" if not counts else "slower" if high is new else "faster"
        op_type = (new.type if new else None) or (old.type if old else None)
        return Change(
            name, op_type, old.median if old else None, new.median if new else None, verdict
        )

    old, new = (_costs(profile, counted) if with_ops else {} for profile in both)
    ops = [change(name, old.get(name), new.get(name)) for name in old | new]
    ops.sort(key=lambda op: (op.before or 0) - (op.after or 0))
    return Comparison("cycles" if counted else "seconds", change("total", *totals), ops)


def _total(profile: ProfileData, counted: bool) -> _Cost:
    totals = [
        sum(op.cycles or 0 for op in run.ops) if counted else run.duration
        for run in profile.runs
        if run.ops or not counted
    ]
    median, p95 = statistics.percentile(totals, 0.5), statistics.percentile(totals, 0.95)
    if median is None or p95 is None:
        raise InputError(f"The profile of {profile.model} holds no timed run to compare.")
    return _Cost(None, median, p95)


def _costs(profile: ProfileData, counted: bool) -> dict[str, _Cost]:
    types = {op.name: op.type for op in profile.ops}
    return {
        row.name: _Cost(types[row.name], row.cycles or 0, row.cycles_p95 or 0)
        if counted
        else _Cost(types[row.name], row.duration or 0, row.duration_p95 or 0)
        for row in statistics.group(profile._ops_by_run(), lambda op: (op.name, None))
    }
