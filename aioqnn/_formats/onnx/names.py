"""Names the nodes of a rewritten model so that each can be traced to the user's own node."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx

#: A node or tensor that a rewrite adds is named after the user's, followed by this and a number.
ADDED = "__added"

_TAGS = re.compile(rf"(?:{ADDED}\d+)+$")
_GIVES = "->"


def users_name(name: str) -> str:
    """The name of the user's node that a node was made from: its own, unless a rewrite added it."""
    return _TAGS.sub("", name)


def described(name: str, op_type: str) -> str:
    """How an error message refers to a node, as in ``Conv "stem"``."""
    name = users_name(name)
    kind, unnamed, output = name.partition(_GIVES)
    if unnamed and kind.isidentifier():
        return f'{kind} (unnamed, gives "{output}")'
    return f'{op_type} "{name}"'


def name_nodes(graph: "onnx.GraphProto") -> None:
    """Call a node that has no name, or an earlier node's, after what it gives: ``Relu->y``."""
    taken, seen = {node.name for node in graph.node}, {""}
    for node in graph.node:
        if node.name in seen:
            name = f"{node.op_type}{_GIVES}{next(filter(None, node.output), '')}"
            while name in taken:
                name += "_"
            node.name = name
            taken.add(name)
        seen.add(node.name)
