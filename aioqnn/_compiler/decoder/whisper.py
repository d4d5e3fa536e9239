"""Edits the two decoders of Whisper's ONNX export into models of fixed shapes.

optimum's first decoder has no KV cache. It works out the keys and values of cross-attention, and is
cut down to that. The second decoder has a cache, and is edited to take one token with a cache of
fixed size. That decoder counts positions from the shape of its cache and has no mask for the unused
part, so it is given an input for each. A merged decoder holds the two as the branches of one If.
"""

import re
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..._model.arrays import Tensors
from ..._model.decoder import IDS, LOGITS, MASK, POSITIONS, CacheTensor, Prompt, StepModel
from ..._model.source import Source
from ...errors import ModelError, UnsupportedError
from ..graph.cpu import CpuError, CpuModel
from ..graph.model import prune, replace_items
from ..graph.ops import attributes
from ..graph.weights import locate
from .step import declare_shapes, give_new_columns, input_dtypes, keep_outputs, present_name
from .trial import trial_error, without_weights

_PAST = re.compile(r"past_key_values\.\d+\.(decoder|encoder)\.(key|value)")
_STATES, _CACHE_POSITION = "encoder_hidden_states", "cache_position"
_USES_CACHE = "use_cache_branch"
_EXPORT = (
    "Export it with `optimum-cli export onnx --task automatic-speech-recognition-with-past`, "
    "and leave out --optimize."
)
_HIDDEN = 10_000  # what the mask takes from the score of an unused column
_KEPT_COLUMNS = 60
_TOLERANCE, _FLOAT16_TOLERANCE = 1e-3, 0.05  # as shares of a tensor's peak


def edited_whisper(
    first: Source, with_past: Source, length: int, encoded_length: int, ids: Sequence[int]
) -> tuple[bytes, bytes, StepModel, Tensors]:
    """Edit Whisper's two exported decoders into models of fixed shapes, and check them on the CPU.

    `first` is the decoder without a KV cache, and `with_past` is the one with a cache, which is
    fixed to `length` tokens. `encoded_length` is the number of frames that the encoder gives. An
    error is raised unless the two decoders give the same results on the tokens `ids`.

    Returns four things: the ONNX that computes cross-attention's keys and values, the ONNX that
    decodes one token, a description of that second model's cache and inputs, and a short sample of
    those keys and values to check it with.
    """
    cross, step = (without_weights(source, source.label) for source in (first, with_past))
    cross, step = _unmerged(cross, "else_branch"), _unmerged(step, "then_branch")
    states = next((info for info in cross.graph.input if info.name == _STATES), None)
    if states is None:
        raise UnsupportedError(f'{first.label} has no input "{_STATES}". {_EXPORT}')
    shape = 1, encoded_length, states.type.tensor_type.shape.dim[-1].dim_value
    noise = np.random.default_rng(0).standard_normal(shape)
    given = {IDS: np.array([ids]), _STATES: noise.astype(input_dtypes(cross.graph)[_STATES])}
    try:
        expected = _on_cpu(cross, first).run(given)
        cache, encoded = _kv_tensors(step.graph, expected, with_past.label)
        _make_step(step.graph, cache, encoded, length, with_past.label)
        dtypes = {
            name: one for name, one in input_dtypes(step.graph).items() if name not in encoded
        }
        prompt = Prompt(ids, {one.past: expected[one.new] for one in cache})
        model = StepModel(with_past, cache, {}, length, dtypes, prompt)
        steps = [(position, 1, 1) for position in range(len(ids))]
        error = trial_error(_on_cpu(step, with_past), model, steps, expected, encoded)
    except CpuError as failure:
        raise ModelError(
            f"the decoders beside {first.label} do not run in ONNX Runtime on the CPU: {failure}. "
            f"{_EXPORT}"
        ) from None
    if not error <= (_FLOAT16_TOLERANCE if expected[LOGITS].dtype == np.float16 else _TOLERANCE):
        raise UnsupportedError(
            f"{with_past.label} gives other results than the decoder without a cache, once its "
            f"cache has a fixed size. They may be from different models, or quantized. {_EXPORT}"
        )
    _make_cross(cross.graph, encoded, shape)
    kept = {name: array[:, :, :_KEPT_COLUMNS].copy() for name, array in encoded.items()}
    return cross.SerializeToString(), step.SerializeToString(), model, kept


def _unmerged(proto: onnx.ModelProto, branch: str) -> onnx.ModelProto:
    """Replace the If of a merged Whisper decoder by one branch, and return the edited `proto`.

    `branch` is "then_branch" for the decoder with a KV cache, or "else_branch" for the one without.
    A model that has no such If is returned as it is.
    """
    graph = proto.graph
    choice = next((node for node in graph.node if node.input[:] == [_USES_CACHE]), None)
    if choice is None or choice.op_type != "If":
        return proto
    taken = onnx.GraphProto()
    taken.CopyFrom(attributes(choice)[branch])
    outer = dict(zip((info.name for info in taken.output), choice.output, strict=False))
    for node in taken.node:
        for names in (node.input, node.output):
            names[:] = [outer.get(name, name) for name in names]
    at = list(graph.node).index(choice)
    replace_items(graph.node, [*graph.node[:at], *taken.node, *graph.node[at + 1 :]])
    graph.initializer.extend(taken.initializer)
    prune(graph, inputs_too=True)
    return proto


def _on_cpu(proto: onnx.ModelProto, source: Source) -> CpuModel:
    located = onnx.ModelProto()
    located.CopyFrom(proto)
    return CpuModel(located, locate(located, source))


