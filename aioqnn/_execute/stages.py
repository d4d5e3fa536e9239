"""Runs a model of parts in stages. A stage is one host part, or a run of consecutive NPU parts.

The tensors that pass between parts are called edges, and a call keeps them in a dict by name. Each
stage reads some edges and adds others. It also appends the result of each of its parts to the
call's list `ran`.
"""

import collections
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import anyio
import numpy as np

from .._dispatch.call import Call
from .._dispatch.core import Result
from .._model.arrays import Array
from .._model.interface import Port
from .._model.parts import HostPart, NpuPart
from .._runtime.engine import Engine
from .._runtime.host import HostSession, host_semaphores
from .._runtime.native_context import NativeGraph
from .._runtime.placing import PlacedParts
from .._tasks.workers import offload
from ..errors import ExecutionError, InputError
from ..tensor import TensorInfo
from . import attempts
from .arrays import is_borrowable, is_quantized, may_wrap, to_storage
from .off_loop import off_loop

Edges: TypeAlias = dict[str, Array]

#: Checking or copying more elements than this could block the loop for half a millisecond.
_HEAVY = 150_000


class HostStage:
    """Runs one host `part` of a model in its ONNX Runtime `session`, on a worker thread.

    `turns` has a semaphore for each priority, which limits how many calls of that priority run on
    the host at once.
    """

    def __init__(self, part: HostPart, session: HostSession, turns: Sequence[anyio.Semaphore]):
        self.reads, self.writes = part.inputs, part.outputs
        self._session, self._turns = session, turns

    async def run(
        self, call: Call, edges: Edges, targets: Edges, level: int, shared: bool, ran: list[Result]
    ) -> None:
        inputs = {name: edges[name] for name in self.reads}
        with call.interruptible():
            async with self._turns[call.priority]:
                with call.on_host():
                    outputs, start, end = await offload(self._session.run, inputs)
        ran.append((0, 0, start, end, None))
        edges.update(zip(self.writes, outputs, strict=True))


class _Link(NamedTuple):
    """One NPU part in a chain: its loaded `graph`, and descriptions of its inputs and outputs."""

    graph: NativeGraph
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]


class NpuStage:
    """Consecutive NPU parts of the model `label`, which run back to back as one job.

    `links` has each part's graph and tensors. `wanted` names the tensors that are read after these
    parts, and `given` has the model's own inputs by name.
    """

    def __init__(
        self,
        engine: Engine,
        label: str,
        links: Sequence[_Link],
        wanted: Collection[str],
        given: Mapping[str, TensorInfo],
    ) -> None:
        self._engine, self._label, self._links, self._given = engine, label, links, given
        self._narrow = engine.driver.library.narrows_int64
        made = {info.name: info for link in links for info in link.outputs}
        read = {info.name: info for link in links for info in link.inputs}
        self._incoming = [info for name, info in read.items() if name not in made]
        self._outgoing = [info for name, info in made.items() if name in wanted]
        self.reads = [info.name for info in self._incoming]
        self._to_check = [info for info in self._incoming if not self._always_fits(info)]
        self._reused = _reused_buffers(links, wanted)
        self._widened = [info for info in self._outgoing if _edge_dtype(info) != info.storage_dtype]

    async def run(
        self, call: Call, edges: Edges, targets: Edges, level: int, shared: bool, ran: list[Result]
    ) -> None:
        """Run these NPU parts on the call's tensors in `edges`, and add their outputs to that dict.

        An output that has a fitting buffer in `targets` is written into it. `level` says how
        closely to profile the call, with 0 for not at all. `shared` says whether any array is in
        memory that is shared with the NPU. The status, times and profile events of each part are
        appended to `ran`.
        """
        buffers = {info.name: edges[info.name] for info in self._incoming}
        if unfit := [info for info in self._to_check if not self._fits(buffers[info.name], info)]:
            await _convert(call, self._conform, unfit, buffers)
        steps = self.steps(buffers, targets, shared)
        await attempts.run_chain(self._engine, call, steps, level, ran)
        if self._widened:
            await _convert(call, _widen, self._widened, buffers)
        for info in self._outgoing:
            edges[info.name] = buffers[info.name]

    def steps(self, buffers: Edges, targets: Edges, shared: bool) -> list[attempts.Step]:
        """List the graph of each of these NPU parts with the arrays that it reads and writes.

        Inputs come from `buffers`, by tensor name, and the array for each output is added there.
        That array is taken from `targets` if it has one that fits. `shared` says whether any array
        is in shared memory.
        """
        steps = []
        for graph, inputs, outputs in self._links:
            for info in outputs:
                buffers[info.name] = self._buffer(info, buffers, targets)
            arrays = [buffers[info.name] for info in (*inputs, *outputs)]
            steps.append(attempts.Step(graph, arrays, shared))
        return steps

    def works_in_place(self, results: Sequence[Port]) -> bool:
        """Whether these NPU parts can run directly on a call's own input and output arrays.

        They can if no tensor needs a conversion before or after them, and the tensors that they
        give are exactly `results`, the outputs of the whole model.
        """
        made = {(one.name, one.shape, one.storage_dtype) for one in self._outgoing}
        wanted = {(one.native, one.info.shape, one.info.storage_dtype) for one in results}
        return made == wanted and not self._to_check and not self._widened

    def _buffer(self, info: TensorInfo, buffers: Edges, targets: Edges) -> Array:
        if info.name in self._reused:
            return buffers[self._reused[info.name]]
        target = targets.get(info.name)
        if target is not None and target.shape == info.shape and target.dtype == info.storage_dtype:
            return target
        return np.empty(info.shape, info.storage_dtype)

    def _always_fits(self, info: TensorInfo) -> bool:
        """Whether the tensor `info`, which these NPU parts read, needs no check or conversion.

        That is so if it is one of the whole model's inputs, with the same shape and stored dtype,
        and does not hold 64-bit integers that the backend would compute in 32 bits.
        """
        port, storage = self._given.get(info.name), info.storage_dtype
        is_alike = port is not None and (port.shape, port.storage_dtype) == (info.shape, storage)
        return is_alike and not may_wrap(storage, self._narrow)

    def _fits(self, array: Array, info: TensorInfo) -> bool:
        storage = info.storage_dtype
        is_as_stored = array.shape == info.shape and is_borrowable(array, storage)
        return is_as_stored and not may_wrap(storage, self._narrow)

    def _conform(self, array: Array, info: TensorInfo) -> Array:
        given = info.name in self._given
        where = f'{"input" if given else "tensor"} "{info.name}" of {self._label}'
        if array.shape != info.shape and not array.size == math.prod(info.shape) == 1:
            raise ExecutionError(
                f"{where} has shape {array.shape}, and the part on the NPU that reads it was "
                f"compiled for {info.shape}. If its shape depends on the data, correct the shape "
                "that the ONNX model declares for it."
            )
        try:
            return to_storage(array, info, where, raw=True, narrow=self._narrow)
        except InputError as error:
            if given:
                raise
            raise ExecutionError(
                f"{error}\nThe host computed it for a part on the NPU: give inputs that keep it "
                "smaller, or change the model."
            ) from None


