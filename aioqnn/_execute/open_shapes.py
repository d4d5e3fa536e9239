"""The `Runner` of a plain ONNX model whose calls may have shapes that were not compiled ahead.

The CPU answers such a call, while a size for it is compiled in the background. docs/shapes.md
states the rules, under "Open dimensions".
"""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._dispatch.call import Call
from .._model.arrays import Tensors
from .._model.open_dims import Flexibility, Lengths
from .._model.parts import Part
from .._runtime.background import Task
from .._runtime.choices import OFF
from .._runtime.cpu_copy import AFTER_COMPARING, UnusableError
from .._runtime.jit import Jit, OneSize
from .._subprocess.limit import in_turn
from .._subprocess.run import CrashError
from .._tasks.snapshot import snapshot
from .._telemetry.operations import Operation
from ..errors import ExecutionError, InputError, ModelError
from ..tensor import TensorInfo
from .arrays import as_array, from_storage, to_storage
from .binding import by_name, check_none_missing
from .on_cpu import answer_on_cpu, delivered, host_parts, is_heavy, off_loop_if, real_valued
from .runner import Runner, RunResult
from .shapes import ShapesRunner
from .size_table import MOST_SIZES, STALE_AFTER, CompiledSize, Key, SizeTable, key_of

#: How many shapes are remembered, in order to notice one that recurs.
_MOST_SEEN = 4096

_NOT_COMPILED = "no size that is compiled fits this call's shape"


