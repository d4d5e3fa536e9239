"""Edits a language model's ONNX export so that each decoding step has fixed shapes.

The export's KV cache grows with every token. In the edited model, which is called a step, the cache
has a fixed length, and the attention mask hides the part that is not yet in use.
"""

import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from ..._model.arrays import Tensors
from ..._model.decoder import IDS, LAST, LOGITS, MASK, POSITIONS, ByPosition, CacheTensor
from ..._words import quoted
from ...errors import UnsupportedError
from ..graph.cpu import CpuModel
from ..graph.model import prune, replace_items
from ..graph.ops import names_read
from ..graph.shapes import forget_shapes
from .positions import position_tensors, take_out_positions

_PAST = re.compile(r"past_key_values\.\d+\.(key|value)")
_SHAPES = {IDS: (1, "chunk_length"), POSITIONS: (1, "chunk_length"), MASK: (1, "length")}
_ELEMENTWISE = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")
_EXPORT = "Export it with `optimum-cli export onnx --task text-generation-with-past`."


def present_name(past: str) -> str:
    """The name of the output in which a decoder returns its KV cache input `past`, once updated.

    For example, "past_key_values.0.key" gives "present.0.key".
    """
    return past.replace("past_key_values", "present")


def cache_of(graph: onnx.GraphProto, label: str) -> list[CacheTensor]:
    """List the tensors of a language model's KV cache, which are inputs of `graph`.

    Each has its input name, its output name, its number of heads and the length of a head. Raises
    `UnsupportedError`, naming the model as `label`, if it has no such cache, lacks the token ids,
    the mask or the logits, or has an input that aioqnn cannot fill.
    """
    weights, outputs = {one.name for one in graph.initializer}, {one.name for one in graph.output}
    given = {one.name: one for one in graph.input if one.name not in weights}
    cache = []
    for name, info in given.items():
        if _PAST.fullmatch(name):
            dims = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
            new = present_name(name)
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


def export_inputs(
    graph: onnx.GraphProto, cache: list[CacheTensor], ids: Sequence[int], position: int
) -> Tensors:
    """Make the inputs, by name, for running a language model's unedited export on the tokens `ids`.

    `graph` is the export, and `cache` lists its KV tensors. The first token is at `position`, so
    each KV input has entries for that many earlier tokens. Those entries are all zero.
    """
    end = position + len(ids)
    given = {IDS: [ids], MASK: np.ones((1, end)), POSITIONS: [np.arange(position, end)]}
    shapes = {one.past: (1, one.heads, position, one.size) for one in cache}
    return {
        name: np.zeros(shapes[name], dtype) if name in shapes else np.array(given[name], dtype)
        for name, dtype in input_dtypes(graph).items()
    }


def input_dtypes(graph: onnx.GraphProto) -> dict[str, str]:
    """The name of the NumPy dtype of each of the graph's inputs that is not a weight."""
    weights = {one.name for one in graph.initializer}
    return {
        info.name: helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type).name
        for info in graph.input
        if info.name not in weights
    }


def make_step(
    proto: onnx.ModelProto, cache: list[CacheTensor], length: int, folder: Path, label: str
) -> ByPosition:
    """Edit a language model in place to run one decoding step with a KV cache of fixed size.

    The edited model outputs only the new keys and values of the tensors in `cache`, and where
    possible only the last token's logits. Tensors that depend only on positions, such as RoPE's
    tables and causal masks, become inputs. Returns the values of those for `length` positions, by
    input name. `folder` holds the external weights, and `label` names the model in errors.
    """
    graph = proto.graph
    del graph.value_info[:]
    tables = _positions_as_inputs(proto, cache, length, folder)
    give_new_columns(graph, cache, label)
    _give_last_logits(graph)
    keep_outputs(graph, {LOGITS, *(one.new for one in cache)})
    shapes = {**_SHAPES, **{one.past: (1, one.heads, "cache_length", one.size) for one in cache}}
    declare_shapes(graph, shapes)
    return {info.name: tables[info.name] for info in graph.input if info.name in tables}


