"""Computes the median and p95 cost of ops, and of groups of ops, over many profiled calls."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from . import _fused as fused
from ._op import Op, OpStatistics, description_of

Runs = Sequence[Sequence[Op]]


def percentile(values: Iterable[float | None], fraction: float) -> float | None:
    """The percentile of `values` at `fraction`, where 0.5 gives the median.

    Values that are None are skipped, and the result is None if none is left. It interpolates as
    NumPy does, but is far quicker on a handful of values.
    """
    known = sorted(value for value in values if value is not None)
    if not known:
        return None
    below, rest = divmod((len(known) - 1) * fraction, 1)
    low = known[int(below)]
    return low + (known[int(below) + 1] - low) * rest if rest else low


def whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def median_ops(runs: Runs) -> tuple[Op, ...]:
    """Combine `runs`, which has a list of ops for each profiled call, into one list of ops.

    Each op has its median cycles and duration, and they stay in the order in which they ran.
    """
    samples: dict[tuple[str, int], list[Op]] = {}
    for ops in runs:
        for key, op in _keyed(ops):
            samples.setdefault(key, []).append(op)
    return tuple(
        ops[0]._replace(
            cycles=whole(percentile((op.cycles for op in ops), 0.5)),
            duration=percentile((op.duration for op in ops), 0.5),
            estimated=any(op.estimated for op in ops),
        )
        for ops in samples.values()
    )


def _keyed(ops: Sequence[Op]) -> Iterator[tuple[tuple[str, int], Op]]:
    """Yield each of one call's `ops` as a pair: a key that is equal in every call, and the op.

    The key is the op's QNN node name, and how many times that name has come so far, since two parts
    of a model may use one name.
    """
    seen: Counter[str] = Counter()
    for op in ops:
        seen[op.node] += 1
        yield (op.node, seen[op.node]), op


def as_fused(runs: Runs, medians: Sequence[Op]) -> Runs:
    """Copy `runs`, and relabel the ops that the backend fused so that they add up as one.

    `runs` has a list of ops for each profiled call. Each fused op keeps its cost. It gets the name,
    module and shapes of its group's main op, such as the Conv, and a joint type such as
    ``Conv2d+Relu``. The groups are found in `medians`, the same ops with their median costs, so
    that every call has the same groups.
    """
    keys = [key for key, _ in _keyed(medians)]
    groups: dict[tuple[str, int], tuple[Op, str | None]] = {}
    for places in fused.groups_in(medians):
        members = [medians[at] for at in places]
        called = fused.main_op(members), fused.type_of(members)
        groups.update(dict.fromkeys((keys[at] for at in places), called))

    def relabelled(op: Op, main: Op, kind: str | None) -> Op:
        return op._replace(
            name=main.name, type=kind, inserted=main.inserted, **description_of(main)
        )

    return [
        [relabelled(op, *groups[key]) if key in groups else op for key, op in _keyed(ops)]
        for ops in runs
    ]


def group(
    runs: Runs, label: Callable[[Op], tuple[str, str | None]], *, unfused: Runs = ()
) -> tuple[OpStatistics, ...]:
    """Group ops into rows, and return each row's median and p95 cost, costliest first.

    `runs` has a list of ops for each profiled call. `label` gives the name and the type of the row
    that an op belongs in. A row's ops are added up within each call, and the percentiles are taken
    over the calls.

    In `runs`, ops that the backend fused may have been renamed to share one name. `unfused` has the
    same ops under their original names. If it is given, a row also has the module, shapes and dtype
    of its first op, and lists the original names of its other ops as ``fused``.
    """
    samples: dict[tuple[str, str | None], list[list[Op]]] = {}
    for ops in runs:
        members: dict[tuple[str, str | None], list[Op]] = {}
        for op in ops:
            members.setdefault(label(op), []).append(op)
        for key, its in members.items():
            samples.setdefault(key, []).append(its)

    own_names = {
        id(op): own.name
        for ops, own_ops in zip(runs, unfused, strict=False)
        for op, own in zip(ops, own_ops, strict=True)
    }
    rows = []
    for (name, op_type), per_run in samples.items():
        cycles = [_total(op.cycles for op in ops) for ops in per_run]
        durations = [_total(op.duration for op in ops) for ops in per_run]
        rows.append(
            OpStatistics(
                name=name,
                type=op_type,
                op_count=max(map(len, per_run)),
                share=0.0,
                cycles=whole(percentile(cycles, 0.5)),
                cycles_p95=whole(percentile(cycles, 0.95)),
                duration=percentile(durations, 0.5),
                duration_p95=percentile(durations, 0.95),
                estimated=any(op.estimated for ops in per_run for op in ops),
            )
        )
        if unfused:
            others = dict.fromkeys(own_names[id(op)] for op in per_run[0])
            others.pop(name, None)
            rows[-1] = rows[-1]._replace(**description_of(per_run[0][0]), fused=tuple(others))
    weights = costs(rows)
    total = sum(weights) or 1
    rows = [row._replace(share=weight / total) for row, weight in zip(rows, weights, strict=True)]
    return tuple(sorted(rows, key=lambda row: -row.share))


def costs(rows: Sequence[Op] | Sequence[OpStatistics]) -> list[float]:
    """A cost by which to rank each of `rows`: cycles if all rows have them, and else seconds."""
    if all(row.cycles is not None for row in rows):
        return [row.cycles or 0 for row in rows]
    return [row.duration or 0 for row in rows]


def prefix(name: str, depth: int) -> str:
    """The first `depth` components of an op's name.

    With 2, "/encoder/layer.0/MatMul" gives "/encoder/layer.0".
    """
    return "/".join(name.split("/")[: depth + name.startswith("/")])


def _total(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
