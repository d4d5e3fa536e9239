"""Builds a span for each part of a model that ran in a call, with the part's ops inside."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol

from ..profile import _parts as parts
from ..profile._data import read_in_steps
from ..profile._groups import nesting_in_steps
from ..profile._ops import Run
from ..profile._profile import Profile
from ..profile._timeline import Attributes, Interval, Window, span_count

#: A model may have hundreds of parts, and would never fit the budget. The longest get spans.
MAX_PARTS = 32

#: A part's reason may quote the compiler's log, with its paths, and figures that the check found
#: with the user's inputs. A span gets only those of these phrases that the reason holds.
_REASONS = (
    "is refused by the backend",
    "crashes the compiler",
    "fails to compile",
    "computes in floats, and this chip has only integers",
    "gives a size that depends on the data",
    "gives a size that is known only when it runs",
    "takes a tensor that cannot go to the backend",
    "is in a part too small to pay for a trip to the backend",
    "are constants or inputs passed straight through",
    "is an output that never changes",
    "the compiled model has these nodes outside its QNN graphs",
    "no size that is compiled fits this call's shape",
    "differs",
    "overflows",
)


class PartLike(Protocol):
    """The attributes of `aioqnn.Part` that a part's span shows.

    They say where the part runs, which nodes it has, and why it runs there. This layer cannot
    import that class.
    """

    @property
    def backend(self) -> str: ...

    @property
    def nodes(self) -> Sequence[str]: ...

    @property
    def reason(self) -> str | None: ...


class Ran(NamedTuple):
    """One part of a model that ran in a call.

    `number` is the part's position in the order of running, from 0. `part` says where it runs,
    which nodes it has and why it runs there. `window` is its start and end, in microseconds since
    the Unix epoch.
    """

    number: int
    part: PartLike
    window: Window


def name_of(index: int, part: PartLike) -> str:
    return f"part {index} ({part.backend})"


def longest(ran: list[Ran]) -> list[Ran]:
    """Choose which of the parts that ran in a call get spans: the `MAX_PARTS` that took longest.

    They are returned in the order in which they ran.
    """
    by_length = sorted(ran, key=lambda each: each.window[0] - each.window[1])
    return sorted(by_length[:MAX_PARTS], key=lambda each: each.number)


def intervals(
    ran: Sequence[Ran],
    profile: Profile | None,
    max_ops: int,
    spend: Callable[[int], None],
    clocks: Sequence[int],
) -> Generator[None, None, list[Interval]]:
    """Build an `Interval`, which describes a span to be written, for each of the parts in `ran`.

    With the call's `profile`, the slowest ops get intervals inside their parts, about `max_ops` in
    all. `spend` is called with the number of those intervals, to charge them to the limit on spans.
    QNN does not say which clock its timestamps use, so `clocks` has the offsets, in microseconds,
    to try for converting them to wall-clock time.

    This generator yields wherever the event loop may take a turn, and returns the list.
    """
    runs = [Run({}, None, host=each.part.backend == "onnxruntime") for each in ran]
    if profile is not None:
        read = yield from read_in_steps(profile, parts.PartRuns, first_op_only=not max_ops)
        runs = [read[each.number][1] for each in ran]
    for run in runs if max_ops else ():
        yield from nesting_in_steps(run)
    quotas = parts.share_out(runs, max_ops) if max_ops else [0] * len(runs)
    spend(sum(n and span_count(run, n) for run, n in zip(runs, quotas, strict=True)))
    made = []
    for (index, part, window), run, quota in zip(ran, runs, quotas, strict=True):
        interval = parts.interval(name_of(index, part), run, window, quota, clocks)
        if not max_ops:  # the ops were skipped, so their count is unknown
            interval = interval._replace(children=[_uncounted(one) for one in interval.children])
        made.append(interval._replace(attributes=interval.attributes | _attributes(index, part)))
        yield
    return made


def _uncounted(interval: Interval) -> Interval:
    kept = {key: value for key, value in interval.attributes.items() if "qnn.ops." not in key}
    return interval._replace(attributes=kept)


def _attributes(index: int, part: PartLike) -> Attributes:
    attributes: Attributes = {
        "qnn.part.index": index,
        "qnn.part.backend": part.backend,
        "qnn.part.nodes": len(part.nodes),
    }
    if part.reason:
        known = [phrase for phrase in _REASONS if phrase in part.reason]
        attributes["qnn.part.reason"] = "; ".join(known) or "other"
    return attributes
