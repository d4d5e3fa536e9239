"""Compares two profiles, to find the ops that got slower or faster."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...errors import InputError
from .. import _fused as fused
from .. import _statistics as statistics
from .._data import ProfileData
from .._op import Op


class Change(NamedTuple):
    name: str
    type: str | None
    before: float | None  # medians; None where the op is absent
    after: float | None
    verdict: str  # "slower", "faster", "same", "new" or "gone"


class Comparison(NamedTuple):
    unit: str  # "cycles" or "seconds"
    total: Change
    # The fused groups, which decide; from the largest rise to the largest fall.
    groups: list[Change]
    ops: list[Change]  # the single ops; one is slower or faster only if its group is

    @property
    def slower(self) -> bool:
        return any(change.verdict == "slower" for change in (self.total, *self.groups))


class _Cost(NamedTuple):
    type: str | None
    median: float
    p95: float
    ops: Sequence[Op] = ()


def compare_profiles(
    before: ProfileData, after: ProfileData, threshold: float, min_share: float
) -> Comparison:
    """Find the ops that got slower or faster from the profile `before` to the profile `after`.

    A change counts if it is more than `threshold` of the op's lower cost, and at least `min_share`
    of a whole call's cost in `before`. Both are fractions. It must also be beyond the noise: the
    slower side's median over its runs must pass the faster side's p95.

    The result has both medians and a verdict, such as "slower" or "same", for the whole call, for
    each group of ops that the backend fused, and for each single op. An op that is not fused is a
    group of its own, and an op is slower or faster only if its group is too. If either profile has
    no ops, only the whole calls are compared. Costs are cycles if both have ops and every op has
    cycles, and otherwise seconds. Raises `InputError` if a profile has no timed run.
    """
    both = before, after
    in_cycles = all(p.ops and all(op.cycles is not None for op in p.ops) for p in both)
    with_ops = all(profile.ops for profile in both)
    totals = [_total(profile, in_cycles) for profile in both]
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

    def costs(group_names: Mapping[str, str] | None) -> list[dict[str, _Cost]]:
        return [_costs(profile, in_cycles, group_names) if with_ops else {} for profile in both]

    def changes(old: dict[str, _Cost], new: dict[str, _Cost]) -> list[Change]:
        found: list[Change] = []
        for name in old | new:
            if name in old and name in new and _are_other_ops(old[name].ops, new[name].ops):
                found += change(name, old[name], None), change(name, None, new[name])
            else:
                found.append(change(name, old.get(name), new.get(name)))
        return sorted(found, key=lambda one: (one.before or 0) - (one.after or 0))

    grouped = costs(_group_names(both))
    groups = changes(*grouped)
    judged = {
        (op.name, group.verdict)
        for group in groups
        for side in grouped
        if group.name in side
        for op in side[group.name].ops
    }
    ops = [
        op._replace(verdict="same")
        if op.verdict in ("slower", "faster") and (op.name, op.verdict) not in judged
        else op
        for op in changes(*costs(None))
    ]
    return Comparison("cycles" if in_cycles else "seconds", change("total", *totals), groups, ops)


def _total(profile: ProfileData, in_cycles: bool) -> _Cost:
    totals = [
        sum(op.cycles or 0 for op in run.ops) if in_cycles else run.duration
        for run in profile.runs
        if run.ops or not in_cycles
    ]
    median, p95 = statistics.percentile(totals, 0.5), statistics.percentile(totals, 0.95)
    if median is None or p95 is None:
        raise InputError(f"The profile of {profile.model} holds no timed run to compare.")
    return _Cost(None, median, p95)


def _group_names(profiles: Sequence[ProfileData]) -> dict[str, str]:
    """Map the name of each op that is fused in any of `profiles` to one name for its group.

    A group is ops that the backend ran as one, and it takes the name of its main op, such as the
    Conv of a Conv and a Relu. Ops that the compiler added are left out. Groups are compared as
    wholes. Otherwise cycles that only moved from one op of a group to another would count as a
    slower op.
    """
    joined: dict[str, str] = {}

    def group_of(name: str) -> str:
        while joined.get(name, name) != name:
            name = joined[name]
        return name

    for ops in (profile.ops for profile in profiles):
        for places in fused.groups_in(ops):
            main = group_of(fused.main_op([ops[at] for at in places]).name)
            # The name of an op that the compiler added may be another op's in the other profile.
            joined |= {group_of(ops[at].name): main for at in places if not ops[at].inserted}
    return {name: group_of(name) for name in joined}


def _are_other_ops(old: Sequence[Op], new: Sequence[Op]) -> bool:
    """Whether `old` and `new`, which have one name in two profiles, are in fact different ops.

    Each is one op, or several that the backend fused, for which the main op stands. They are
    different if the compiler added both and their input shapes differ. They are also different if
    their types are known and differ, unless just one ran on the host, which has other names for
    types. Different ops can share a name because a fused norm takes its ReduceMean's name, and
    because the compiler renumbers the ops that it adds.
    """
    one, other = fused.main_op(old), fused.main_op(new)
    if one.inserted and other.inserted and one.input_shapes != other.input_shapes:
        return True
    return bool(one.type and other.type) and one.type != other.type and one.host == other.host


def _costs(
    profile: ProfileData, in_cycles: bool, group_names: Mapping[str, str] | None
) -> dict[str, _Cost]:
    """A record for each op in `profile`, by name, with its type and its median and p95 cost.

    Costs are cycles if `in_cycles` is true, and seconds otherwise. A figure that the profile lacks
    is 0. If `group_names` is given, it maps the names of fused ops to that of their group, and each
    group gets one record, which lists all its ops.
    """

    def group_of(op: Op) -> str:
        return group_names.get(op.name, op.name) if group_names else op.name

    grouped = group_names is not None
    members: dict[str, list[Op]] = {}
    [labelled] = statistics.as_fused([profile.ops], profile.ops) if grouped else [profile.ops]
    for op, in_group in zip(profile.ops, labelled, strict=True):
        members.setdefault(group_of(in_group), []).append(op)
    costs = {}
    for row in statistics.group(profile._by_run(grouped), lambda op: (group_of(op), None)):
        median, p95 = (
            (row.cycles, row.cycles_p95) if in_cycles else (row.duration, row.duration_p95)
        )
        ops = members[row.name]
        op_type = fused.type_of(ops) if grouped else fused.main_op(ops).type
        costs[row.name] = _Cost(op_type, median or 0, p95 or 0, ops)
    return costs
