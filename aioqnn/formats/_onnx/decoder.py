"""Turns a language model's export with a cache into one step of fixed shapes. Only in the child.

The cache has a fixed capacity, and the mask hides the part that is not yet in use.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ..._words import quoted
from ...errors import UnsupportedError
from .._model.decoder import IDS, LAST, LOGITS, MASK, POSITIONS, Array, CacheTensor, Tensors
from .cpu import CpuModel
from .rewrites.tensors import names_read

_PAST = re.compile(r"past_key_values\.\d+\.(key|value)")
_SHAPES = {IDS: (1, "width"), POSITIONS: (1, "width"), MASK: (1, "length")}
_EXPORT = "Export it with `optimum-cli export onnx --task text-generation-with-past`."


def cache_of(graph: onnx.GraphProto, label: str) -> list[CacheTensor]:
    """Its cache's tensors. A model with any input that a step cannot fill is refused."""
    weights, outputs = {one.name for one in graph.initializer}, {one.name for one in graph.output}
    given = {one.name: one for one in graph.input if one.name not in weights}
    cache = []
    for name, info in given.items():
        if _PAST.fullmatch(name):
            dims = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
            new = name.replace("past_key_values", "present")
            if len(dims) != 4 or not (dims[1] and dims[3]) or new not in outputs:
                raise UnsupportedError(
                    f'"{name}" of {label} is no cache of batch, heads, tokens and a fixed size '
                    f'that comes back as "{new}". {_EXPORT}'
                )
            cache.append(CacheTensor(name, new, dims[1], dims[3]))
        elif name not in _SHAPES:
            raise UnsupportedError(
                f'{label} has an input "{name}", which aioqnn does not know how to fill. {_EXPORT}'
            )
    missing = [name for name in (IDS, MASK, LOGITS) if name not in {*given, *outputs}]
    if missing or not cache:
        raise UnsupportedError(f"{label} lacks {quoted(missing) or 'a cache'}. {_EXPORT}")
    return cache


def zeros_for(graph: onnx.GraphProto, sizes: dict[str, int], cache: list[CacheTensor]) -> Tensors:
    """A zeroed array for each of the export's own inputs."""
    shapes: dict[str, tuple[int | str, ...]] = {**_SHAPES}
    shapes |= {one.past: (1, one.heads, "capacity", one.size) for one in cache}
    return {
        info.name: np.zeros(
            [sizes[size] if isinstance(size, str) else size for size in shapes[info.name]],
            helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type),
        )
        for info in graph.input
        if info.name in shapes
    }


def make_step(
    proto: onnx.ModelProto, cache: list[CacheTensor], length: int, folder: Path, label: str
) -> Tensors:
    """Edit the model. Gives the table, with a row for each position, of each input that it adds."""
    graph = proto.graph
    del graph.value_info[:]
    tables = _take_out_rope(proto, cache, length, folder)
    _give_new_columns(graph, cache, label)
    _give_last_logits(graph)
    wanted = {LOGITS, *(one.new for one in cache)}
    _keep(graph.output, [info for info in graph.output if info.name in wanted])
    _prune(graph)
    shapes = {**_SHAPES, **{one.past: (1, one.heads, "capacity", one.size) for one in cache}}
    for info in graph.input:
        if info.name in shapes:
            kind = info.type.tensor_type.elem_type
            info.CopyFrom(helper.make_tensor_value_info(info.name, kind, shapes[info.name]))
    for info in graph.output:
        for dim in info.type.tensor_type.shape.dim:
            dim.ClearField("value")
    return tables


def _take_out_rope(
    proto: onnx.ModelProto, cache: list[CacheTensor], length: int, folder: Path
) -> Tensors:
    """In float16, cos(position * frequency) is far off by position 500.

    The model's own nodes work out the tables, so any scaling of the frequencies is in them.
    """
    graph, by_position = proto.graph, {POSITIONS}
    by_token = {info.name for info in graph.input} - by_position
    waves = []
    for node in graph.node:
        read = set() if node.op_type == "Shape" else set(node.input)
        for names in (by_position, by_token):
            names.update(node.output if read & names else ())
        if node.op_type in ("Cos", "Sin") and read <= by_position - by_token:
            waves.append(node.output[0])
    if not waves:
        return {}
    inputs = zeros_for(graph, {"width": length, "length": length, "capacity": 0}, cache)
    inputs[POSITIONS][0] = np.arange(length)
    alone = onnx.ModelProto()
    alone.CopyFrom(proto)
    _keep(alone.graph.output, [*map(helper.make_empty_tensor_value_info, waves)])
    _prune(alone.graph)
    tables: dict[str, Array] = {}
    for name, table in CpuModel(alone, folder).run(inputs).items():
        if table.ndim > 1 and table.shape[:-1] == (1,) * (table.ndim - 2) + (length,):
            shape = (*table.shape[:-2], "width", table.shape[-1])
            kind = helper.np_dtype_to_tensor_dtype(table.dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, shape))
            tables[name] = table
    _keep(graph.node, [node for node in graph.node if not tables.keys() & node.output])
    return tables


def _give_new_columns(graph: onnx.GraphProto, cache: list[CacheTensor], label: str) -> None:
    """An export gives the whole cache back, one step longer."""
    writers = {name: node for node in graph.node for name in node.output}
    for one in cache:
        node = writers.get(one.new)
        if node is None or node.op_type != "Concat" or node.input[:-1] != [one.past]:
            raise UnsupportedError(
                f'"{one.new}" of {label} is not "{one.past}" with new columns joined on, as in a '
                f"plain export. {_EXPORT} Leave out --optimize."
            )
    whole = {one.new: f"{one.new}/whole" for one in cache}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [whole.get(name, name) for name in names]
    for one in cache:
        added = writers[one.new].input[1]
        graph.node.append(helper.make_node("Identity", [added], [one.new], f"{one.new}/new"))


def _give_last_logits(graph: onnx.GraphProto) -> None:
    """The head is a large share of the work, and only the last real row is wanted."""
    constants = {one.name for one in graph.initializer}
    for place, node in enumerate(graph.node):
        if constants.issuperset(node.input):
            constants.update(node.output)
        elif node.op_type == "MatMul" and node.output == [LOGITS] and node.input[1] in constants:
            row = f"{node.input[0]}/last"
            gather = helper.make_node("Gather", [node.input[0], LAST], [row], row, axis=1)
            node.input[0] = row
            graph.node.insert(place, gather)
            graph.input.append(helper.make_tensor_value_info(LAST, onnx.TensorProto.INT32, [1]))
            return


def _prune(graph: onnx.GraphProto) -> None:
    needed, kept = {info.name for info in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(names_read(node))
    _keep(graph.node, kept[::-1])
    for field in (graph.input, graph.initializer):
        _keep(field, [one for one in field if one.name in needed])


def _keep(field: Any, items: Iterable[object]) -> None:
    kept = list(items)
    del field[:]
    field.extend(kept)
