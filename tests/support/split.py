"""Models of parts, put together by hand: no compile child, and any cut that a test wants.

    model = await split([npu("a = Add x x"), host("y = Neg a")], inputs="x", outputs="y")
    graph = (await load(backend, model)).graph()

A node is named after its result. `expected` computes the same with NumPy.
"""

from typing import NamedTuple
from unittest import mock

import numpy as np
from onnx import helper

import aioqnn
from aioqnn._model.interface import GraphInterface, Port
from aioqnn._model.parts import HostPart, NpuPart, SplitModel
from aioqnn._model.source import Source
from aioqnn._prepare.load import prepare
from aioqnn._prepare.target import make_target

SHAPE = (2, 4)
OPS = {  # ONNX's name: QNN's, and NumPy's function
    "Add": ("ElementWiseAdd", np.add),
    "Sub": ("ElementWiseSubtract", np.subtract),
    "Max": ("ElementWiseMaximum", np.maximum),
    "Min": ("ElementWiseMinimum", np.minimum),
    "Neg": ("ElementWiseNeg", np.negative),
}


class Node(NamedTuple):
    result: str
    op: str
    inputs: list


class Cut(NamedTuple):
    binary: int | None  # None for the host
    nodes: list


def npu(*lines, binary=0):
    return Cut(binary, [Node(name, op, rest) for name, _, op, *rest in map(str.split, lines)])


def host(*lines):
    return npu(*lines, binary=None)


def expected(cuts, inputs):
    values = dict(inputs)
    for node in (node for cut in cuts for node in cut.nodes):
        values[node.result] = OPS[node.op][1](*(values[name] for name in node.inputs))
    return values


def port(name, shape=SHAPE, dtype=np.float32, *, edge=None):
    info = aioqnn.TensorInfo(name, shape, np.dtype(dtype), np.dtype(dtype))
    return Port(info, edge or name)


def host_part(nodes, inputs, outputs, weights=()):
    """Any ONNX nodes. `inputs` are ports, and `outputs` names."""
    given = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(info.dtype), info.shape)
        for info, name, *_ in inputs
    ]
    made = map(helper.make_empty_tensor_value_info, outputs)
    graph = helper.make_graph(nodes, "host", given, list(made), list(weights))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return HostPart(
        Source.of(model.SerializeToString()),
        tuple(each.native for each in inputs),
        tuple(outputs),
        tuple(node.name for node in nodes),
        {node.name: (node.name, node.op_type) for node in nodes},
        "the test put it there",
    )


def _edges(cuts, outputs):
    """For each cut, what it reads from others and what others read of it."""
    wanted, edges = set(outputs), []
    for cut in reversed(cuts):
        made = [node.result for node in cut.nodes]
        read = dict.fromkeys(name for node in cut.nodes for name in node.inputs)
        reads = [name for name in read if name not in made]
        edges.append((reads, [name for name in made if name in wanted or name not in read]))
        wanted.update(reads)
    return edges[::-1]


async def _compose(context, name, cut, reads, writes, shape, dtype):
    builder = context.builder(name)
    cast = "_32" if dtype == np.int64 else ""  # the HTP's ops take no int64
    for edge in reads:
        given = builder.input(f"{name}_{edge}", shape, dtype)
        if cast:
            builder.node("Cast", given, builder.tensor(f"{name}_{edge}{cast}", shape, np.int32))
    for node in cut.nodes:
        declare = builder.output if node.result in writes else builder.tensor
        result = declare(f"{name}_{node.result}", shape, dtype)
        made = builder.tensor(f"{name}_{node.result}{cast}", shape, np.int32) if cast else result
        inputs = [f"{name}_{edge}{cast}" for edge in node.inputs]
        builder.node(OPS[node.op][0], inputs, made, name=node.result)
        if cast:
            builder.node("Cast", made, result)
    await builder.finalize()
    inputs, outputs = (
        tuple(port(edge, shape, dtype, edge=f"{name}_{edge}") for edge in side)
        for side in (reads, writes)
    )
    ops = {node.result: (node.result, node.op) for node in cut.nodes}
    interface = GraphInterface(name, name, inputs, outputs, ops)
    return NpuPart(cut.binary, interface, tuple(ops))


async def split(cuts, inputs="x", outputs="y", *, shape=SHAPE, dtype=np.float32):
    """All its tensors have one shape and type. Binaries are numbered from 0, with no gaps."""
    parts, contexts, binaries, target = [], {}, [], await make_target()
    async with aioqnn.Backend() as backend:
        for cut, (reads, writes) in zip(cuts, _edges(cuts, outputs.split()), strict=True):
            if cut.binary is None:
                nodes = [helper.make_node(op, args, [name], name) for name, op, args in cut.nodes]
                parts.append(host_part(nodes, [port(name, shape, dtype) for name in reads], writes))
                continue
            if cut.binary not in contexts:
                contexts[cut.binary] = await backend.create_context()
            context, name = contexts[cut.binary], f"part{len(parts)}"
            parts.append(await _compose(context, name, cut, reads, writes, shape, dtype))
        for _, context in sorted(contexts.items()):
            binaries.append(await prepare(await context.to_bytes(), target))
    ports = (tuple(port(name, shape, dtype) for name in side.split()) for side in (inputs, outputs))
    return SplitModel("split", *ports, tuple(binaries), tuple(parts), Source.of(b""))


async def load(backend, model, **options):
    """As `backend.load` of a file that holds `model`."""
    with (
        mock.patch("aioqnn._runtime.loading.identify", return_value=mock.Mock(plain_onnx=None)),
        mock.patch("aioqnn._runtime.loading.prepare_any", mock.AsyncMock(return_value=model)),
    ):
        return await backend.load(b"", name=model.name, **options)
