"""The `Runner` of one size of a plain ONNX model, whose real calls are compared with the CPU.

docs/accuracy.md states the rules, under "Real calls".
"""

import collections
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import anyio
import numpy as np

from .._dispatch.call import Call
from .._model.arrays import Tensors
from .._model.history import LAST_SAMPLED_CALL
from .._model.parts import Part
from .._model.ranges import MASK_PEAK, Ranges, Signature, is_finite, signature_of
from .._runtime.background import Task
from .._runtime.cpu_copy import UnusableError
from .._runtime.jit import Jit, OneSize, placement_of
from .._runtime.placing import PlacedGraph
from .._tasks.snapshot import snapshot
from .._tasks.wakeup import NEVER
from .._tasks.workers import compute_to_end
from .._telemetry.operations import Operation
from ..errors import ModelError
from .arrays import from_storage
from .comparison import Mismatch, compare, peak_of_values
from .guard import Arrays, InputReader, is_overwritten
from .magnitudes import SMALL
from .on_cpu import answer_on_cpu, delivered, host_parts, is_heavy, joined, off_loop_if, profiled
from .prebound import PreboundInputs
from .runner import Runner, RunResult, storage_of

_logger = logging.getLogger("aioqnn.accuracy")

#: Measuring more elements than this at once could block the loop for half a millisecond.
_HEAVY_TO_MEASURE = 1_000_000
#: The model is compiled again if most of this many calls have failed.
_RECENT_CALLS = 32
#: How often a size may be recompiled in one process to move faulty nodes to the host.
_MOST_RECOMPILES = 16

_DIFFERS = "the backend's result differs from the CPU's on inputs of this magnitude"


class _Version:
    """One compile of a size, with its runner and the input ranges that it has been checked on.

    A recompile that moves nodes to the host replaces it with a new version.
    """

    def __init__(self, jit: Jit, placed: OneSize, runner: Runner) -> None:
        self.placed, self.runner = placed, runner
        self.interface = placed.interface if isinstance(placed, PlacedGraph) else placed.model
        self.placement = placement_of(self.interface)
        self.ranges: Ranges = jit.history.ranges(self.placement)
        self.calls = 0  # how many calls are running on it
        self.is_retired = False
        #: Whether raw calls can go straight to it, because it stores its tensors as the first
        #: version did.
        self.takes_raw = True


