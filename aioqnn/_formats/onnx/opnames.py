"""Finds the ONNX node behind each node of a QNN graph, so that profiles can use the user's names.

ONNX Runtime's QNN provider writes an *op trace*. It gives each QNN node's type, and the nodes that
it was made from, as they were after ONNX Runtime's optimisers. Those keep a node's name, or add a
suffix to it. A node that cannot be traced for certain, such as one that an optimiser inserted,
keeps QNN's name.
"""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from ..._model.interface import Ops
from .names import ADDED, users_name
from .reader import Node

_TAG = re.compile(rf"(_token_\d+|/\w+Fusion/?|_new_reshape|{ADDED}\d+)$")
_COUNTER = re.compile(r"_\d+$")
_QDQ = ("QuantizeLinear", "DequantizeLinear")
# An inserted node is named after its op type and tagged, and a model may have a node of that name.
_INSERTED = {"Cast", "Concat", "Reshape", "Squeeze", "Transpose", "Unsqueeze", *_QDQ}


def original_node(name: str, known: Container[str]) -> str | None:
    """Find the ONNX node from which an optimiser or a rewrite made the node called `name`.

    Their suffixes are removed until the name is among `known`, the names of the model's nodes.
    Returns that name, or None if the origin is not certain.
    """
    while name not in known:
        name, tagged = _TAG.subn("", name)
        if not tagged or name in _INSERTED:
            return None
    return name


def trace_ops(mappings: Sequence[Mapping[str, Any]], nodes: Sequence[Node]) -> Ops:
    """Map the name of each node of a QNN graph to the name of its ONNX node and its QNN op type.

    `mappings` is the op trace of ONNX Runtime's QNN provider, which lists for each QNN node the
    ONNX nodes that it was made from. `nodes` are the ONNX model's. A QNN node whose origin is not
    certain keeps its own name, and the type is None if the trace gives none. QNN's types are kept
    because they show fusions: nine ONNX nodes may be one LayerNorm.
    """
    types = {node.name: node.op_type for node in nodes if node.name}

    def original(name: str) -> str | None:
        found = original_node(name, types)
        return found and users_name(found)

    def origin(name: str, sources: list[str]) -> str | None:
        # The provider names a node after its main source, with a counter if that name is taken.
        for main in (name, _COUNTER.sub("", name)):
            if main in sources:
                return original(main)
        # Otherwise it is a helper, such as the Cast before a Gather.
        served = {
            found for found in map(original, sources) if found and types.get(found) not in _QDQ
        }
        return served.pop() if len(served) == 1 else None

    ops = {}
    for mapping in mappings:
        name = mapping["dst_name"]
        sources = [source["name"] for source in mapping["sources"] if source["type"] == "OP"]
        ops[name] = origin(name, sources) or name, mapping.get("dst_qnn_op_type") or None
    return ops
