"""Nests a call's ops in groups by their module or name prefix, as in a flame graph.

It also chooses which ops and groups get spans.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._op import Op
from ._ops import Run

Path = tuple[str, ...]

_MAX_DEPTH = 8
#: A group of fewer ops would add a row and hide next to nothing.
_SMALLEST_GROUP = 4
_OPS_PER_STEP = 32


class Group(NamedTuple):
    path: Path
    parent: int  #: the index of the group that holds it, or -1
    ops: NDArray[np.intp]  #: the indices of all the ops in it and in its groups


class Nesting(NamedTuple):
    groups: list[Group]  #: each after its parent
    parents: list[int]  #: for each op, the innermost group that holds it, or -1
    #: The weight of each group and then of each op. No group is lighter than what it holds.
    weights: NDArray[np.float64]

    def heaviest(self, most: int) -> tuple[list[int], list[int]]:
        """Choose the costliest ops and groups of ops to get spans, up to `most` in all.

        A group is the ops that share a PyTorch module or a prefix of their names. Returns two
        lists: the indexes of the chosen groups in `self.groups`, and those of the chosen ops among
        the call's ops. A group costs at least as much as any of its members, so the groups around a
        chosen op are always chosen too.
        """
        chosen = np.sort(np.argsort(-self.weights, kind="stable")[:most]).tolist()
        count = len(self.groups)
        return [at for at in chosen if at < count], [at - count for at in chosen if at >= count]


_nestings: weakref.WeakKeyDictionary[Run, Nesting] = weakref.WeakKeyDictionary()


def nesting_of(run: Run) -> Nesting:
    for _ in nesting_in_steps(run):
        pass
    return _nestings[run]


def nesting_in_steps(run: Run) -> Iterator[None]:
    """Nest the ops of one call, `run`, in groups by their module or the prefix of their names.

    The result is cached for `nesting_of` to return. This generator yields often, so that the event
    loop can run meanwhile.
    """
    if run in _nestings:
        return
    yield from run.reading_details()
    members: dict[Path, list[int]] = {}
    for index in range(len(run.nodes)):
        for prefix in _prefixes(run.op(index)):
            members.setdefault(prefix, []).append(index)
        if index % _OPS_PER_STEP == 0:
            yield
    groups: list[Group] = []
    parents, weights = [-1] * len(run.nodes), np.nan_to_num(run.weights)
    totals: list[float] = []
    for path, ops in members.items():  # a prefix comes before its longer ones
        parent = parents[ops[0]]
        if parent >= 0 and len(groups[parent].ops) == len(ops):  # the same ops: one row for both
            groups[parent] = groups[parent]._replace(path=path)
        elif len(ops) >= _SMALLEST_GROUP:
            for index in ops:
                parents[index] = len(groups)
            groups.append(Group(path, parent, np.array(ops)))
            total = weights[ops].sum().item()
            totals.append(total if parent < 0 else min(total, totals[parent]))  # despite rounding
            yield
    _nestings[run] = Nesting(groups, parents, np.concatenate([totals, weights]))


def _prefixes(op: Op) -> list[Path]:
    if op.module:
        return _module_prefixes(op.module)
    return _name_prefixes(op.name.rpartition("/")[0])


@functools.lru_cache(maxsize=4096)
def _module_prefixes(module: str) -> list[Path]:
    """List each prefix of a PyTorch module's dotted name as a tuple of levels, shortest first.

    A number stays with the word before it. So ``encoder.layer.0`` gives ``("encoder",)`` and
    ``("encoder", "layer.0")``. Levels past `_MAX_DEPTH` are left out.
    """
    levels: list[str] = []
    for word in module.split("."):
        if levels and word.isdecimal() and not levels[-1][-1:].isdecimal():
            levels[-1] += f".{word}"
        else:
            levels.append(word)
    return _name_prefixes("/".join(levels))


@functools.lru_cache(maxsize=4096)
def _name_prefixes(folder: str) -> list[Path]:
    levels = tuple(filter(None, folder.split("/")))[:_MAX_DEPTH]
    return [levels[: depth + 1] for depth in range(len(levels))]