class CheckedRunner:
    """Runs one size, and compares a call with the CPU if its inputs are in a new range.

    After a mismatch the CPU answers such calls, and the size may be recompiled with the faulty
    nodes on the host. `make` builds the runner of a size that is on the device.
    """

    def __init__(
        self, jit: Jit, dims: Mapping[str, int], placed: OneSize, make: Callable[[OneSize], Runner]
    ) -> None:
        self._jit, self._dims, self._make = jit, dims, make
        self._version = version = _Version(jit, placed, make(placed))
        self._history = jit.history
        self._reader = InputReader(jit, version.interface)
        self.inputs, self.outputs = version.runner.inputs, version.runner.outputs
        self.inputs_as_given, self.outputs_as_returned = self.inputs, self.outputs
        #: Whether calls are compared at all. They are not if the compiler could not run the model
        #: on the CPU, which the user has been warned of.
        self._is_guarded = version.interface.rules is not None
        self._failures: collections.deque[bool] = collections.deque(maxlen=_RECENT_CALLS)
        self._recompiling: Task[None] | None = None
        self._recompile_is_for_lone_failure = False
        self._recompiled_for: set[Signature] = set()
        self._recompiles = 0
        self._has_warned = False

    @property
    def parts(self) -> tuple[Part, ...]:
        return self._version.runner.parts

    def note_checked(self, inputs: Tensors) -> None:
        """Record that these inputs passed the compiler's check, so that their range is trusted."""
        ranges = self._version.ranges
        ranges.note_checked(self._reader.peaks_of(inputs, ranges))

    def has_checked(self, inputs: Tensors) -> bool:
        ranges = self._version.ranges
        return ranges.covers(self._reader.peaks_of(inputs, ranges))

    def retire(self) -> None:
        """Free the size once the calls that are running on it have ended."""
        if self._recompiling is not None:
            self._recompiling.cancel()
        self._retire(self._version)

    def _retire(self, version: _Version) -> None:
        version.is_retired = True
        if not version.calls:
            self._jit.unload(version.placed)

    async def run(self, call: Call, inputs: Any, *, raw: bool, out: Any, level: int) -> RunResult:
        jit, reader, version = self._jit, self._reader, self._version
        version.calls += 1
        try:
            # A range that has failed stays off the backend, even once the CPU's copy is lost.
            if not (
                self._is_guarded
                and (jit.checks_calls or (jit.cpu.unusable and version.ranges.failed))
            ):
                return await self._run_on(version, call, inputs, raw, out, level)
            if (arrays := reader.borrow(inputs)) is None:
                if type(inputs) is PreboundInputs:  # a language model's step, checked at its load
                    return await version.runner.run(call, inputs, raw=raw, out=out, level=level)
                out = snapshot(out)
                inputs = await reader.read(call, inputs)
                if (arrays := reader.borrow(inputs)) is None:
                    # The inner runner raises the right error.
                    return await self._run_on(version, call, inputs, raw, out, level)
            if out is not None or version.ranges.failed or not version.takes_raw:
                return await self._run_slow_path(version, call, inputs, arrays, raw, out, level)
            measured = self._to_measure(arrays) if raw and reader.codes else arrays
            size = 0
            for array in measured:
                size += 0 if array is None else array.size
            if size < SMALL:
                found = reader.peaks(measured, version.ranges)
                result = await version.runner.run(call, inputs, raw=raw, out=None, level=level)
            else:
                result, found = await self._measured(version, call, inputs, measured, raw, level)
            if (
                self._history.next_sampled > LAST_SAMPLED_CALL
                and version.ranges.covers(found)
                and not version.ranges.failed
            ):
                return result
            return await self._verified(version, call, arrays, found, result, raw, None, level)
        finally:
            version.calls -= 1
            if version.is_retired and not version.calls:
                jit.unload(version.placed)

    def _to_measure(self, arrays: Arrays) -> Arrays:
        return [None if at in self._reader.codes else one for at, one in enumerate(arrays)]

    async def _peaks(self, call: Call, measured: Arrays, ranges: Ranges) -> list[float]:
        heavy = sum(one.size for one in measured if one is not None) > _HEAVY_TO_MEASURE
        return await off_loop_if(call, heavy, self._reader.peaks, measured, ranges)

    async def _measured(
        self,
        version: _Version,
        call: Call,
        inputs: Any,
        measured: Arrays,
        raw: bool,
        level: int,
        out: Any = None,
    ) -> tuple[RunResult, list[float]]:
        """Run a call, and measure its inputs meanwhile."""
        reader = self._reader
        if sum(one.size for one in measured if one is not None) < SMALL:
            found = reader.peaks(measured, version.ranges)
            return await self._run_on(version, call, inputs, raw, out, level), found
        scan = reader.scan(call, measured, version.ranges)
        try:
            result = await self._run_on(version, call, inputs, raw, out, level)
            return result, reader.in_order(await scan.finish())
        finally:
            scan.close()

    async def _run_slow_path(
        self,
        version: _Version,
        call: Call,
        inputs: Any,
        arrays: Arrays,
        raw: bool,
        out: Any,
        level: int,
    ) -> RunResult:
        """Run a call that has `out`, or whose inputs may be in a range that has failed."""
        if type(inputs) is dict:
            inputs = inputs.copy()
        if type(out) is not np.ndarray:
            out = snapshot(out)
        if out is not None and is_overwritten(arrays, out):
            present = [one for one in arrays if one is not None]
            arrays = await off_loop_if(call, is_heavy(present), _copies, arrays)
        measured = self._to_measure(arrays) if raw else arrays
        if not version.ranges.failed:
            result, found = await self._measured(version, call, inputs, measured, raw, level, out)
            return await self._verified(version, call, arrays, found, result, raw, out, level)
        found = await self._peaks(call, measured, version.ranges)
        if version.ranges.failure(found) is not None:
            named = inputs if type(inputs) is dict else self._reader.named(arrays)
            return await self._in_failed_range(version, call, named, found, raw, out, level)
        result = await self._run_on(version, call, inputs, raw, out, level)
        return await self._verified(version, call, arrays, found, result, raw, out, level)

    async def _run_on(
        self, version: _Version, call: Call, inputs: Any, raw: bool, out: Any, level: int
    ) -> RunResult:
        if version.takes_raw or not raw:
            return await version.runner.run(call, inputs, raw=raw, out=out, level=level)
        # The nodes that read or wrote the codes have moved to the host since the load.
        out, slices = snapshot(out), await self._slices(call, snapshot(inputs), raw)
        result = await version.runner.run(call, joined(slices), raw=False, out=None, level=level)
        return await self._delivered(call, result, raw, out)

    async def _verified(
        self,
        version: _Version,
        call: Call,
        arrays: Arrays,
        found: list[float],
        result: RunResult,
        raw: bool,
        out: Any,
        level: int,
    ) -> RunResult:
        """Decide what the caller gets for a call that the backend has run.

        That is the backend's result if its inputs are in a checked range or it agrees with the CPU.
        Otherwise it is the CPU's answer, or an error.
        """
        jit, ranges, history = self._jit, version.ranges, self._history
        is_sampled = history.next_sampled <= LAST_SAMPLED_CALL and history.count_calls(
            self._reader.multiple(arrays)
        )
        is_first, jit.is_first_call = jit.is_first_call, False
        try:
            while jit.checks_calls:
                if MASK_PEAK in found:  # another call may have shown since that it is a mask
                    found = await self._peaks(
                        call, self._to_measure(arrays) if raw else arrays, ranges
                    )
                if ranges.failed and ranges.failure(found) is not None:
                    inputs = self._reader.named(arrays)
                    return await self._in_failed_range(
                        version, call, inputs, found, raw, out, level
                    )
                if ranges.covers(found):
                    if is_sampled:
                        await self._start_comparing(
                            version, call, arrays, found, result, raw, False
                        )
                    break
                if jit.comparison is not None and not jit.comparison.done:
                    await jit.comparison.wait(call)
                    continue
                task = await self._start_comparing(version, call, arrays, found, result, raw, True)
                if is_first:  # a program whose timeout suits the backend keeps working
                    call.deadline = call.token.deadline if call.token else NEVER
                if (mismatch := await task.result(call)) is None:
                    break
                return await self._after_mismatch(version, call, mismatch, result, raw, out, level)
        except UnusableError as why:
            jit.go_unchecked(why)
            if ranges.failure(found) is not None:
                raise
        except BaseException:
            call.unfinished = call.unfinished or result
            raise
        if ranges.failed:
            self._note(failed=False)
        return result

    async def _start_comparing(
        self,
        version: _Version,
        call: Call,
        arrays: Arrays,
        found: list[float],
        result: RunResult,
        raw: bool,
        decides: bool,
    ) -> Task[Mismatch | None]:
        """Start comparing a call with the CPU, on copies, so that the task can outlive the call.

        If it `decides` whether a new range passes, other calls that are out of range wait for it.
        """
        jit, inputs = self._jit, self._reader.named(arrays)

        def copies() -> tuple[list[Tensors], Tensors]:
            actual = {
                name: np.array(from_storage(one, self.outputs[name]) if raw else one)
                for name, one in result.arrays.items()
            }
            return self._reader.slices(inputs, raw), actual

        copied: list[tuple[list[Tensors], Tensors]] = []
        has_copies = anyio.Event()

        async def work(own: Call, _: Operation) -> Mismatch | None:
            await has_copies.wait()
            if not copied:
                return None
            own.priority = priority
            (slices, actual), rules = copied.pop(), version.interface.rules or {}
            mismatch = await compare(jit, own, slices, actual, rules)
            if mismatch is None:
                version.ranges.note_pass(found, await peak_of_values(own, actual, rules))
            elif decides or not mismatch.undecided:
                self._failed(version, found, mismatch, was_returned=not decides)
            await jit.save_history()
            if jit.comparison is task:
                jit.comparison = None  # its result holds the call's arrays
            return mismatch

        priority, task = call.priority, jit.background.start("compare", work)
        if decides:
            jit.comparison = task
        try:
            if is_heavy([*inputs.values(), *result.arrays.values()]):
                copied.append(await compute_to_end(copies, priority=priority))
            else:
                copied.append(copies())
        finally:
            has_copies.set()
        return task

    def _failed(
        self, version: _Version, found: list[float], mismatch: Mismatch, *, was_returned: bool
    ) -> None:
        jit, is_lone = self._jit, version.ranges.is_empty and not version.ranges.failed
        version.ranges.note_failure(found, undecided=mismatch.undecided)
        self._note(failed=True)
        if was_returned or not (mismatch.undecided or self._has_warned or not jit.policy.uses_host):
            self._has_warned = True
            _logger.warning(
                "A call of %s%s differs from the CPU's answer: %s. From now on %s.",
                jit.name,
                " that has already returned" if was_returned else "",
                mismatch.cause,
                "the CPU answers calls like it, and if they are usual the nodes at fault move to "
                "the host"
                if jit.policy.uses_host
                else "calls like it fail",
            )
        if self._wants_recompile(version, found):
            self._recompile(version, mismatch.inputs, found)
            self._recompile_is_for_lone_failure = is_lone and jit.policy.uses_host

    async def _after_mismatch(
        self,
        version: _Version,
        call: Call,
        mismatch: Mismatch,
        result: RunResult,
        raw: bool,
        out: Any,
        level: int,
    ) -> RunResult:
        jit = self._jit
        if jit.policy.uses_host:
            answer = RunResult(mismatch.expected, None, host_parts(jit, _DIFFERS))
            answer.ran = mismatch.ran
            return await self._delivered(call, profiled(jit, answer, level), raw, out)
        if mismatch.undecided and self._recompiling is not None:
            await self._recompiling.result(call)
            if (
                version.ranges.failure(self._reader.peaks_of(mismatch.inputs, version.ranges))
                is None
            ):
                return result
        raise self._refusal(mismatch.cause)

    async def _in_failed_range(
        self,
        version: _Version,
        call: Call,
        inputs: Mapping[str, Any],
        found: list[float],
        raw: bool,
        out: Any,
        level: int,
    ) -> RunResult:
        failure = version.ranges.failure(found) or frozenset()
        slices = await self._slices(call, inputs, raw)
        self._note(failed=True)
        if self._wants_recompile(version, found):
            loudest = max(
                slices, key=lambda one: [*map(abs, self._reader.peaks_of(one, version.ranges))]
            )
            self._recompile(version, loudest, found)
        if self._jit.policy.uses_host:
            if not self._has_warned and version.ranges.failed.get(failure) is False:
                self._has_warned = True  # an earlier process found it
                _logger.warning("The CPU answers some calls of %s: %s.", self._jit.name, _DIFFERS)
            answer = await answer_on_cpu(self._jit, call, slices, _DIFFERS, level)
            return await self._delivered(call, answer, raw, out)
        if self._recompiling is not None:
            await self._recompiling.result(call)
        if version.ranges.failure(found) is not None:
            raise self._refusal("so did an earlier call with inputs of the same magnitude")
        return await self._run_on(version, call, inputs, raw, out, level)

    async def _slices(self, call: Call, inputs: Any, raw: bool) -> list[Tensors]:
        heavy = is_heavy(inputs.values() if isinstance(inputs, Mapping) else [inputs])
        return await off_loop_if(call, heavy, self._reader.slices, inputs, raw)

    async def _delivered(self, call: Call, result: RunResult, raw: bool, out: Any) -> RunResult:
        result.arrays = await delivered(call, self._jit.name, self.outputs, result.arrays, raw, out)
        return result

    def _refusal(self, cause: str) -> ModelError:
        return ModelError(
            f"{self._jit.name} gives results on the backend that differ from the CPU's for this "
            f'call: {cause}. Load it with fallback="cpu", and the host will do what the backend '
            "gets wrong. aioqnn.check(model, inputs) names the nodes at fault."
        )

    def _note(self, *, failed: bool) -> None:
        failures = self._failures
        failures.append(failed)
        is_outlier = len(failures) > _RECENT_CALLS // 2 and sum(failures) == 1
        if is_outlier and self._recompile_is_for_lone_failure and self._recompiling is not None:
            self._recompiling.cancel()  # only the first call failed, so it must not move any node

    def _wants_recompile(self, version: _Version, found: Sequence[float]) -> bool:
        ranges = version.ranges
        is_busy = self._recompiling is not None and not self._recompiling.done
        if is_busy or version.is_retired or signature_of(found) in self._recompiled_for:
            return False
        if self._recompiles >= _MOST_RECOMPILES or self._jit.cpu.unusable:
            return False
        if (failure := ranges.failure(found)) is not None and ranges.failed[failure]:
            return True  # only the compiler's check can decide
        is_usual = sum(self._failures) > _RECENT_CALLS // 2
        is_due = is_usual or ranges.is_empty
        return is_due and is_finite(found) and self._jit.policy.uses_host

    def _recompile(self, version: _Version, inputs: Tensors, found: list[float]) -> None:
        """Recompile in the background, checking on these inputs, and switch to the new version."""
        jit, ranges = self._jit, version.ranges

        async def work(call: Call, record: Operation) -> None:
            self._recompiles += 1
            model = await jit.compile(record, self._dims, inputs)
            self._recompiled_for.add(signature_of(found))
            if placement_of(model) != version.placement:
                placed = await jit.load(call, record, model)
                if version.is_retired:  # the size was evicted too late to cancel this
                    jit.unload(placed)
                    return
                self._version = newer = _Version(jit, placed, self._make(placed))
                newer.takes_raw = storage_of(newer.runner) == storage_of(self)
                self.note_checked(inputs)
                self._failures.clear()
                self._retire(version)
            elif (failure := ranges.failure(found)) is not None and ranges.failed[failure]:
                ranges.note_checked(found)
            await jit.save_history()

        self._recompiling, self._recompile_is_for_lone_failure = jit.start_compile(work), False


def _copies(arrays: Arrays) -> Arrays:
    return [None if array is None else array.copy() for array in arrays]