class OpenShapesRunner:
    """Sends each call to a compiled size that fits it, or to the CPU while one is compiled.

    `jit` holds what all sizes of the ONNX model share: its files, the CPU's session and the
    background compiles. `make` builds the plain runner, with no checks, of a size that is on the
    device. If the user's `dims` listed sizes for every open dimension, `ahead` is the runner of
    those sizes, which always stay loaded. Otherwise it is None.
    """

    def __init__(
        self, jit: Jit, make: Callable[[OneSize], Runner], ahead: ShapesRunner | None = None
    ) -> None:
        self._jit, self._dims, self._ahead = jit, jit.original.dims, ahead
        self._table = SizeTable(jit, make)
        self.inputs: Mapping[str, TensorInfo]
        self.outputs: Mapping[str, TensorInfo]
        self.inputs_as_given: Mapping[str, TensorInfo]
        self.outputs_as_returned: Mapping[str, TensorInfo]
        if ahead is None:
            self.inputs, self.outputs = jit.original.inputs, jit.original.outputs
            self.inputs_as_given, self.outputs_as_returned = self.inputs, self.outputs
            self._flexibility = jit.history.flexibility if jit.is_checked else Flexibility()
        else:
            self.inputs, self.outputs = ahead.inputs, ahead.outputs
            self.inputs_as_given = ahead.inputs_as_given
            self.outputs_as_returned = jit.original.outputs
            padding = {name: ahead.padding[name] for name in ahead.sizes.lists}
            self._flexibility = Flexibility((), padding, ahead.cuts)
        self._probing: Task[None] | None = None
        self._probe_from = 0  # the call count from which a failed probe may be tried again
        #: The calls that came while the probe ran, one for each shape that may be worth a compile.
        self._early: dict[Key, tuple[Lengths, Tensors]] = {}
        self._seen: collections.OrderedDict[Key, int] = collections.OrderedDict()
        self._has_exact_size = bool(jit.history.sizes)

    @property
    def parts(self) -> tuple[Part, ...]:
        """Where the model runs: the parts of the compiled size that was used or loaded last.

        Until a size is loaded, this is one part on the CPU. If `dims` listed the sizes, it is the
        largest one's parts.
        """
        loaded = [one for one in self._table.sizes.values() if one.checked is not None]
        if self._ahead is None and loaded:
            newest = max(reversed(loaded), key=lambda one: one.last_used)
            assert newest.checked is not None
            return newest.checked.parts
        return self._ahead.parts if self._ahead else host_parts(self._jit, _NOT_COMPILED)

    async def run(self, call: Call, inputs: Any, *, raw: bool, out: Any, level: int) -> RunResult:
        out, given = snapshot(out), snapshot(by_name(self._jit.name, inputs, self.inputs, "input"))
        others = [one for one in given.values() if not isinstance(one, np.ndarray)]
        arrays = await off_loop_if(call, is_heavy(others), self._read, given)
        if self._ahead is not None and self._ahead.serves(arrays):
            return await self._ahead.run(call, arrays, raw=raw, out=out, level=level)
        check_none_missing(self._jit.name, arrays, self.inputs, self.inputs)
        lengths, problem = self._dims.measure(arrays)
        if raw and self._ahead is not None:
            arrays = await off_loop_if(call, is_heavy(arrays.values()), self._from_codes, arrays)
            result = await self._run(call, arrays, lengths, problem, None, level)
            result.arrays = await self._delivered(call, result, raw, out)
            return result
        return await self._run(call, arrays, lengths, problem, out, level)

    async def compile_ahead(self, call: Call, inputs: Tensors) -> None:
        """Compile the size that `inputs` need, check it on them, and wait until it is loaded.

        `call` is the load that asks for this, and has the timeout and the cancel token. It raises
        `InputError` if the inputs do not suit the model.
        """
        by_name(self._jit.name, inputs, self.inputs, "input")
        check_none_missing(self._jit.name, inputs, self.inputs, self.inputs)
        lengths, problem = self._dims.measure(inputs)
        if problem:
            raise InputError(problem)
        entry = await self._compiled_for(call, inputs, lengths)
        if not (entry.checked and entry.checked.has_checked(inputs)):
            self._jit.is_first_call = False  # or it would lift the load's timeout
            await entry.run(call, inputs, None, OFF)
            self._jit.is_first_call = True
        await self._jit.ready(call)

    async def _run(
        self, call: Call, arrays: Tensors, lengths: Lengths, problem: str, out: Any, level: int
    ) -> RunResult:
        jit, table = self._jit, self._table
        table.calls += 1
        try:
            if jit.policy.uses_host and (
                jit.cpu.unusable is None or (jit.cpu.is_lost and jit.is_checked)
            ):
                return await self._run_now(call, arrays, lengths, problem, out, level)
        except UnusableError as why:
            jit.go_unchecked(why)
        if problem:
            raise InputError(problem)
        entry = await self._compiled_for(call, arrays, lengths)
        entry.last_used = table.calls
        return await entry.run(call, arrays, out, level)

    async def _run_now(
        self, call: Call, arrays: Tensors, lengths: Lengths, problem: str, out: Any, level: int
    ) -> RunResult:
        """Run a call on a loaded size or else on the CPU, and return its result.

        It never waits for a compile, but may start one for later calls. It does wait for a size
        that is being loaded from the cache. `arrays` are the inputs, and `lengths` are their
        lengths in the open dimensions. `problem` is empty, or says why no compiled size could take
        these shapes, and is raised as `InputError` if the CPU cannot take them either. `out` holds
        the caller's output arrays, if any. `level` says how closely to profile the call, with 0 for
        not at all.
        """
        table, entry, is_wanted = self._table, None, False
        if not problem:
            entry = self._known(lengths)
            if entry is not None and entry.is_from_cache and not entry.task.done:
                await entry.task.wait(call)
                entry = self._known(lengths)
            is_wanted = entry is None and self._is_wanted(lengths)
        if not problem and (entry is None or entry.runner is None):
            entry = self._larger(lengths)
        copies = None
        if is_wanted or entry is None:
            copies = await self._for_cpu(call, arrays, is_wanted)
        try:
            if entry is not None and entry.runner is not None:
                entry.last_used = table.calls
                try:
                    return await entry.run(call, arrays, out, level)
                except InputError:  # either the CPU can take it, or the error comes again
                    call.unfinished = None
            if copies is None:
                copies = await self._for_cpu(call, arrays, False)
            self._jit.is_first_call = False
            result = await answer_on_cpu(self._jit, call, [copies], _NOT_COMPILED, level)
        except ExecutionError:
            is_wanted = False
            if problem:
                raise InputError(problem) from None
            raise
        finally:  # after a timeout too, which a call on the backend may meet
            if is_wanted and copies is not None:
                self._want(lengths, copies)
        self._jit.note_answered_on_cpu()
        result.arrays = await self._delivered(call, result, False, out)
        return result

    def _read(self, given: Mapping[str, Any]) -> Tensors:
        return {k: as_array(one, self.inputs[k], self._where(k)) for k, one in given.items()}

    def _from_codes(self, arrays: Tensors) -> Tensors:
        return {
            name: from_storage(
                to_storage(one, self.inputs[name], self._where(name), raw=True, narrow=False),
                self.inputs[name],
            )
            for name, one in arrays.items()
        }

    async def _for_cpu(self, call: Call, arrays: Tensors, copy: bool) -> Tensors:
        return await off_loop_if(call, is_heavy(arrays.values()), self._real, arrays, copy)

    def _real(self, arrays: Tensors, copy: bool) -> Tensors:
        """Convert a call's input `arrays` to the ONNX model's own dtypes, for the CPU.

        With `copy`, the results never share memory with the caller's arrays.
        """
        values = {
            k: to_storage(one, real_valued(self.inputs[k]), self._where(k), raw=False, narrow=False)
            for k, one in arrays.items()
        }
        return {name: one.copy() for name, one in values.items()} if copy else values

    def _where(self, name: str) -> str:
        return f'input "{name}" of {self._jit.name}'

    async def _delivered(self, call: Call, result: RunResult, raw: bool, out: Any) -> Tensors:
        return await delivered(call, self._jit.name, self.outputs, result.arrays, raw, out)

    def _size_for(self, lengths: Lengths) -> tuple[Lengths, bool]:
        """Choose the size to compile for a call whose open dimensions have these `lengths`.

        A dimension that may be padded is rounded up, unless that size has failed to compile.
        Returns the size, and True if it can serve other lengths in every dimension, by padding
        calls or by running their batch in slices.
        """
        flexibility = self._flexibility
        assert flexibility is not None
        size = self._dims.size_for(lengths, flexibility, pad=True)
        exact = self._dims.size_for(lengths, flexibility, pad=False)
        if self._table.has_failed(key_of(size)):
            return exact, False
        varying = (name for name in self._dims.names if name not in flexibility.sliced)
        return size, all(map(flexibility.pads, varying))

    def _known(self, lengths: Lengths) -> CompiledSize | None:
        """The size that should serve a call, if it is loaded, loading or compiling, or else None.

        `lengths` are the call's lengths in the model's open dimensions. If an earlier process
        compiled the size and there is room for it, this starts to load it from the cache. It
        returns None until it is known whether the model's calls can be padded.
        """
        if self._flexibility is None:
            return None
        table, (size, _) = self._table, self._size_for(lengths)
        entry = table.sizes.get(key_of(size))
        if entry is None and size in self._jit.history.sizes and table.make_room(at_any_cost=False):
            return table.add_from_cache(size, self._flexibility)
        return entry

    def _larger(self, lengths: Lengths) -> CompiledSize | None:
        """The smallest loaded size to which a call can be padded, or None if there is none.

        `lengths` are the call's lengths in the model's open dimensions. It also returns None until
        it is known whether calls can be padded, and if the padded size that suits this call has
        failed to compile, since padding may be what failed.
        """
        if (flexibility := self._flexibility) is None:
            return None
        exact = self._dims.size_for(lengths, flexibility, pad=False)
        if self._table.has_failed(key_of(self._dims.size_for(lengths, flexibility, pad=True))):
            return None  # padding may be what failed
        fitting = (
            entry
            for entry in self._table.sizes.values()
            if entry.runner is not None
            and all(
                entry.size[name] >= length if flexibility.pads(name) else entry.size[name] == length
                for name, length in exact.items()
            )
        )
        return min(fitting, key=lambda entry: sum(entry.size.values()), default=None)

    def _is_wanted(self, lengths: Lengths) -> bool:
        """Count a call that has no compiled size, and return whether to compile one for it.

        `lengths` are the call's lengths in the model's open dimensions. A size is worth a compile
        if padding or slicing lets it serve other lengths too. A size that serves only these lengths
        is worth one when they come again, or at once if the model has no other size of that kind.
        It must not have failed to compile, and there must be room for it, which this makes by
        evicting sizes that are out of use. Until it is known whether calls can be padded, a call
        counts as worth one if its lengths, rounded up as for padding, differ from those of the
        earlier calls, or is the second with its lengths.
        """
        if self._flexibility is None:
            recurs = self._count(key_of(lengths)) == 2
            is_new = self._early_key(lengths) not in self._early
            has_room = len(self._early) < 2 * MOST_SIZES
            return (recurs or is_new) and has_room and self._table.calls >= self._probe_from
        size, is_shared = self._size_for(lengths)
        recurs = self._count(key_of(size)) > 1
        if self._table.has_failed(key_of(size)):
            return False
        is_due = is_shared or recurs or not self._has_exact_size
        return is_due and self._table.make_room(at_any_cost=False)

    def _count(self, key: Key) -> int:
        self._seen[key] = count = self._seen.pop(key, 0) + 1
        if len(self._seen) > _MOST_SEEN:
            self._seen.popitem(last=False)
        return count

    def _early_key(self, lengths: Lengths) -> Key:
        """A key that groups similar calls, while it is not yet known if they can be padded.

        It holds a call's `lengths` in the model's open dimensions, rounded up as for padding.
        Dimensions that may be a batch size are left out.
        """
        batch = self._dims.first_axis_only()
        return key_of(
            {k: self._dims.rounded_up(k, n) for k, n in lengths.items() if k not in batch}
        )

    def _want(self, lengths: Lengths, inputs: Tensors) -> None:
        """Start to compile the size for a call that has just run, if it is still worth a compile.

        `lengths` are those of the call's open dimensions, and the size is checked on its `inputs`.
        If it is still unknown whether the model's calls can be padded, the call is kept until a
        probe has found that out.
        """
        if self._flexibility is None:
            key = self._early_key(lengths)
            if key in self._early:  # a shape that recurs gets a key that no rounded shape has
                key = (*key_of(lengths), ("", 0))
            self._early[key] = lengths, inputs
            self._probe(lengths, inputs)
            return
        table, (size, is_shared) = self._table, self._size_for(lengths)
        key = key_of(size)
        if key in table.sizes or table.has_failed(key):
            return
        is_due = is_shared or self._seen.get(key, 0) > 1 or not self._has_exact_size
        if is_due and table.make_room(at_any_cost=False):
            self._add(size, inputs)
            self._has_exact_size |= not is_shared

    def _add(self, size: Lengths, inputs: Tensors) -> CompiledSize:
        assert self._flexibility is not None
        real = self._dims.first_slice(inputs, size) if self._jit.checks_calls else None
        return self._table.add(size, self._flexibility, real)

    def _probe(self, lengths: Lengths, inputs: Tensors) -> Task[None]:
        """Start the background task that finds whether the model's calls may be padded or sliced.

        A sliced call runs its batch in several smaller ones. The probe starts from one call's
        `inputs`, whose open dimensions have `lengths`. Once it has the answer, it starts the
        compiles for the calls that came meanwhile. Returns the task, which is the running one if
        there is one already.
        """
        jit = self._jit

        async def work(call: Call, _: Operation) -> None:
            try:
                jit.say(f"Finding which sizes can serve the calls of {jit.name}")
                found = await in_turn(
                    jit.original.flexibility(
                        lengths,
                        inputs if jit.checks_calls else None,
                        may_slice=jit.engine.driver.capabilities().batch_multiples,
                    )
                )
                jit.history.flexibility = found
            except CrashError:  # the next process tries again
                found = Flexibility()
            except Exception:
                self._probe_from = self._table.calls + STALE_AFTER
                raise
            finally:
                early, self._early = self._early, {}
            self._flexibility, seen, self._seen = found, self._seen, collections.OrderedDict()
            for key, count in seen.items():
                size = key_of(self._size_for(dict(key))[0])
                self._seen[size] = self._seen.get(size, 0) + count
            for one in early.values():
                self._want(*one)
            await jit.save_history()

        if self._probing is None or self._probing.done:
            self._probing = jit.start_compile(work)
        return self._probing

    async def _compiled_for(self, call: Call, arrays: Tensors, lengths: Lengths) -> CompiledSize:
        """Return the loaded size for a call, compiling it and waiting for that if need be.

        This is for a call that the CPU may not answer meanwhile. `arrays` are its inputs, and
        `lengths` are their lengths in the open dimensions. If the size cannot be compiled, now or
        earlier, this raises the compile's error.
        """
        table, copies = self._table, None
        while True:
            entry = self._known(lengths)
            if entry is not None and entry.runner is not None:
                return entry
            if entry is not None:
                await (entry.task.wait if entry.is_from_cache else entry.task.result)(call)
                if entry.runner is None and copies and not table.has_failed(key_of(entry.size)):
                    # This raises the call's own error.
                    await self._jit.cpu.answer(call, copies, AFTER_COMPARING)
            elif copies is None:
                copies = await self._for_cpu(call, arrays, True)
            elif self._flexibility is None:
                await self._probe(lengths, copies).result(call)
            elif failed := table.has_failed(key_of(size := self._size_for(lengths)[0])):
                await failed.result(call)
                raise ModelError(f"{self._jit.name} cannot be compiled for this call's shape.")
            elif table.make_room(at_any_cost=True):
                self._add(size, copies)
            else:
                await next(iter(table.sizes.values())).task.wait(call)
