"""The `Runner` of one size of a plain ONNX model, whose real calls are compared with the CPU.

docs/accuracy.md states the rules, under "Real calls".
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import anyio
import numpy as np

from .._dispatch.call import Call
from .._model.arrays import Tensors
from .._model.history import LAST_SAMPLED_CALL
from .._model.parts import Part
from .._model.ranges import MASK_PEAK, Ranges
from .._runtime.background import Task
from .._runtime.cpu_copy import UnusableError
from .._runtime.jit import Jit, OneSize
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
from .recompiling import Recompiler, Version
from .runner import Runner, RunResult, storage_of

_logger = logging.getLogger("aioqnn.accuracy")

#: Measuring more elements than this at once could block the loop for half a millisecond.
_HEAVY_TO_MEASURE = 1_000_000

_DIFFERS = "the backend's result differs from the CPU's on inputs of this magnitude"


class CheckedRunner:
    """Runs one size of a model, and compares a call with the CPU if its input peaks are new.

    Peaks are new if they lie outside the ranges that have been checked so far. After a mismatch the
    CPU answers calls with such peaks, and the size may be recompiled with the faulty nodes on the
    host.
    """

    def __init__(
        self, jit: Jit, dims: Mapping[str, int], placed: OneSize, make: Callable[[OneSize], Runner]
    ) -> None:
        """Set up the runner of `placed`: the model compiled at one size, and loaded on the device.

        `dims` has that size's value for each open dimension. `jit` holds what all sizes of the ONNX
        model share, such as the CPU's session. `make` builds the plain runner, with no checks, of
        `placed` and of any recompile.
        """
        self._jit, self._dims, self._make = jit, dims, make
        self._version = version = Version(jit, placed, make(placed))
        self._history = jit.history
        self._reader = InputReader(jit, version.interface)
        self.inputs, self.outputs = version.runner.inputs, version.runner.outputs
        self.inputs_as_given, self.outputs_as_returned = self.inputs, self.outputs
        #: Whether calls are compared at all. They are not if the compiler could not run the model
        #: on the CPU, which the user has been warned of.
        self._is_guarded = version.interface.rules is not None
        self._recompiler = Recompiler(jit, dims)
        self._has_warned = False

    @property
    def parts(self) -> tuple[Part, ...]:
        return self._version.runner.parts

    def note_checked(self, inputs: Tensors) -> None:
        """Record that `inputs` passed the compiler's check, so that their peaks are trusted."""
        ranges = self._version.ranges
        ranges.note_checked(self._reader.peaks_of(inputs, ranges))

    def has_checked(self, inputs: Tensors) -> bool:
        """Whether calls with the same peaks as `inputs` are known to agree with the CPU."""
        ranges = self._version.ranges
        return ranges.covers(self._reader.peaks_of(inputs, ranges))

    def retire(self) -> None:
        """Cancel any recompile of this size, and free the size once its last call has ended."""
        self._recompiler.cancel()
        self._retire(self._version)

    def _retire(self, version: Version) -> None:
        version.is_retired = True
        if not version.calls:
            self._jit.unload(version.placed)

    async def run(self, call: Call, inputs: Any, *, raw: bool, out: Any, level: int) -> RunResult:
        """Run one call, and return the backend's outputs if they can be trusted, or else the CPU's.

        If the load's options forbid a fallback to the CPU, a call that the backend gets wrong
        raises `ModelError`. The backend's outputs are returned unchecked if checks of calls are
        off, and for a language model's step. So they are if the CPU cannot run the model, unless
        the load required a check, the model's file has been lost, or such inputs have failed
        before, which all raise.

        `inputs` is what the caller gave: a dict by name, or one array. With `raw`, quantized
        tensors are given and returned as the integers that the device stores. `out` has the
        caller's arrays to write outputs into, or is None. `level` says how closely to profile the
        call, with 0 for not at all.
        """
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
                peaks = reader.peaks(measured, version.ranges)
                result = await version.runner.run(call, inputs, raw=raw, out=None, level=level)
            else:
                result, peaks = await self._run_and_measure(
                    version, call, inputs, measured, raw, level
                )
            if (
                self._history.next_sampled > LAST_SAMPLED_CALL
                and version.ranges.covers(peaks)
                and not version.ranges.failed
            ):
                jit.is_first_call = False
                return result
            return await self._verified(version, call, arrays, peaks, result, raw, None, level)
        finally:
            version.calls -= 1
            if version.is_retired and not version.calls:
                jit.unload(version.placed)

    def _to_measure(self, arrays: Arrays) -> Arrays:
        """Return a call's input `arrays` with None in place of those of quantized inputs.

        This is for a call that gives such inputs as integer codes, whose peaks need no measuring.
        """
        return [None if at in self._reader.codes else one for at, one in enumerate(arrays)]

    async def _measure(self, call: Call, measured: Arrays, ranges: Ranges) -> list[float]:
        """Return the peak of each input in `measured`, using a worker thread for large ones.

        An input that is None has a peak of 0, and the peak of one whose values all lie close
        together is negated. `ranges` knows which inputs are attention masks.
        """
        heavy = sum(one.size for one in measured if one is not None) > _HEAVY_TO_MEASURE
        return await off_loop_if(call, heavy, self._reader.peaks, measured, ranges)

    async def _run_and_measure(
        self,
        version: Version,
        call: Call,
        inputs: Any,
        measured: Arrays,
        raw: bool,
        level: int,
        out: Any = None,
    ) -> tuple[RunResult, list[float]]:
        """Run a call's `inputs` on the backend, and return the result with the peak of each input.

        `version` is the compiled model to run on. `measured` lists the inputs' arrays in the
        model's order, with None for any whose peak is to count as 0. Large ones are measured while
        the device works. Nothing is compared with the CPU here.

        With `raw`, quantized tensors are given and returned as the integers that the device stores.
        `out` has the caller's arrays to write outputs into, or is None. `level` says how closely to
        profile the call, with 0 for not at all.
        """
        reader = self._reader
        if sum(one.size for one in measured if one is not None) < SMALL:
            peaks = reader.peaks(measured, version.ranges)
            return await self._run_on(version, call, inputs, raw, out, level), peaks
        scan = reader.scan(call, measured, version.ranges)
        try:
            result = await self._run_on(version, call, inputs, raw, out, level)
            return result, reader.in_order(await scan.finish())
        finally:
            scan.close()

    async def _run_slow_path(
        self,
        version: Version,
        call: Call,
        inputs: Any,
        arrays: Arrays,
        raw: bool,
        out: Any,
        level: int,
    ) -> RunResult:
        """Run and check a call that needs extra care, and return the result that its caller gets.

        Such a call writes to `out`, which may overwrite its inputs, so those are copied first if
        need be. Or it comes after some call has differed from the CPU, so its peaks are measured
        before it runs, and the CPU answers if they are like that call's. Or a recompile has changed
        how tensors are stored.

        `version` is the compiled model to run on. `inputs` is what the caller gave, and `arrays`
        lists the same inputs in the model's order. With `raw`, quantized tensors are given and
        returned as the integers that the device stores. `out` has the caller's arrays to write
        outputs into, or is None. `level` says how closely to profile the call, with 0 for not at
        all.
        """
        if type(inputs) is dict:
            inputs = inputs.copy()
        if type(out) is not np.ndarray:
            out = snapshot(out)
        if out is not None and is_overwritten(arrays, out):
            present = [one for one in arrays if one is not None]
            arrays = await off_loop_if(call, is_heavy(present), _copies, arrays)
        measured = self._to_measure(arrays) if raw else arrays
        if not version.ranges.failed:
            result, peaks = await self._run_and_measure(
                version, call, inputs, measured, raw, level, out
            )
            return await self._verified(version, call, arrays, peaks, result, raw, out, level)
        peaks = await self._measure(call, measured, version.ranges)
        if version.ranges.failure(peaks) is not None:
            named = inputs if type(inputs) is dict else self._reader.named(arrays)
            return await self._in_failed_range(version, call, named, peaks, raw, out, level)
        result = await self._run_on(version, call, inputs, raw, out, level)
        return await self._verified(version, call, arrays, peaks, result, raw, out, level)

    async def _run_on(
        self, version: Version, call: Call, inputs: Any, raw: bool, out: Any, level: int
    ) -> RunResult:
        """Run a call's `inputs` on the compiled model `version`, and return the result unchecked.

        With `raw`, quantized tensors are given and returned as the integers that the device stores.
        `out` has the caller's arrays to write outputs into, or is None. `level` says how closely to
        profile the call, with 0 for not at all. If a recompile has changed how tensors are stored,
        a raw call's arrays are converted both ways.
        """
        if version.takes_raw or not raw:
            return await version.runner.run(call, inputs, raw=raw, out=out, level=level)
        # The nodes that read or wrote the codes have moved to the host since the load.
        out, slices = snapshot(out), await self._slices(call, snapshot(inputs), raw)
        result = await version.runner.run(call, joined(slices), raw=False, out=None, level=level)
        return await self._delivered(call, result, raw, out)

    async def _verified(
        self,
        version: Version,
        call: Call,
        arrays: Arrays,
        peaks: list[float],
        result: RunResult,
        raw: bool,
        out: Any,
        level: int,
    ) -> RunResult:
        """Decide what the caller gets for a call that the backend has run, and return that.

        It is the backend's `result` if the inputs' `peaks` are in a range that has passed, or if it
        agrees with the CPU now. Otherwise it is the CPU's answer, or `ModelError` if the load
        forbids that fallback. A few calls in ranges that have passed are also compared in the
        background. If the CPU turns out to be unable to run the model, `result` is returned
        unchecked, but this raises if such peaks have failed before, the load required a check, or
        the model's file has been lost. If the model's first call waits for a comparison, its own
        timeout is lifted, and only its token's remains.

        `version` is the compiled model that ran, and `arrays` lists the inputs in the model's
        order. With `raw`, quantized tensors are given and returned as the integers that the device
        stores. `out` has the caller's arrays to write outputs into, or is None. `level` says how
        closely to profile the call, with 0 for not at all.
        """
        jit, ranges, history = self._jit, version.ranges, self._history
        is_sampled = history.next_sampled <= LAST_SAMPLED_CALL and history.count_calls(
            self._reader.multiple(arrays)
        )
        is_first, jit.is_first_call = jit.is_first_call, False
        try:
            while jit.checks_calls:
                if MASK_PEAK in peaks:  # another call may have shown since that it is a mask
                    peaks = await self._measure(
                        call, self._to_measure(arrays) if raw else arrays, ranges
                    )
                if ranges.failed and ranges.failure(peaks) is not None:
                    inputs = self._reader.named(arrays)
                    return await self._in_failed_range(
                        version, call, inputs, peaks, raw, out, level
                    )
                if ranges.covers(peaks):
                    if is_sampled:
                        await self._start_comparing(
                            version, call, arrays, peaks, result, raw, False
                        )
                    break
                if jit.comparison is not None and not jit.comparison.done:
                    await jit.comparison.wait(call)
                    continue
                task = await self._start_comparing(version, call, arrays, peaks, result, raw, True)
                if is_first:  # a program whose timeout suits the backend keeps working
                    call.deadline = call.token.deadline if call.token else NEVER
                if (mismatch := await task.result(call)) is None:
                    break
                return await self._after_mismatch(version, call, mismatch, result, raw, out, level)
        except UnusableError as why:
            jit.go_unchecked(why)
            if ranges.failure(peaks) is not None:
                raise
        except BaseException:
            call.unfinished = call.unfinished or result
            raise
        if ranges.failed:
            self._recompiler.note_call(failed=False)
        return result

    async def _start_comparing(
        self,
        version: Version,
        call: Call,
        arrays: Arrays,
        peaks: list[float],
        result: RunResult,
        raw: bool,
        decides: bool,
    ) -> Task[Mismatch | None]:
        """Start a background task that compares a call's `result` with the CPU's, and return it.

        The task gives the mismatch, or None if the two agree. It works on copies of `result` and of
        the input `arrays`, so it can outlive the call, and it records the outcome under the inputs'
        `peaks` in the compile `version`. `raw` says that the arrays hold quantized codes. `decides`
        says that the call waits for the outcome, as other calls in an unchecked range then do.
        Otherwise this is a spot check of a call that returns at once. A spot check records no
        failure if only rounding may be to blame.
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
                version.ranges.note_pass(peaks, await peak_of_values(own, actual, rules))
            elif decides or not mismatch.undecided:
                self._failed(version, peaks, mismatch, was_returned=not decides)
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
        self, version: Version, peaks: list[float], mismatch: Mismatch, *, was_returned: bool
    ) -> None:
        """Record that a call with these input `peaks` differed from the CPU by `mismatch`.

        It starts a recompile of `version` if one is due. `was_returned` says that the caller
        already has the backend's result, and a warning is then always logged. Otherwise this size
        warns only once, and not if rounding may be to blame or the load forbids a fallback to the
        CPU.
        """
        jit, is_lone = self._jit, version.ranges.is_empty and not version.ranges.failed
        version.ranges.note_failure(peaks, undecided=mismatch.undecided)
        self._recompiler.note_call(failed=True)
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
        if self._recompiler.is_due(version, peaks):
            self._recompiler.start(version, mismatch.inputs, peaks, self._switch, is_lone=is_lone)

    async def _after_mismatch(
        self,
        version: Version,
        call: Call,
        mismatch: Mismatch,
        result: RunResult,
        raw: bool,
        out: Any,
        level: int,
    ) -> RunResult:
        """Return what the caller gets when the backend's `result` has just differed from the CPU's.

        That is the CPU's answer, which `mismatch` holds. If the load's options forbid that
        fallback, this raises `ModelError`, with one exception. If the mismatch may be only
        rounding, and the compiled model `version` is being recompiled, it waits for that, within
        the deadline of `call`. It returns `result` if the recompile clears these inputs, and
        otherwise raises.

        With `raw`, quantized tensors are given and returned as the integers that the device stores.
        `out` has the caller's arrays to write outputs into, or is None. `level` says how closely to
        profile the call, with 0 for not at all.
        """
        jit = self._jit
        if jit.policy.uses_host:
            answer = RunResult(mismatch.expected, None, host_parts(jit, _DIFFERS))
            answer.ran = mismatch.ran
            return await self._delivered(call, profiled(jit, answer, level), raw, out)
        if mismatch.undecided and self._recompiler.task is not None:
            await self._recompiler.task.result(call)
            if (
                version.ranges.failure(self._reader.peaks_of(mismatch.inputs, version.ranges))
                is None
            ):
                return result
        raise self._refusal(mismatch.cause)

    async def _in_failed_range(
        self,
        version: Version,
        call: Call,
        inputs: Mapping[str, Any],
        peaks: list[float],
        raw: bool,
        out: Any,
        level: int,
    ) -> RunResult:
        """Answer a call whose input `peaks` are like those of one that the backend got wrong.

        It returns the CPU's answer. If the load forbids that fallback it raises `ModelError`,
        unless a recompile that is running finds such calls right after all, and the backend then
        answers. It also starts a recompile of the compiled model `version` if one is due.

        `inputs` has the arrays by name. With `raw`, quantized tensors are given and returned as the
        integers that the device stores. `out` has the caller's arrays to write outputs into, or is
        None. `level` says how closely to profile the call, with 0 for not at all.
        """
        failure = version.ranges.failure(peaks) or frozenset()
        slices = await self._slices(call, inputs, raw)
        self._recompiler.note_call(failed=True)
        if self._recompiler.is_due(version, peaks):
            loudest = max(
                slices, key=lambda one: [*map(abs, self._reader.peaks_of(one, version.ranges))]
            )
            self._recompiler.start(version, loudest, peaks, self._switch)
        if self._jit.policy.uses_host:
            if not self._has_warned and version.ranges.failed.get(failure) is False:
                self._has_warned = True  # an earlier process found it
                _logger.warning("The CPU answers some calls of %s: %s.", self._jit.name, _DIFFERS)
            answer = await answer_on_cpu(self._jit, call, slices, _DIFFERS, level)
            return await self._delivered(call, answer, raw, out)
        if self._recompiler.task is not None:
            await self._recompiler.task.result(call)
        if version.ranges.failure(peaks) is not None:
            raise self._refusal("so did an earlier call with inputs of the same magnitude")
        return await self._run_on(version, call, inputs, raw, out, level)

    async def _slices(self, call: Call, inputs: Any, raw: bool) -> list[Tensors]:
        """Copy a call's `inputs` for the CPU, as one set for each slice of the compiled batch size.

        With `raw`, the inputs hold quantized codes, which become real values.
        """
        heavy = is_heavy(inputs.values() if isinstance(inputs, Mapping) else [inputs])
        return await off_loop_if(call, heavy, self._reader.slices, inputs, raw)

    async def _delivered(self, call: Call, result: RunResult, raw: bool, out: Any) -> RunResult:
        """Return a `result` of real values with its outputs in the form that `call` asked for.

        With `raw`, quantized outputs become the integers that the device stores. If the caller gave
        arrays as `out`, the outputs are copied into them.
        """
        result.arrays = await delivered(call, self._jit.name, self.outputs, result.arrays, raw, out)
        return result

    def _refusal(self, cause: str) -> ModelError:
        """The error for a wrong call that the CPU may not answer. `cause` says what was wrong."""
        return ModelError(
            f"{self._jit.name} gives results on the backend that differ from the CPU's for this "
            f'call: {cause}. Load it with fallback="cpu", and the host will do what the backend '
            "gets wrong. aioqnn.check(model, inputs) names the nodes at fault."
        )

    def _switch(self, placed: OneSize, inputs: Tensors) -> None:
        """Send later calls to `placed`, a recompile of the size that was checked on `inputs`."""
        older, self._version = self._version, Version(self._jit, placed, self._make(placed))
        self._version.takes_raw = storage_of(self._version.runner) == storage_of(self)
        self.note_checked(inputs)
        self._retire(older)


def _copies(arrays: Arrays) -> Arrays:
    return [None if array is None else array.copy() for array in arrays]
