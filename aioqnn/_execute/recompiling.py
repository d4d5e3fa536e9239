"""Decides when a size whose calls differ from the CPU's is compiled again, and does that.

docs/accuracy.md states the rules, under "Real calls".
"""

import collections
from collections.abc import Callable, Mapping, Sequence

from .._dispatch.call import Call
from .._model.arrays import Tensors
from .._model.ranges import Ranges, Signature, is_finite, signature_of
from .._runtime.background import Task
from .._runtime.jit import Jit, OneSize, placement_of
from .._runtime.placing import PlacedGraph
from .._telemetry.operations import Operation
from .runner import Runner

#: The model is compiled again if most of this many calls have failed.
_RECENT_CALLS = 32
#: How often a size may be recompiled in one process to move faulty nodes to the host.
_MOST_RECOMPILES = 16


class Version:
    """One compile of a size, with its `runner` and the input peaks that it has been checked on.

    `placed` is that compile as it is loaded on the device. `jit` holds the model's history of
    checked calls, from which `ranges` comes. A recompile that moves nodes to the host replaces this
    with a new version, and sets `is_retired`. `calls` counts the calls that are running on it.
    `takes_raw` says that it stores its tensors as the first version did, so that calls with
    ``raw=True`` need no converting.
    """

    def __init__(self, jit: Jit, placed: OneSize, runner: Runner) -> None:
        self.placed, self.runner = placed, runner
        self.interface = placed.interface if isinstance(placed, PlacedGraph) else placed.model
        self.placement = placement_of(self.interface)
        self.ranges: Ranges = jit.history.ranges(self.placement)
        self.calls = 0
        self.is_retired = False
        self.takes_raw = True


class Recompiler:
    """Compiles one size of a model again when its calls keep differing from the CPU's answers.

    The compiler then checks the model on such a call's inputs, and moves the nodes at fault to the
    host. One odd call among good ones moves nothing. `jit` holds the original ONNX model and runs
    its compiles. `dims` has the size's value for each open dimension.
    """

    def __init__(self, jit: Jit, dims: Mapping[str, int]) -> None:
        self._jit, self._dims = jit, dims
        #: The latest recompile, which may have ended.
        self.task: Task[None] | None = None
        self._failures: collections.deque[bool] = collections.deque(maxlen=_RECENT_CALLS)
        self._is_for_lone_failure = False
        self._done_for: set[Signature] = set()
        self._count = 0

    def note_call(self, *, failed: bool) -> None:
        """Count a call among the recent ones. It `failed` if the backend cannot answer it rightly.

        If the size's first call started a recompile and the 16 calls after it are all fine, this
        cancels that recompile.
        """
        failures = self._failures
        failures.append(failed)
        is_outlier = len(failures) > _RECENT_CALLS // 2 and sum(failures) == 1
        if is_outlier and self._is_for_lone_failure:
            self.cancel()

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()

    def is_due(self, version: Version, peaks: Sequence[float]) -> bool:
        """Whether to replace the compile `version`, now that a call with these `peaks` has failed.

        A call fails if it differs from the CPU's answer. A recompile is due if only the compiler's
        check can tell whether the call was wrong. If nodes may move to the host and the peaks are
        finite, it is also due when no call has passed yet, or more than 16 of the last 32 calls
        have failed.

        It is never due while one is running, twice for peaks with the same powers of two, after 16
        recompiles, if `version` is retired, or if the CPU cannot run the model.
        """
        ranges = version.ranges
        is_busy = self.task is not None and not self.task.done
        if is_busy or version.is_retired or signature_of(peaks) in self._done_for:
            return False
        if self._count >= _MOST_RECOMPILES or self._jit.cpu.unusable:
            return False
        if _is_undecided(ranges, peaks):
            return True
        is_usual = sum(self._failures) > _RECENT_CALLS // 2
        return (is_usual or ranges.is_empty) and is_finite(peaks) and self._jit.policy.uses_host

    def start(
        self,
        version: Version,
        inputs: Tensors,
        peaks: Sequence[float],
        switch: Callable[[OneSize, Tensors], None],
        *,
        is_lone: bool = False,
    ) -> None:
        """Start to recompile a size in the background, checking it on a failed call's `inputs`.

        `version` is its current compile, and `peaks` are the peaks of those inputs. If any node
        moves, `switch` is called with the new compile, loaded on the device, and `inputs`. If none
        moves and only rounding was in doubt, the peaks are recorded as checked. `is_lone` says that
        this is the only call that has been compared so far, so that good calls after it may cancel
        the recompile.
        """
        jit = self._jit

        async def work(call: Call, record: Operation) -> None:
            self._count += 1
            model = await jit.compile(record, self._dims, inputs)
            self._done_for.add(signature_of(peaks))
            if placement_of(model) != version.placement:
                placed = await jit.load(call, record, model)
                if version.is_retired:  # the size was evicted too late to cancel this
                    jit.unload(placed)
                    return
                self._failures.clear()
                switch(placed, inputs)
            elif _is_undecided(version.ranges, peaks):
                version.ranges.note_checked(peaks)
            await jit.save_history()

        self.task = jit.start_compile(work)
        self._is_for_lone_failure = is_lone and jit.policy.uses_host


def _is_undecided(ranges: Ranges, peaks: Sequence[float]) -> bool:
    """Whether calls with such input `peaks` differed only in outputs that rounding can tip.

    `ranges` records the peaks at which the model has agreed with the CPU, and differed from it. The
    answer is False if no such call has differed.
    """
    return (failure := ranges.failure(peaks)) is not None and ranges.failed[failure]
