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
    return sum(map(cost_to_read, values)) > HEAVY


async def off_loop_if(call: Call, heavy: bool, function: Callable[..., T], *args: Any) -> T:
    """Call `function` here, or off the loop if it is `heavy`."""
    return await off_loop(call, function, *args) if heavy else function(*args)


def host_parts(jit: Jit, reason: str) -> tuple[Part, ...]:
    return (Part("onnxruntime", jit.cpu.nodes, reason),)


async def answer_on_cpu(
    jit: Jit, call: Call, slices: Sequence[Tensors], reason: str, level: int
) -> RunResult:
    """Run each slice of a batch on the CPU. Pass the arrays to `delivered` for `raw` and `out`."""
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
    if len(slices) == 1:
        return slices[0]
    return {name: np.concatenate([one[name] for one in slices]) for name in slices[0]}


def profiled(jit: Jit, result: RunResult, level: int) -> RunResult:
    """Give the result of a call that ran on the CPU its profile, if `level` asks for one."""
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
    for _, _, start, end, _ in ran:
        yield from host_part(name, (end - start) // 1000, () if outline else nodes)


async def delivered(
    call: Call, label: str, infos: Mapping[str, TensorInfo], values: Tensors, raw: bool, out: Any
) -> Tensors:
    """Return outputs in the form that the caller asked for: codes with `raw`, and in `out`."""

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
    """A tensor's description without its quantization, as the CPU takes it."""
    return dataclasses.replace(info, storage_dtype=info.dtype, quantization=None)