def _kv_tensors(
    graph: onnx.GraphProto, expected: Tensors, label: str
) -> tuple[list[CacheTensor], Tensors]:
    """Sort the KV inputs of Whisper's cached decoder into self-attention's and cross-attention's.

    `graph` is that decoder. `expected` has the outputs of the other decoder, which has no cache.
    Returns the descriptions of self-attention's tensors, and the values in `expected` of
    cross-attention's, by input name. The inputs for the token ids, the encoder's output and
    `cache_position` are passed over. Any other input, or a lack of either kind of KV input, raises
    `UnsupportedError`, which names the model as `label`.
    """
    cache, encoded = [], {}
    for name in sorted(input_dtypes(graph).keys() - {IDS, _STATES, _CACHE_POSITION}):
        match, array = _PAST.fullmatch(name), expected.get(present_name(name))
        if match is None or array is None:
            raise UnsupportedError(
                f'{label} has an input "{name}", which aioqnn does not know how to fill. {_EXPORT}'
            )
        if match[1] == "encoder":
            encoded[name] = array
        else:
            cache.append(CacheTensor(name, present_name(name), array.shape[1], array.shape[3]))
    if not cache or not encoded:
        raise UnsupportedError(f"{label} lacks a cache. {_EXPORT}")
    return cache, encoded


def _make_cross(graph: onnx.GraphProto, encoded: Tensors, shape: Sequence[int]) -> None:
    """Cut Whisper's first decoder down to computing cross-attention's keys and values.

    `graph` is that decoder, the one that has no KV cache, and is edited in place. Its outputs take
    the names in `encoded`, which are the inputs of the cached decoder that they feed. The arrays in
    `encoded` are not used. `shape` is that of the encoder's output, which becomes its only input.
    """
    for name in encoded:
        graph.node.append(
            helper.make_node("Identity", [present_name(name)], [name], f"{name}/given")
        )
        next(info for info in graph.output if info.name == present_name(name)).name = name
    # Some exports take the size of the batch from the tokens.
    _make_constant(graph, IDS, np.zeros((1, 1), np.int64))
    keep_outputs(graph, encoded)
    declare_shapes(graph, {_STATES: shape})


def _make_step(
    graph: onnx.GraphProto, cache: list[CacheTensor], encoded: Tensors, length: int, label: str
) -> None:
    """Edit Whisper's cached decoder, `graph`, to take one token with a KV cache of fixed size.

    It has room for `length` tokens in all. `cache` lists self-attention's KV tensors, and `encoded`
    has a sample of each of cross-attention's. `label` names the model in errors.
    """
    # With one token after a full cache, the export's own causal mask hides nothing.
    _make_constant(graph, _CACHE_POSITION, np.array([length - 1], np.int64))
    _take_position(graph, label)
    _take_mask(graph, cache, length, next(iter(encoded.values())).dtype)
    give_new_columns(graph, cache, label)
    keep_outputs(graph, {LOGITS, *(one.new for one in cache)})
    shapes = {one.past: (1, one.heads, length - 1, one.size) for one in cache}
    declare_shapes(graph, {IDS: (1, 1), **shapes, **{n: a.shape for n, a in encoded.items()}})


def _make_constant(graph: onnx.GraphProto, name: str, value: np.typing.NDArray[np.int64]) -> None:
    for info in [info for info in graph.input if info.name == name]:
        graph.input.remove(info)
        graph.initializer.append(numpy_helper.from_array(value, name))


def _take_position(graph: onnx.GraphProto, label: str) -> None:
    """Give Whisper's cached decoder, `graph`, an input for the token's position.

    The position's embedding is then looked up by that input. The export itself works the position
    out from the length of its cache, which is now fixed. If the table of embeddings is not found,
    `UnsupportedError` names the model as `label`.
    """
    readers = [node for node in graph.node if "embed_positions.weight" in "".join(node.input[:1])]
    if len(readers) != 1:
        raise UnsupportedError(f"{label} has no table of positions that aioqnn finds. {_EXPORT}")
    [node] = readers
    node.CopyFrom(helper.make_node("Gather", [node.input[0], POSITIONS], node.output, node.name))
    graph.input.append(helper.make_tensor_value_info(POSITIONS, onnx.TensorProto.INT64, (1, 1)))


def _take_mask(
    graph: onnx.GraphProto, cache: list[CacheTensor], length: int, dtype: np.typing.DTypeLike
) -> None:
    """Give Whisper's cached decoder a mask input, which hides the unused part of its KV cache.

    `graph` is that decoder. The mask has `length` entries of `dtype`, with 1 for a token in use and
    0 for the rest. It is applied to the scores of each Softmax that the keys in `cache` reach.
    """
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph.input.append(helper.make_tensor_value_info(MASK, kind, (1, length)))
    for name, value in (("one", 1), ("hidden", _HIDDEN)):
        graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), f"{MASK}/{name}"))
    unused, added = f"{MASK}/unused", f"{MASK}/added"
    nodes = [
        helper.make_node("Sub", [MASK, f"{MASK}/one"], [unused], unused),
        helper.make_node("Mul", [unused, f"{MASK}/hidden"], [added], added),
    ]
    from_keys = {one.past for one in cache if one.past.endswith("key")}
    for node in graph.node:
        if node.op_type == "Softmax" and node.input[0] in from_keys:
            masked = f"{node.output[0]}/masked"
            nodes.append(helper.make_node("Add", [node.input[0], added], [masked], masked))
            node.input[0] = masked
        elif node.op_type != "Shape" and from_keys.intersection(node.input):
            from_keys.update(node.output)
        nodes.append(node)
    replace_items(graph.node, nodes)
