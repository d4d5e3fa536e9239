"""Finds arithmetic on a model's inputs that needs more digits than float16 has.

Sample inputs do not show these faults, and no rewrite mends them, since the backend has rounded
a value before the first node sees it. So the nodes run on the host, from the input on.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto

from ..._formats.onnx.names import ADDED
from ..._model.arrays import Array
from ..graph.ops import attributes
from ..graph.shapes import TensorFacts
from . import ON_THE_HOST, Hazard

# Float16 keeps 11 bits, so a value of this size is rounded by up to 1.6% of a unit.
_MOST_UNITS = 32
_EXACT_INTEGERS = 1024  # float16 holds every integer up to twice this

#: Ops whose results are values of their inputs.
_PASS_VALUES_ON = {
    *("Cast", "CastLike", "Clip", "Concat", "Expand", "Flatten", "Gather", "GatherElements"),
    *("GatherND", "Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"),
    *("Unsqueeze", "Where", "ArrayFeatureExtractor", "FeatureVectorizer", "Imputer"),
}
#: Ops that may turn a position into an angle. After an activation or a norm it is a feature.
_COMPUTE_ANGLES = _PASS_VALUES_ON | {
    *("Abs", "Add", "Ceil", "CumSum", "Div", "Einsum", "Floor", "Gemm", "MatMul", "Max", "Min"),
    *("Mod", "Mul", "Neg", "Pow", "Range", "Reciprocal", "ReduceMax", "ReduceSum", "Round"),
    *("ScatterElements", "ScatterND", "Sub", "Sum"),
}


def angles_from_integers(graph: GraphProto, tensors: TensorFacts) -> Iterator[Hazard]:
    """Yield a hazard for each Sin or Cos whose angle is computed from a run-time integer.

    The integer is usually a position or a time step, as in rotary and sinusoidal embeddings. Such
    angles grow large, and float16 rounds them by up to a radian. So the nodes that compute the
    angle run on the host too.
    """
    # The tensors that are computed from a run-time integer, with the nodes that give them.
    producers: dict[str, NodeProto | None] = {
        one.name: None for one in graph.input if _is_run_time_integer(tensors, one.name)
    }
    for node in graph.node:
        if all(map(tensors.is_constant, node.output)):
            continue
        if node.op_type in ("Sin", "Cos") and not producers.keys().isdisjoint(node.input):
            cause = (
                "takes an angle that is computed from an integer, such as a position, and float16 "
                "is up to a radian off at 2,048"
            )
            remedy = f"Give the model its sines and cosines as inputs, or {ON_THE_HOST}."
            yield Hazard(node.name, cause, remedy, _ancestors(node, producers))
        elif _carries_an_integer(tensors, node, producers):
            producers.update(dict.fromkeys(node.output, node))


def comparisons_with_infinity(graph: GraphProto, tensors: TensorFacts) -> Iterator[Hazard]:
    """Yield a hazard for each Equal that compares with a constant whose one value is infinite.

    Attention does that to find a row that is all masked. The HTP holds infinity as a large finite
    value, which arithmetic then changes. So the nodes that carry the infinity to the comparison run
    on the host too.
    """
    carriers: dict[str, NodeProto | None] = {}
    for node in graph.node:
        if all(map(tensors.is_constant, node.output)):
            continue
        has_infinity = any(_is_infinite(tensors, name) for name in node.input)
        if node.op_type == "Equal" and has_infinity:
            cause = "compares with infinity, which the HTP holds as a finite value"
            remedy = f"Use Less or Greater with a finite limit, or {ON_THE_HOST}."
            yield Hazard(node.name, cause, remedy, _ancestors(node, carriers))
        elif node.op_type in _COMPUTE_ANGLES and (has_infinity or carriers.keys() & {*node.input}):
            carriers.update(dict.fromkeys(node.output, node))


def _is_infinite(tensors: TensorFacts, name: str) -> bool:
    """Whether the tensor is a constant whose one value is infinite."""
    if (node := tensors.producer(name)) and node.op_type == "CastLike":
        name = node.input[0]
    is_small = np.prod(tensors.shape(name) or ()) == 1  # so that no weight is read for this
    value = tensors.value(name) if is_small and tensors.kind(name) == "f" else None
    return value is not None and bool(np.isinf(value).any())


def _is_run_time_integer(tensors: TensorFacts, name: str) -> bool:
    return tensors.kind(name) in "iu" and not tensors.is_constant(name)


def _carries_an_integer(tensors: TensorFacts, node: NodeProto, carriers: Container[str]) -> bool:
    """Whether a node's output is a run-time integer, or is computed from one.

    This follows a position on its way to becoming the angle of a Sin or Cos. `carriers` names the
    earlier tensors on that way. Any integer result counts, except a QuantizeLinear's. A float
    result counts only if plain arithmetic or an op that moves values makes it from one of
    `carriers`, since after an activation, a norm or an embedding table the value is no longer a
    position. A constant table with a value over 32, or too large to read, is taken for angles and
    not for an embedding.
    """
    if node.op_type == "QuantizeLinear":
        return False
    if any(_is_run_time_integer(tensors, name) for name in node.output):
        return True
    if node.op_type not in _COMPUTE_ANGLES or not any(name in carriers for name in node.input):
        return False
    if node.op_type.startswith("Gather") and node.input[0] not in carriers:
        # A table of angles has large values, and an embedding does not.
        if not tensors.is_constant(node.input[0]):
            return False
        table = tensors.value(node.input[0])
        return table is None or bool(np.abs(table).max(initial=0) > _MOST_UNITS)
    return True


def _ancestors(node: NodeProto, producers: dict[str, NodeProto | None]) -> tuple[str, ...]:
    """The names of the earlier nodes that the inputs of `node` are computed from.

    The walk back follows only the tensors in `producers`, which maps each to the node that computes
    it, or to None for a model's input.
    """
    found: dict[str, None] = {}
    waiting = list(node.input)
    while waiting:
        if (before := producers.get(waiting.pop())) and before.name not in found:
            found[before.name] = None
            waiting += before.input
    return tuple(found)


class _Affine(NamedTuple):
    """Describes a tensor whose value is ``scale * x + shift``, where `x` is an input of the model.

    `scale` and `shift` are arrays, which may have a value for each channel. `is_scaled` says that
    some node has multiplied or divided it, and `is_integer` that `x` holds integers. `nodes` names
    the nodes between `x` and the tensor.
    """

    scale: Array
    shift: Array
    is_scaled: bool
    is_integer: bool
    nodes: tuple[str, ...]


def large_offsets(graph: GraphProto, tensors: TensorFacts) -> Iterator[Hazard]:
    """Yield a hazard for each node that standardizes an input with a large mean and a small spread.

    That is ``(x - mean) / spread`` with constants, where the mean is over 32 times the spread. A
    latitude is an example. Rounding such an input to float16 loses the differences that the model
    depends on, so the nodes from the input to that node run on the host. Inputs of one byte a value
    are exempt, and so is arithmetic on masks, on pixels and on small whole numbers.
    """
    chains = {
        one.name: _Affine(np.ones(()), np.zeros(()), False, dtype.kind != "f", ())
        for one in graph.input
        if (dtype := tensors.dtype(one.name)) is not None and dtype.itemsize > 1
    }
    for node in graph.node:
        taken = [chains[name] for name in _values_taken(node) if name in chains]
        if not taken or ADDED in node.name or all(map(tensors.is_constant, node.output)):
            continue
        try:
            with np.errstate(all="ignore"):
                chain = _passed_on(taken) if node.op_type in _PASS_VALUES_ON else None
                chain = chain or _after(tensors, node, taken[0])
                is_hazard = chain is not None and _loses_digits(chain)
        except (IndexError, ValueError):  # a malformed node, which the compiler will say more about
            continue
        if chain and is_hazard:
            cause = (
                f"standardizes an input whose offset is over {_MOST_UNITS} times its divisor, and "
                "float16 rounds away the differences that count"
            )
            remedy = f"Standardize the input before the call, or {ON_THE_HOST}."
            yield Hazard(node.name, cause, remedy, chain.nodes)
        elif chain and node.op_type != "BatchNormalization":
            chain = chain._replace(nodes=(*chain.nodes, node.name))
            chains.update(dict.fromkeys(node.output, chain))


def _values_taken(node: NodeProto) -> list[str]:
    """The names of the node's inputs that may hold data, and not indices or shapes.

    They are all the inputs of Add, Sub, Mul, Div, Concat, Where and FeatureVectorizer, and just the
    first input of any other op.
    """
    several = ("Add", "Concat", "Div", "FeatureVectorizer", "Mul", "Sub", "Where")
    return list(node.input if node.op_type in several else node.input[:1])


def _passed_on(taken: list[_Affine]) -> _Affine:
    """Describe the output of a node that moves values without changing them, such as a Concat.

    Each of `taken` describes one of the node's inputs as ``scale * x + shift``, where `x` is an
    input of the model, and the result has that form too. It assumes the worst case for every value:
    the largest shift among the inputs, and the scale that goes with that shift.
    """
    nodes = tuple(dict.fromkeys(name for one in taken for name in one.nodes))
    worst = max(taken, key=lambda one: np.abs(one.shift).max())
    scale, shift = np.broadcast_arrays(worst.scale, worst.shift)
    at = np.abs(shift).argmax()
    is_integer = all(one.is_integer for one in taken)
    return _Affine(scale.ravel()[at], shift.ravel()[at], worst.is_scaled, is_integer, nodes)


def _after(tensors: TensorFacts, node: NodeProto, chain: _Affine) -> _Affine | None:
    """Describe the output of `node` as ``scale * x + shift`` of a model's input `x`.

    `chain` describes the node's own input in that form. Returns None unless the node is a Scaler, a
    BatchNormalization with known statistics, or an Add, Sub, Mul or Div of floats with one constant
    input. For a Div, that must be the divisor. A BatchNormalization's own weight and bias are left
    out.
    """
    if node.op_type == "Scaler":
        given = attributes(node)
        chain = _shifted(chain, -np.array(given.get("offset", 0.0)))
        return _scaled(chain, np.array(given.get("scale", 1.0)))
    if node.op_type == "BatchNormalization":
        mean, variance = map(tensors.value, node.input[3:])
        if mean is None or variance is None:
            return None
        per_channel = (-1, *[1] * len((tensors.shape(node.input[0]) or ())[2:]))
        divisor = np.sqrt(variance.astype(float) + attributes(node).get("epsilon", 1e-5))
        # A channel that never varied has no differences to lose.
        factor = np.where(variance > 0, 1 / divisor, 0).reshape(per_channel)
        return _scaled(_shifted(chain, -mean.reshape(per_channel)), factor)
    if node.op_type not in ("Add", "Sub", "Mul", "Div") or tensors.kind(node.output[0]) in "iu":
        return None
    first, second = map(tensors.value, node.input)
    if (constant := second if first is None else first) is None:
        return None
    constant = constant.astype(float)
    if node.op_type == "Mul":
        return _scaled(chain, constant)
    if node.op_type == "Div":
        return _scaled(chain, 1 / constant) if first is None else None
    if node.op_type == "Sub" and first is not None:
        return chain._replace(scale=-chain.scale, shift=constant - chain.shift)
    return _shifted(chain, -constant if node.op_type == "Sub" else constant)


def _shifted(chain: _Affine, by: Array) -> _Affine:
    return chain._replace(shift=chain.shift + by)


def _scaled(chain: _Affine, by: Array) -> _Affine:
    return chain._replace(scale=chain.scale * by, shift=chain.shift * by, is_scaled=True)


def _loses_digits(chain: _Affine) -> bool:
    """Whether standardizing a model's input `x` needs more digits than float16 has.

    `chain` describes the result as ``scale * x + shift``. It is True if `x` has been scaled and the
    shift is over 32, since rounding `x` has then already lost the differences between its values.
    Arithmetic on masks, on pixels and on small whole numbers is exempt.
    """
    scale, shift = np.abs(chain.scale), np.abs(chain.shift)
    offset = -chain.shift / chain.scale
    # These look like standardizing and are not: (1 - mask) * -10000, a mask that is added, a
    # whole number that float16 holds, and values that are taken from 0..1 or -1..1 to pixels.
    is_mask = ((offset == 1) & (scale >= 1000)) | (np.abs(offset) >= 1e30)
    is_exact = chain.is_integer & (offset == np.round(offset)) & (np.abs(offset) <= _EXACT_INTEGERS)
    is_pixel = (np.isclose(scale, 255) & (shift <= 255)) | (offset == -1)
    is_large = (shift > _MOST_UNITS) & np.isfinite(offset)
    return chain.is_scaled and bool((is_large & ~(is_mask | is_exact | is_pixel)).any())
