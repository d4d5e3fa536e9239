"""The `Runner` of a model that is split into graphs on the backend and nodes on the host."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._dispatch.call import Call
from .._dispatch.core import Result
from .._model.arrays import Array
from .._model.parts import HostPart, Part, parts_of
from .._qnn.events import RawEvent
from .._runtime.choices import DETAILED
from .._runtime.engine import Engine
from .._runtime.placing import PlacedParts
from .._tasks.snapshot import snapshot
from .._telemetry.parts import name_of
from ..profile._details import table_of_parts
from ..profile._parts import backend_part, host_part
from .attempts import run_chain
from .binding import Binder, Bound
from .off_loop import bind, off_loop
from .prebound import PreboundInputs
from .runner import RunResult, profiler
from .slicing import why_not_sliced
from .stages import Edges, NpuStage, stages_of

#: Copying more elements than this could block the loop for half a millisecond.
_HEAVY = 500_000
_NOTHING = np.empty(0)


class PartsRunner:
    """Runs a model's parts in order, each on the backend of `engine` or on the host.

    `placed` has the model's description and its loaded parts. `label` is its name, for errors and
    profiles.
    """

    def __init__(self, engine: Engine, label: str, placed: PlacedParts) -> None:
        model = placed.model
        self._engine, self._label, self._ports = engine, label, model.outputs
        self.inputs = {port.info.name: port.info for port in model.inputs}
        self.outputs = {port.info.name: port.info for port in model.outputs}
        self.inputs_as_given, self.outputs_as_returned = self.inputs, self.outputs
        self.parts = parts_of(model, engine.info.name)
        self._fixed = not any(None in info.shape for info in self.outputs.values())
        # The host computes int64 as it is, so only what reaches the NPU is checked, by its stage.
        self._binder = Binder(
            label,
            model.inputs,
            model.outputs if self._fixed else (),
            narrow=False,
            batches=self._fixed and placed.batch_multiples,
            why_not_sliced=why_not_sliced(model.rows, placed.batch_multiples),
        )
        self._given = [port.native for port in model.inputs if port.native is not None]
        self._results = [port.native or "" for port in model.outputs]
        self._host_nodes: dict[int, Sequence[str]] = {}
        ops = {}
        for at, part in enumerate(model.parts):
            if isinstance(part, HostPart):
                self._host_nodes[at] = list(part.ops or part.nodes)
            its = part.ops if isinstance(part, HostPart) else part.graph.ops
            ops[name_of(at, self.parts[at])] = its
        self._profile = profiler(engine, label, model.name, table_of_parts(ops))
        self._stages = stages_of(engine, label, placed)
        self._lone = self._lone_stage()

    def _lone_stage(self) -> NpuStage | None:
        """The model's parts as one NPU job, if that job is all that a call has to do, or else None.

        That needs a model with no host part, and no conversion or copy before or after the job.
        """
        if len(self._stages) == 1 and len(set(self._results)) == len(self._results):
            [(stage, _)] = self._stages
            if isinstance(stage, NpuStage) and stage.works_in_place(self._ports):
                return stage
        return None

    async def run(self, call: Call, inputs: Any, *, raw: bool, out: Any, level: int) -> RunResult:
        result = RunResult({}, None, self.parts)
        result.ran = ran = list[Result]()
        try:
            if self._lone is not None and type(inputs) is PreboundInputs:
                result.arrays = await self._run_prebound(call, self._lone, inputs, level, ran)
            else:
                given = {**inputs} if type(inputs) is PreboundInputs else inputs
                result.arrays = await self._run_stages(call, given, raw, snapshot(out), level, ran)
        except BaseException:
            call.unfinished = result
            raise
        if level:
            decode = self._engine.dispatcher.core.events
            nodes = self._host_nodes if level >= DETAILED else {}
            events = functools.partial(_events, decode, self.parts, nodes, ran)
            result.profile = self._profile(events)
        return result

    def _edges(self, bound: Bound) -> tuple[Edges, Edges]:
        """Split a call's `bound` arrays into inputs and output buffers, each by tensor name."""
        outputs = bound.arrays[len(self._given) :]
        targets = dict(zip(self._results[::-1], outputs[::-1], strict=False))
        return dict(zip(self._given, bound.arrays, strict=False)), targets

    async def _run_prebound(
        self, call: Call, stage: NpuStage, inputs: PreboundInputs, level: int, ran: list[Result]
    ) -> Edges:
        bound = await bind(call, self._binder, inputs, True, None)
        if bound is not inputs.bound or not inputs.steps:
            inputs.steps = stage.steps(*self._edges(bound), bound.shared)
        await run_chain(self._engine, call, inputs.steps, level, ran)
        return self._binder.unpack(bound, True)

    async def _run_stages(
        self, call: Call, inputs: Any, raw: bool, out: Any, level: int, ran: list[Result]
    ) -> Edges:
        binder, known = self._binder, out if self._fixed else None
        bound = binder.borrow(inputs, raw, known) or await bind(call, binder, inputs, raw, known)
        if bound.multiple > 1:
            return await self._run_slices(call, bound, raw, level, ran)
        edges, targets = self._edges(bound)
        count = len(self._given)
        # So that a converted input is freed after its last use.
        bound.arrays[:count] = [_NOTHING] * count
        for stage, dead in self._stages:
            await stage.run(call, edges, targets, level, bound.shared, ran)
            for name in dead:
                del edges[name]
        return await self._unpack(call, bound, edges, raw, out)

    async def _run_slices(
        self, call: Call, bound: Bound, raw: bool, level: int, ran: list[Result]
    ) -> Edges:
        """Run a batch that is a multiple of the compiled one, slice by slice through all parts.

        `bound` has the call's input arrays and output buffers. `level` says how closely to profile
        the call, with 0 for not at all. The status, times and profile events of each part that runs
        are appended to `ran`. Returns the outputs by name, which are dequantized unless `raw`.
        """
        count = len(self._given)
        for at in range(bound.multiple):
            arrays = [one.reshape(bound.multiple, -1, *one.shape[1:])[at] for one in bound.arrays]
            edges, targets = self._edges(Bound(arrays, 1, {}))
            for stage, dead in self._stages:
                await stage.run(call, edges, targets, level, bound.shared, ran)
                for name in dead:
                    del edges[name]
            pairs = zip(arrays[count:], (edges[name] for name in self._results), strict=True)
            copies = [(target, result) for target, result in pairs if target is not result]
            if sum(result.size for _, result in copies) <= _HEAVY:
                _copy(copies)
            else:
                await off_loop(call, _copy, copies, to_end=bool(bound.out))
        if self._binder.is_slow_to_unpack(bound, raw):
            return await off_loop(call, self._binder.unpack, bound, raw, to_end=bool(bound.out))
        return self._binder.unpack(bound, raw)

    async def _unpack(self, call: Call, bound: Bound, edges: Edges, raw: bool, out: Any) -> Edges:
        results = [edges[name] for name in self._results]
        binder = self._binder
        shapes = [result.shape for result in results]
        if shapes != [port.info.shape for port in self._ports]:  # only now are they known
            ports = [
                port._replace(info=dataclasses.replace(port.info, shape=shape))
                for port, shape in zip(self._ports, shapes, strict=True)
            ]
            binder = Binder(self._label, (), ports, narrow=False, batches=False)
            bound = binder.bind({}, raw, out)

        def unpack() -> Edges:
            taken = {*self._given}  # no output may share its array with an input or another output
            first = len(bound.arrays) - len(results)
            for at, (name, result) in enumerate(zip(self._results, results, strict=True), first):
                bound.arrays[at] = result.copy() if name in taken else result
                taken.add(name)
            return binder.unpack(bound, raw)

        buffers = bound.arrays[len(bound.arrays) - len(results) :]
        moved = sum(one.size for one, its in zip(results, buffers, strict=True) if one is not its)
        if moved <= _HEAVY and not binder.is_slow_to_unpack(bound, raw):
            return unpack()
        return await off_loop(call, unpack, to_end=bool(bound.out))


def _copy(copies: Sequence[tuple[Array, Array]]) -> None:
    for target, result in copies:
        target[...] = result.reshape(target.shape)


def _events(
    decode: Callable[[Any, bool], Iterable[RawEvent]],
    parts: Sequence[Part],
    host_nodes: Mapping[int, Sequence[str]],
    ran: Sequence[Result],
    outline: bool = False,
) -> Iterator[RawEvent]:
    """Yield a call's profile events: one for each part that it ran, with those of its ops.

    `ran` has the times and recorded events of each run of one of the model's `parts`, in order. A
    batch in slices goes through the parts several times. `decode(recorded, outline)` reads the
    events of a backend part, and `host_nodes` names the nodes of each host part by its index. With
    `outline`, the events of most ops are left out.
    """
    for number, (_, _, start, end, copied) in enumerate(ran):
        part = parts[at := number % len(parts)]  # each slice of a batch runs them all
        name, microseconds = name_of(at, part), (end - start) // 1000
        if copied is None:
            yield from host_part(name, microseconds, () if outline else host_nodes.get(at, ()))
        else:
            yield from backend_part(name, microseconds, decode(copied, outline))
