"""Answers a whole call with ONNX Runtime on the CPU, in place of the backend."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from .._dispatch.call import Call
from .._dispatch.core import Result
from .._model.arrays import Tensors
from .._model.interface import Port
from .._model.parts import Part
from .._qnn.events import RawEvent
from .._runtime.choices import DETAILED
from .._runtime.cpu_copy import AFTER_ANSWERING
from .._runtime.jit import Jit
from .._telemetry.parts import name_of
from ..profile._details import table_of_parts
from ..profile._parts import host_part
from ..tensor import TensorInfo
from .arrays import to_storage
from .binding import Binder
from .cost import cost_to_read
from .off_loop import off_loop
from .runner import RunResult, profiler

T = TypeVar("T")

#: Converting or copying more elements than this could block the loop for half a millisecond.
HEAVY = 150_000


def is_heavy(values: Iterable[Any]) -> bool:
    """Whether copying or converting these arrays or lists would hold up the event loop."""
    return sum(map(cost_to_read, values)) > HEAVY


async def off_loop_if(call: Call, heavy: bool, function: Callable[..., T], *args: Any) -> T:
    """Return ``function(*args)``, from a worker thread if the work is `heavy` and else directly.

    The worker runs at the priority of `call`, and the wait ends if `call` is cancelled.
    """
    return await off_loop(call, function, *args) if heavy else function(*args)


def host_parts(jit: Jit, reason: str) -> tuple[Part, ...]:
    """Describe where a call ran if the CPU answered it: in one host part, with every node.

    `jit` holds the ONNX model, whose nodes are named. `reason` tells the user why the backend did
    not answer.
    """
    return (Part("onnxruntime", jit.cpu.nodes, reason),)


async def answer_on_cpu(
    jit: Jit, call: Call, slices: Sequence[Tensors], reason: str, level: int
) -> RunResult:
    """Run a whole call on the CPU, and return its result, whose outputs are real values.

    `jit` holds the ONNX model's session on the CPU. `slices` has one set of inputs for each slice
    of the batch. They run in turn, and their outputs are joined along the first axis. `reason`
    tells the user why the backend did not answer. `level` says how closely to profile the call,
    with 0 for not at all.
    """
    result = RunResult({}, None, host_parts(jit, reason))
    result.ran, answers = [], []
    try:
        with call.on_host():
            for inputs in slices:
                outputs, start, end = await jit.cpu.answer(call, inputs, AFTER_ANSWERING)
                answers.append(outputs)
                result.ran.append((0, 0, start, end, None))
    except BaseException:
        call.unfinished = result
        raise
    heavy = len(answers) > 1 and is_heavy(one for its in answers for one in its.values())
    result.arrays = await off_loop_if(call, heavy, joined, answers)
    return profiled(jit, result, level)


def joined(slices: Sequence[Tensors]) -> Tensors:
    """Join the slices of a batch into one set of arrays, along each array's first axis."""
    if len(slices) == 1:
        return slices[0]
    return {name: np.concatenate([one[name] for one in slices]) for name in slices[0]}


def profiled(jit: Jit, result: RunResult, level: int) -> RunResult:
    """Give the `result` of a call that ran on the CPU a profile, and return that same result.

    At profile `level` 0 it gets none. A basic profile has the time of each run on the CPU, and a
    detailed one also lists the nodes of the ONNX model, which `jit` holds.
    """
    if level:
        name = name_of(0, result.parts[0])
        nodes = jit.cpu.nodes if level >= DETAILED else ()
        ops = table_of_parts({name: jit.cpu.ops})
        profile = profiler(jit.engine, jit.name, jit.original.onnx.source.name, ops)
        result.profile = profile(functools.partial(_events, name, nodes, result.ran or ()))
    return result


def _events(
    name: str, nodes: Sequence[str], ran: Sequence[Result], outline: bool = False
) -> Iterator[RawEvent]:
    """Yield the profiling events of a call that the CPU answered, as a part called `name`.

    `ran` has the start and end of each slice of the batch. Each slice gets an event, with one under
    it for each of `nodes` unless only an `outline` is wanted.
    """
    for _, _, start, end, _ in ran:
        yield from host_part(name, (end - start) // 1000, () if outline else nodes)


async def delivered(
    call: Call, label: str, infos: Mapping[str, TensorInfo], values: Tensors, raw: bool, out: Any
) -> Tensors:
    """Return the CPU's outputs (`values`) in the form that the caller of `execute` asked for.

    With `raw` they are quantized as `infos` describes each output, and with `out` they are copied
    into the caller's arrays. `label` names the model in errors.
    """

    def deliver() -> Tensors:
        arrays, ports = {}, []
        for name, info in infos.items():
            array = values[name]
            if info.shape == (1,) and not array.ndim:  # QNN has no scalars
                array = array.reshape(1)
            if raw and (info.quantization or info.storage_dtype != info.dtype):
                where = f'output "{name}" of {label}'
                array = to_storage(array, info, where, raw=False, narrow=False)
            arrays[name], dtype = array, array.dtype
            ports.append(Port(TensorInfo(name, array.shape, dtype, dtype), name))
        if out is None:
            return arrays
        targets = Binder(label, (), ports, narrow=False, batches=False).bind({}, False, out).out
        for name, target in targets.items():
            np.copyto(target, arrays[name])
        return arrays | {**targets}

    if (raw or out is not None) and is_heavy(values.values()):
        return await off_loop(call, deliver, to_end=out is not None)
    return deliver()


def real_valued(info: TensorInfo) -> TensorInfo:
    """Return a tensor's description without its quantization, since the CPU takes real values."""
    return dataclasses.replace(info, storage_dtype=info.dtype, quantization=None)
