"""Advice on how to make a model faster.

Each piece of advice, a finding, rests on a figure in the model's profile.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._words import plural
from . import _events as events
from . import _fused as fused
from . import _statistics as statistics
from ._data import ProfileData
from ._op import Op

_LEAST_SHARE = 0.03
_LEAST_WAIT = 0.2  # as a share of a call's time
_LEAST_WAIT_SECONDS = 0.001  # waking a lane takes a part of this
_LEAST_PADDING = 0.2
_MOST_FINDINGS = 5

_MEANS = {"ReduceMean", "ReduceSum"}
_ROOTS = {"ElementWiseSquareRoot", "ElementWiseRsqrt", "ElementWiseUnary"}
_PIECES_OF_A_NORM = _MEANS | fused.HELPERS


class Finding(NamedTuple):
    """One piece of advice from a profile on how to make the model faster.

    It has a ``cause`` of slowness, that cause's ``share`` from 0 to 1, and a ``remedy``. The text
    of ``cause`` says what the share is a part of: the ops' time, a call's time, or the size that
    ran. ``kind`` is a short name for the cause, such as ``"padding"``.
    """

    kind: str
    share: float
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.share:.0%} {self.cause}. {self.remedy}."


def findings(profile: ProfileData) -> tuple[Finding, ...]:
    found = [*_in_ops(profile.ops), *_on_the_host(profile), *_padding(profile), *_queue(profile)]
    found = [finding for finding in found if finding.share >= _LEAST_SHARE]
    return tuple(sorted(found, key=lambda finding: -finding.share)[:_MOST_FINDINGS])


def _in_ops(ops: Sequence[Op]) -> Iterator[Finding]:
    costs = statistics.costs(ops)
    total = sum(costs) or 1
    # The cycles of these belong to the op that they were fused with.
    grouped = {at for group in fused.groups_in(ops) for at in group}
    alone = [at for at, op in enumerate(ops) if at not in grouped and not op.host and costs[at]]

    def finding(kind: str, places: list[int], what: str, remedy: str) -> Iterator[Finding]:
        if places:
            heaviest = ops[max(places, key=costs.__getitem__)].name
            count = f"{len(places):,} ops, the heaviest" if len(places) > 1 else "the op"
            cause = f'of the ops\' time goes to {what} ({count} "{heaviest}")'
            yield Finding(kind, sum(costs[at] for at in places) / total, cause, remedy)

    transposes = [at for at in alone if ops[at].type == "Transpose"]
    # ONNX Runtime also renames a model's own transposes when it moves them.
    of_images = any(word in (op.type or "") for op in ops for word in ("Conv2", "Pool", "Resize"))
    added = {at for at in transposes if of_images and ops[at].inserted}
    yield from finding(
        "layout",
        sorted(added),
        "transposes that the compiler added, as the backend keeps channels last",
        "Export with channels-last (NHWC) inputs and outputs, and avoid reshapes between "
        "convolutions",
    )
    yield from finding(
        "transposes",
        [at for at in transposes if at not in added],
        "transposes",
        "Store weights and caches in the order in which they are read, and join transposes that "
        "follow each other",
    )
    yield from finding(
        "conversions",
        [at for at in alone if ops[at].type in fused.CONVERSIONS],
        "conversions between types",
        "Keep neighbouring ops in one type: export with int32 for int64, and quantize the ops, "
        "inputs and outputs to one width",
    )
    yield from finding(
        "norm",
        sorted(_norms(ops).intersection(alone)),
        "normalization that runs as separate ops",
        "Export each norm as one LayerNormalization (opset 17) or RMSNormalization (opset 23), "
        "before quantizing",
    )


def _norms(ops: Sequence[Op]) -> set[int]:
    """Find the LayerNorms and RMSNorms that are computed by several small ops.

    Such ops are a mean, a square root and a division, for example. `ops` has the ops of one
    profiled call. Returns one set with the indexes in `ops` of the small ops of all those norms.
    """
    readers = fused.readers_of(ops)
    sources: list[list[int]] = [[] for _ in ops]
    for at, its in enumerate(readers):
        for reader in its:
            sources[reader].append(at)

    def is_piece(at: int) -> bool:
        kind = ops[at].type or ""
        return kind in _PIECES_OF_A_NORM or kind.startswith("ElementWise")

    def near(start: int, links: list[list[int]], steps: int) -> list[int]:
        path = [start]
        while len(path) <= steps and (on := [at for at in links[path[-1]] if is_piece(at)]):
            path.append(min(on, key=lambda at: abs(at - path[-1])))
        return path[1:]

    pieces: set[int] = set()
    for root in (at for at, op in enumerate(ops) if op.type in _ROOTS):
        before, after = near(root, sources, 5), near(root, readers, 1)
        means = [step for step, at in enumerate(before) if ops[at].type in _MEANS]
        if means and means[0] < 2 and len(before) > means[0] + 1 and after:
            # Back to the square, or to the first mean of a LayerNorm.
            pieces.update(before[: max(means[0] + 2, means[-1] + 1)], [root], after)
    return pieces


def _on_the_host(profile: ProfileData) -> Iterator[Finding]:
    def hosted(run: ProfileData) -> list[float]:
        return [row.value / 1e6 for row in run._rows if row.type == events.HOST_PART]

    shares = (sum(hosted(run)) / run.duration for run in profile.runs if run.duration)
    if share := statistics.percentile(shares, 0.5):
        count = len(hosted(profile.runs[0]))
        common = Counter(op.type for op in profile.ops if op.host and op.type).most_common(4)
        types = f" ({', '.join(kind for kind, _ in common)})" if common else ""
        yield Finding(
            "host",
            share,
            f"of a call goes to {plural(count, 'part')} on the host{types}",
            "graph.parts says why each is there: write those nodes with ops that the backend "
            "takes, or move them out of the model",
        )


def _padding(profile: ProfileData) -> Iterator[Finding]:
    if (profile.padding or 0) >= _LEAST_PADDING:
        yield Finding(
            "padding",
            profile.padding or 0,
            f"of the size that ran{f' ({profile.size})' * bool(profile.size)} is padding",
            "Add a size to dims that is closer to these inputs",
        )


def _queue(profile: ProfileData) -> Iterator[Finding]:
    waited = profile.queued or 0
    share = waited / (waited + (profile.duration or 0) or 1)
    if profile.duration and waited >= _LEAST_WAIT_SECONDS and share >= _LEAST_WAIT:
        yield Finding(
            "queue",
            share,
            "of a call passes in the queue, before the backend takes it",
            'Keep fewer calls in flight, or give this one priority="high". If it runs alone, '
            "pass inputs that need no conversion",
        )