def keep_outputs(graph: onnx.GraphProto, wanted: Container[str]) -> None:
    """Remove from `graph` the outputs that `wanted` does not name.

    The nodes, weights and inputs that only they need are removed too.
    """
    replace_items(graph.output, [info for info in graph.output if info.name in wanted])
    prune(graph, inputs_too=True)


def declare_shapes(graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int | str]]) -> None:
    """Declare new `shapes` for some inputs of `graph`, by name.

    The declared shapes of inner tensors and outputs are removed, so that they are inferred again.
    """
    for info in graph.input:
        if info.name in shapes:
            kind = info.type.tensor_type.elem_type
            info.CopyFrom(helper.make_tensor_value_info(info.name, kind, shapes[info.name]))
    forget_shapes(graph)


def _positions_as_inputs(
    proto: onnx.ModelProto, cache: list[CacheTensor], length: int, folder: Path
) -> ByPosition:
    """Edit a language model to take as inputs the tensors that depend only on positions.

    RoPE's tables and causal masks are such tensors. Returns their values for `length` positions, by
    input name. `cache` lists the model's KV tensors, and `folder` holds its external weights.
    """
    if not (names := position_tensors(proto.graph)):
        return {}
    alone = onnx.ModelProto()
    alone.CopyFrom(proto)
    replace_items(alone.graph.output, [*map(helper.make_empty_tensor_value_info, names)])
    prune(alone.graph, inputs_too=True)
    model = CpuModel(alone, folder)

    def run(position: int, chunk_length: int) -> Tensors:
        return model.run(export_inputs(alone.graph, cache, [0] * chunk_length, position))

    return take_out_positions(proto.graph, run, length)


def give_new_columns(graph: onnx.GraphProto, cache: list[CacheTensor], label: str) -> None:
    """Edit a decoder to output only the new tokens' keys and values, and not its whole KV cache.

    `cache` lists the KV tensors. Raises `UnsupportedError`, naming the model as `label`, unless
    each of them is the old cache with the new tokens concatenated.
    """
    writers = {name: node for node in graph.node for name in node.output}
    for one in cache:
        node = writers.get(one.new)
        if node is None or node.op_type != "Concat" or node.input[:-1] != [one.past]:
            raise UnsupportedError(
                f'"{one.new}" of {label} is not "{one.past}" with new columns joined on, as in a '
                "plain export. Export it again with optimum, and leave out --optimize."
            )
    whole = {one.new: f"{one.new}/whole" for one in cache}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [whole.get(name, name) for name in names]
    for one in cache:
        added = writers[one.new].input[1]
        graph.node.append(helper.make_node("Identity", [added], [one.new], f"{one.new}/new"))


def _give_last_logits(graph: onnx.GraphProto) -> None:
    """Edit a language model to compute logits only for the last token before any padding.

    A new input gives that token's index. This saves much of the work of the output head. A model
    whose head is not a plain MatMul is left as it is.
    """
    constants = {one.name for one in graph.initializer}
    for node in graph.node:
        if constants.issuperset(names_read(node)):
            constants.update(node.output)
    wanted = LOGITS
    for place, node in reversed(list(enumerate(graph.node))):
        if wanted not in node.output:
            continue
        varying = [name for name in node.input if name not in constants]
        if node.op_type == "MatMul" and varying == node.input[:1]:
            row = f"{node.input[0]}/last"
            gather = helper.make_node("Gather", [node.input[0], LAST], [row], row, axis=1)
            node.input[0] = row
            graph.node.insert(place, gather)
            graph.input.append(helper.make_tensor_value_info(LAST, onnx.TensorProto.INT32, [1]))
        elif node.op_type in _ELEMENTWISE and len(varying) == 1:  # a bias, or Gemma's soft cap
            wanted = varying[0]
            continue
        return