def _edge_dtype(info: TensorInfo) -> np.dtype[Any]:
    return info.storage_dtype if is_quantized(info) else info.dtype


def _widen(array: Array, info: TensorInfo) -> Array:
    return array.astype(info.dtype)


async def _convert(call: Call, convert: Any, infos: Sequence[TensorInfo], buffers: Edges) -> None:
    def each() -> Edges:
        return {info.name: convert(buffers[info.name], info) for info in infos}

    if sum(math.prod(info.shape) for info in infos) <= _HEAVY:
        buffers.update(each())
    else:
        buffers.update(await off_loop(call, each))


def _reused_buffers(links: Sequence[_Link], wanted: Collection[str]) -> dict[str, str]:
    """Find the tensors in a chain of NPU parts (`links`) that can reuse an earlier tensor's buffer.

    The result maps each such tensor's name to that of an earlier one, of its shape and dtype, that
    is no longer read. Tensors in `wanted` outlive the chain, so they are left out. A chain's
    buffers are all allocated before it starts, so reuse takes the place of freeing.
    """
    last = {info.name: at for at, link in enumerate(links) for info in link.outputs + link.inputs}
    dead: dict[object, list[str]] = collections.defaultdict(list)
    dying: dict[int, list[TensorInfo]] = collections.defaultdict(list)
    reused = {}
    for at, link in enumerate(links):
        for info in link.outputs:
            if info.name not in wanted:
                if spare := dead[info.shape, info.storage_dtype]:
                    reused[info.name] = spare.pop()
                dying[last[info.name]].append(info)
        for info in dying.pop(at, ()):
            dead[info.shape, info.storage_dtype].append(info.name)
    return reused


def _grouped(placed: PlacedParts) -> Iterator[tuple[HostPart, HostSession] | list[_Link]]:
    """Yield the loaded parts of the model `placed` in order, with NPU parts grouped in chains.

    A host part comes with its ONNX Runtime session. A chain is a list of consecutive NPU parts. It
    also ends where the next part stores one of its inputs in another dtype than the chain does.
    """
    chain: list[_Link] = []
    stored: dict[str, np.dtype[Any]] = {}  # how the chain holds each of its edges
    for part, native in zip(placed.model.parts, placed.parts, strict=True):
        ports = part.graph.inputs if isinstance(part, NpuPart) else ()
        inputs = [port.info for port in ports if port.native is not None]
        recast = any(stored.get(i.name, i.storage_dtype) != i.storage_dtype for i in inputs)
        if chain and (recast or isinstance(part, HostPart)):
            yield chain
            chain, stored = [], {}
        if isinstance(part, HostPart):
            assert isinstance(native, HostSession)
            yield part, native
        else:
            assert isinstance(native, NativeGraph)
            chain.append(_Link(native, inputs, [port.info for port in part.graph.outputs]))
            stored |= {info.name: info.storage_dtype for info in inputs + chain[-1].outputs}
    if chain:
        yield chain


def stages_of(
    engine: Engine, label: str, placed: PlacedParts
) -> list[tuple[HostStage | NpuStage, list[str]]]:
    """Group a loaded model's parts into stages: one host part, or consecutive NPU parts.

    `placed` is the model, loaded on `engine`, and `label` is its name for errors. Returns the
    stages in order, ready to run, each with the names of the tensors that can be freed after it.
    """
    turns = host_semaphores()
    given = {port.native or "": port.info for port in placed.model.inputs}
    wanted = {port.native or "" for port in placed.model.outputs}
    stages: list[tuple[HostStage | NpuStage, list[str]]] = []
    for group in reversed(list(_grouped(placed))):
        stage: HostStage | NpuStage
        if isinstance(group, list):
            stage = NpuStage(engine, label, group, wanted, given)
            touched = {*stage.reads}
        else:
            stage = HostStage(*group, turns)
            touched = {*stage.reads, *stage.writes}
        stages.append((stage, sorted(touched - wanted)))
        wanted.update(stage.reads)
    return stages[::-1]
