"""Names for a prepared model's nodes, from which the user's own can be told."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx

#: With a number, ends the name of a node or tensor that a rewrite added. The rest is the user's.
ADDED = "__added"

_TAGS = re.compile(rf"(?:{ADDED}\d+)+$")
_GIVES = "->"


def users_name(name: str) -> str:
    """The node that this one was made from, which is itself unless a rewrite added it."""
    return _TAGS.sub("", name)


def described(name: str, op_type: str) -> str:
    """A prepared model's node as an error names it."""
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
