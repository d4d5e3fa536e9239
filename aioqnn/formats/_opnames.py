"""Finds the ONNX node behind each node of a QNN graph.

ONNX Runtime derives a QNN node's name from the ONNX node's: its optimisers add tags, and then
the provider adds a counter if the name is taken. Undoing that is exact but for the counter, as
``Add_2`` may be a node or the second half of ``Add``. The tensors that a node touches decide
then. A node that cannot be traced for certain keeps QNN's name.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ._interface import Ops
from ._onnx import Node

_TAG = re.compile(r"(_token_\d+|/\w+Fusion/?|_(reshape|transpose|cast)\w*)$", re.IGNORECASE)
_COUNTER = re.compile(r"_\d+$")
_PASS_THROUGH = ("QuantizeLinear", "DequantizeLinear")
# ONNX Runtime names the nodes that it inserts after their op type, as a model may its own.
_INSERTED = {"Cast", "Concat", "Reshape", "Squeeze", "Transpose", "Unsqueeze", *_PASS_THROUGH}


def trace_ops(qnn_nodes: Mapping[str, Mapping[str, Any]], onnx_nodes: Sequence[Node]) -> Ops:
    """`qnn_nodes` is from the provider's JSON dump. The types are QNN's: they tell of fusions."""
    by_name = {node.name: node for node in onnx_nodes if node.name}
    # In a quantized model an op takes over the tensors of the Q and DQ nodes around it.
    same: dict[str, str] = {}
    for node in onnx_nodes:
        if node.op_type in _PASS_THROUGH and node.inputs and node.outputs:
            same[node.outputs[0]] = same[node.name] = same.get(node.inputs[0], node.inputs[0])

    def shared(ours: Sequence[str], theirs: Sequence[str]) -> bool:
        return bool({same.get(name, name) for name in ours} & {same.get(n, n) for n in theirs})

    def origin(name: str, qnn: Mapping[str, Any]) -> str:
        found = [by_name[stem] for stem in dict.fromkeys(_stems(name)) if stem in by_name]
        if len(found) == 1 and found[0].name not in _INSERTED:
            return found[0].name
        writers = [node for node in found if shared(qnn["output_names"], node.outputs)]
        readers = [node for node in found if shared(qnn["input_names"], node.inputs)]
        certain = writers or [node for node in readers if node.name not in _INSERTED]
        return certain[0].name if len(certain) == 1 else name

    return {name: (origin(name, qnn), qnn.get("type") or None) for name, qnn in qnn_nodes.items()}


def _stems(name: str) -> Iterator[str]:
    for stem in (name, _COUNTER.sub("", name)):
        yield stem
        while (shorter := _TAG.sub("", stem)) != stem:
            yield (stem := shorter)
