"""Keeps a rewritten node of a QDQ model quantized, since some chips compute only in integers."""

from collections.abc import Collection

import onnx

from ..graph.ops import QUANTIZING, attributes
from .editor import CannotRewriteError, Edit, known

_MOVING_OPS = ("Gather", "Identity", "Reshape", "Slice", "Transpose")
_FUSED_BEFORE_QUANTIZING = ("Relu", "Clip")


def keep_quantized(edit: Edit, results: Collection[str], reader: onnx.NodeProto | None) -> None:
    """If a rewrite replaces a quantized op, keep the replacement quantized too.

    `edit` holds the replacement, and `results` names its final tensors. `reader` is a node whose
    first input is the old node's output, or None if there is none. The old node counts as quantized
    if a DequantizeLinear feeds it and `reader` is a QuantizeLinear, Relu or Clip. Nothing is done
    for any other node, or if the rewrite has added a QuantizeLinear itself.

    Quantize and Dequantize nodes are added after each new float tensor that is not in `results`.
    They reuse the old node's input or output scale. That is exact only if each new node with a
    float result has the old node's op type or merely moves values, so any other rewrite is given up
    by raising `CannotRewriteError`.
    """
    scaling = edit.tensors.producer(edit.input())
    if not scaling or scaling.op_type != "DequantizeLinear" or not reader:
        return
    if reader.op_type not in ("QuantizeLinear", *_FUSED_BEFORE_QUANTIZING):
        return
    if any(node.op_type == "QuantizeLinear" for node in edit.nodes):
        return  # the rewrite has chosen its scales itself
    added, edit.nodes = edit.nodes, []
    requantized: dict[str, str] = {}
    # The scales suit only these tensors. Another input of the old node may have any range.
    in_scale = {edit.input(), *(name for node in added for name in node.output)}
    for node in added:
        is_in_scale = in_scale.issuperset(node.input[:1])
        node.input[:] = [requantized.get(name, name) for name in node.input]
        edit.nodes.append(node)
        y = node.output[0]
        if edit.tensors.kind(y) != "f":
            continue
        if node.op_type == edit.node.op_type:
            scaling = reader
        elif node.op_type not in _MOVING_OPS or not is_in_scale:
            raise CannotRewriteError
        if y not in results:
            requantized[y] = requantized_like(edit, y, scaling)


def requantized_like(edit: Edit, x: str, like: onnx.NodeProto) -> str:
    """Add a Quantize and a Dequantize node after the tensor `x`, and return the name of the result.

    They take their scale and zero point from the node `like`. The rewrite is given up unless that
    has one of each for the whole tensor.
    """
    if like.op_type in _FUSED_BEFORE_QUANTIZING or len(like.input) < 3:
        raise CannotRewriteError
    is_scalar = known(edit.tensors.shape(like.input[1])) in ((), (1,))
    if not is_scalar or attributes(like).get("block_size"):
        raise CannotRewriteError
    for op_type in QUANTIZING:
        name = edit.new_name()
        inputs = [x, *like.input[1:]]
        edit.append(onnx.helper.make_node(op_type, inputs, [name], name, domain=like.domain))
        x = name
    return x
