"""Names the nodes of a rewritten model so that each can be traced to the user's own node."""

import re

#: A node or tensor that a rewrite adds is named after the user's, followed by this and a number.
ADDED = "__added"

_TAGS = re.compile(rf"(?:{ADDED}\d+)+$")
#: An unnamed node is called after its op type and its output, with this between them.
GIVES = "->"


def users_name(name: str) -> str:
    """The name of the node in the user's model that the node `name` was made from.

    A rewrite names a node that it adds after the original, with a suffix, and this removes the
    suffix. Any other name is returned as it is.
    """
    return _TAGS.sub("", name)


def described(name: str, op_type: str) -> str:
    """The words by which an error message refers to the node `name`, as in ``Conv "stem"``.

    A node that a rewrite added is called by the name of the user's node that it came from. A node
    that had no name in the user's model is identified by its output, as in ``Conv (unnamed, gives
    "y")``. The name that aioqnn gave such a node holds its op type, so `op_type` is then ignored.
    """
    name = users_name(name)
    kind, unnamed, output = name.partition(GIVES)
    if unnamed and kind.isidentifier():
        return f'{kind} (unnamed, gives "{output}")'
    return f'{op_type} "{name}"'
