"""Keeps the sizes that a graph with open dimensions has compiled, and evicts those out of use."""

import functools
import logging
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from .._dispatch.call import Call
from .._model.agreement import errors, peak, without_masks
from .._model.arrays import Tensors
from .._model.host_work import host_parts
from .._model.model import Model
from .._model.open_dims import Flexibility, Lengths
from .._model.parts import SplitModel, binaries_of
from .._model.ranges import NARROW, is_finite
from .._model.sizes import Cut, Sizes, cut_back
from .._runtime import machine
from .._runtime.background import Task
from .._runtime.cpu_copy import AFTER_COMPARING, UnusableError
from .._runtime.jit import Jit, OneSize
from .._runtime.operations import may_need_rebuilding
from .._subprocess.interruptions import StoppedError
from .._tasks.workers import compute
from .._telemetry.operations import Operation
from ..errors import DeviceFullError, DeviceLostError, ExecutionError, ModelError
from .checked import CheckedRunner
from .kernels import measurer
from .runner import Runner, RunResult
from .shapes import ShapesRunner

Key: TypeAlias = tuple[tuple[str, int], ...]

#: The most sizes that a graph keeps of its own choosing.
MOST_SIZES = 8
#: A size may be evicted once this many calls have not used it, and at most one is evicted in as
#: many calls. A compile that failed for lack of resources is tried again after as many.
STALE_AFTER = 512
#: How far padding may move an output on the CPU, as a share of its peak.
_PADDING_TOLERANCE = 0.01
#: During a graph's first this many calls, no input counts as an outlier.
_EARLY_CALLS = 16

_logger = logging.getLogger("aioqnn")
#: The tables of every graph in the process, since they share a quarter of the machine's memory.
_tables: "weakref.WeakSet[SizeTable]" = weakref.WeakSet()


def key_of(size: Lengths) -> Key:
    return tuple(sorted(size.items()))


class CompiledSize:
    """One `size` of a model, which is loaded or will be once its background `task` has ended.

    `memory` is the bytes that it holds, which is an estimate until then. `last_used` is the number
    of the last call that used it. `is_from_cache` says that the task only loads it from the cache,
    which is worth waiting for.

    `checked` is its runner that compares calls with the CPU. Calls go to `runner`, which is
    `checked` with padding around it if this size needs any. Both are None while it is not loaded.
    """

    task: Task[None]

    def __init__(self, size: Lengths, memory: int, last_used: int) -> None:
        self.size, self.memory, self.last_used = size, memory, last_used
        self.runner: Runner | None = None
        self.checked: CheckedRunner | None = None
        self.is_from_cache = False
        self._calls = 0  # how many calls are running on it
        self._is_retired = False

    async def run(self, call: Call, arrays: Tensors, out: Any, level: int) -> RunResult:
        assert self.runner is not None
        self._calls += 1
        try:
            return await self.runner.run(call, arrays, raw=False, out=out, level=level)
        finally:
            self._calls -= 1
            if self._is_retired:
                self.retire()

    def retire(self) -> None:
        """Free the size once the calls that are running on it have ended."""
        self._is_retired = True
        if not self._calls and self.checked is not None:
            self.checked.retire()
            self.runner = self.checked = None


class SizeTable:
    """Compiles, loads and evicts the sizes of one graph that has open dimensions.

    `jit` holds the original ONNX model, and runs its compiles. `make` builds the plain runner, with
    no checks, of a size that is on the device. `sizes` has the sizes that are loaded or on their
    way, and `calls` counts the graph's calls, by which a size's age is measured.
    """

    def __init__(self, jit: Jit, make: Callable[[OneSize], Runner]) -> None:
        self._jit, self._make, self._dims = jit, make, jit.original.dims
        self.sizes: dict[Key, CompiledSize] = {}
        #: The sizes that could not be compiled, each with its error and the call it failed at.
        self._failed: dict[Key, tuple[Task[None], int]] = {}
        self.calls = self._last_eviction = 0
        self._has_logged_full = False
        _tables.add(self)

    def has_failed(self, key: Key) -> Task[None] | None:
        """Return the task that failed to compile the size `key`, which holds the error.

        Returns None if that size has not failed, or if it failed for lack of resources and may now
        be tried again.
        """
        if key not in self._failed:
            return None
        task, when = self._failed[key]
        is_due = self.calls - when >= STALE_AFTER or not self._jit.policy.uses_host
        if is_due and isinstance(task.error, StoppedError | DeviceFullError | DeviceLostError):
            del self._failed[key]
            return None
        return task

    def make_room(self, *, at_any_cost: bool) -> bool:
        """Evict sizes that have fallen out of use until one more fits, and return whether it does.

        A graph keeps at most 8 sizes, and those of all graphs share a quarter of the machine's
        memory. A size is out of use after 512 calls without it, and at most one is evicted in that
        many calls. A size that is still compiling or loading is never evicted.

        With `at_any_cost`, which is for a call that the CPU may not answer, any loaded size may be
        evicted, and an empty table always has room. Without it, this also returns False once 8
        sizes have failed to compile.
        """
        failures = sum(self.has_failed(key) is not None for key in [*self._failed])
        if failures >= MOST_SIZES and not at_any_cost:
            return False
        while not self._has_room():
            loaded = [one for one in self.sizes.values() if one.runner is not None]
            oldest = min(loaded, key=lambda one: one.last_used, default=None)
            if oldest is None and at_any_cost:
                return not self.sizes
            if oldest is None or not (
                at_any_cost
                or self.calls - max(oldest.last_used, self._last_eviction) >= STALE_AFTER
            ):
                self._log_full()
                return False
            self._last_eviction = self.calls
            del self.sizes[key_of(oldest.size)]
            oldest.retire()
        return True

    @property
    def memory(self) -> int:
        """The bytes that the table's sizes hold, or will once loaded. Any thread may read it."""
        if self._jit.owner.closed or self._jit.engine.closed:
            return 0
        return sum(one.memory for one in [*self.sizes.values()])

    def _has_room(self) -> bool:
        held = sum(table.memory for table in [*_tables])
        fits = held + self._estimate() <= machine.total_memory() // 4
        return fits and len(self.sizes) < MOST_SIZES

    def _estimate(self) -> int:
        return max(
            (one.memory for one in self.sizes.values()), default=self._jit.original.onnx.size
        )

    def _log_full(self) -> None:
        if not self._has_logged_full:
            self._has_logged_full = True
            _logger.warning(
                "%s has no room for more than its %d compiled sizes, so the host's CPU answers "
                "calls of other shapes. Resize the inputs to fewer shapes, or list them in dims.",
                self._jit.name,
                len(self.sizes),
            )

    def add(self, size: Lengths, flexibility: Flexibility, inputs: Tensors | None) -> CompiledSize:
        """Start to compile and load `size` in the background, and return its entry in the table.

        `flexibility` says which dimensions may be padded. The size is checked on `inputs`, which
        are one slice of a real call before padding, or on samples if that is None. Samples are also
        used if the inputs are not finite or are outliers, if the CPU cannot run the model, or if
        the load forbids a fallback to the CPU. The entry is removed again if the size does not
        load.
        """
        entry = self._entry(size)
        work = functools.partial(self._compile, entry, flexibility, inputs)
        entry.task = self._jit.start_compile(work)
        return entry

    def add_from_cache(self, size: Lengths, flexibility: Flexibility) -> CompiledSize:
        """Start to load a `size` that an earlier process compiled, and return its table entry.

        The entry is removed again if the cache no longer has that size. `flexibility` says which
        dimensions may be padded.
        """
        entry, jit = self._entry(size), self._jit

        async def work(call: Call, record: Operation) -> None:
            try:
                if (model := await jit.find(size)) is not None:
                    record.cache, record.stages = model.cache, model.stages
                    await self._load(entry, flexibility, call, record, model)
            finally:
                if entry.runner is None:
                    del self.sizes[key_of(size)]
                    jit.history.sizes = [one for one in jit.history.sizes if one != size]

        entry.is_from_cache, entry.task = True, jit.background.start("load", work)
        return entry

    def _entry(self, size: Lengths) -> CompiledSize:
        self.sizes[key_of(size)] = entry = CompiledSize(size, self._estimate(), self.calls)
        return entry

    async def _compile(
        self,
        entry: CompiledSize,
        flexibility: Flexibility,
        inputs: Tensors | None,
        call: Call,
        record: Operation,
    ) -> None:
        jit, size, key = self._jit, entry.size, key_of(entry.size)
        is_loaded = False
        try:
            jit.say(f"Preparing {jit.name} for {', '.join(f'{k}={n}' for k, n in key)}")
            padded = None
            if inputs is not None and jit.cpu.unusable is None:
                try:
                    padded = await self._padded(call, size, flexibility, inputs)
                except _PaddingError:
                    self._note_failure(entry)  # such calls get sizes that fit them exactly
                    return
                except ExecutionError:  # the call was at fault, and its caller is told
                    return
                except UnusableError:
                    pass
            if padded and not (jit.policy.uses_host and await self._is_usual(padded)):
                padded = None  # outliers would move nodes, or refuse the size, for every later call
            model = await jit.compile(record, size, padded)
            try:
                await self._load(entry, flexibility, call, record, model)
            except ModelError as error:
                if not (model.cache == "hit" and may_need_rebuilding(error)):
                    raise
                model = await jit.compile(record, size, padded, rebuild=True)
                await self._load(entry, flexibility, call, record, model)
            is_loaded = True
            if padded and entry.checked:
                entry.checked.note_checked(padded)
            jit.history.note_size(size)
            await jit.save_history()
        except Exception:
            if not is_loaded:
                self._note_failure(entry)
            raise
        finally:
            if not is_loaded:
                del self.sizes[key]

    async def _is_usual(self, inputs: Tensors) -> bool:
        """Whether a call's `inputs` are typical enough to check a new size on.

        They must be finite. After the graph's first few calls, their peaks must also be like those
        of earlier calls.
        """
        magnitude = measurer(narrow=NARROW)
        peaks = await compute(lambda: [magnitude(inputs[name]) for name in self._dims.shapes])
        is_early = self.calls <= _EARLY_CALLS
        return is_finite(peaks) and (is_early or not self._jit.history.is_outlier(peaks))

    def _note_failure(self, entry: CompiledSize) -> None:
        self._failed[key_of(entry.size)] = entry.task, self.calls
        if len(self._failed) > 8 * MOST_SIZES:
            del self._failed[next(iter(self._failed))]

    async def _padded(
        self, call: Call, size: Lengths, flexibility: Flexibility, inputs: Tensors
    ) -> Tensors:
        """Return a call's `inputs` padded to `size`, if on the CPU that keeps their answer.

        Raises `_PaddingError` if the answer changes. `flexibility` says which dimensions may be
        padded, but it was found at one size only, and a model may have a maximum length, say.
        `call` is the background compile that waits for this.
        """
        sizes, cpu = self._dims.at(size, flexibility.padding), self._jit.cpu
        lengths, wanted = sizes.measure(inputs), sizes.each()[0]
        expected, *_ = await cpu.answer(call, inputs, AFTER_COMPARING)
        if lengths == wanted:
            return inputs
        padded = await compute(sizes.pad, inputs, wanted)
        try:
            actual, *_ = await cpu.answer(call, padded, AFTER_COMPARING)
        except ExecutionError:
            raise _PaddingError from None

        def is_unchanged() -> bool:
            cuts = _cuts(flexibility)
            pairs = (
                without_masks(
                    cut_back(actual[name], cuts.get(name, ()), lengths), one, _PADDING_TOLERANCE
                )
                for name, one in expected.items()
            )
            return all(
                errors(got, one).max(initial=0) <= _PADDING_TOLERANCE * peak(one)
                for got, one in pairs
            )

        if not await compute(is_unchanged):
            raise _PaddingError
        return padded

    async def _load(
        self,
        entry: CompiledSize,
        flexibility: Flexibility,
        call: Call,
        record: Operation,
        model: Model | SplitModel,
    ) -> None:
        placed = await self._jit.load(call, record, model)
        entry.memory = sum(one.binary.size for one in binaries_of(model))
        entry.memory += sum(one.onnx.size for one in host_parts(model))
        entry.runner = entry.checked = CheckedRunner(self._jit, entry.size, placed, self._make)
        if any(map(flexibility.pads, flexibility.padding)):
            sizes: Sizes = self._dims.at(entry.size, flexibility.padding)
            runners = {sizes.each()[0]: entry.checked}
            entry.runner = ShapesRunner(sizes, _cuts(flexibility), flexibility.padding, runners)
        entry.last_used = self.calls


class _PaddingError(Exception):
    """Raised when padding a real call to some size changes its answer on the CPU."""


def _cuts(flexibility: Flexibility) -> dict[str, tuple[Cut, ...]]:
    """For each output by name, the rules for cutting padding off its axes.

    These are the rules in `flexibility` for the dimensions that may be padded, since no others have
    been tested.
    """
    names = [*flexibility.padding]
    return {
        output: tuple(cut for cut in cuts if flexibility.pads(names[cut.dimension]))
        for output, cuts in flexibility.cuts.items()
    }
