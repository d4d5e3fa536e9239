"""Finds the ops in a profile that the backend fused, and so ran as one.

HTP counts a fused group's cycles on its last op, so a Conv shows none and its Relu all of them. It
does not say what it fused, so that is inferred from either of two signs. An op that multiplies
matrices has next to no cycles, and a light op that reads its output has them. Or an op has none,
and the activation that reads its output has some.
"""

from collections.abc import Sequence

from ._op import Op, shown_type

#: An op with at most this fraction of its reader's cycles counts as having none.
NEXT_TO_NONE = 0.01

#: These change how values are held, and compute nothing.
CONVERSIONS = {"Cast", "Convert", "Dequantize", "Quantize"}
HELPERS = {"ExpandDims", "Reshape", "Squeeze", "Transpose", *CONVERSIONS}

_HEAVY = {
    *("Conv1d", "Conv2d", "Conv3d", "DepthWiseConv1d", "DepthWiseConv2d", "FullyConnected"),
    *("MatMul", "TransposeConv1d", "TransposeConv2d", "TransposeConv3d"),
}
_ACTIVATIONS = {
    *("ElementWiseNeuron", "Elu", "Gelu", "HardSwish", "Prelu", "Relu", "Relu6", "ReluMinMax"),
    *("Sigmoid", "Tanh"),
}
_LONGEST_GROUP = 8

Groups = list[list[int]]


def readers_of(ops: Sequence[Op]) -> list[list[int]]:
    """For each of `ops`, the indexes of the later ops that read its outputs.

    Where an op's readers are not known, the op that follows it is taken to be the only one.
    """
    readers: list[list[int]] = []
    places: dict[str, int] = {}  # the nearest, as two parts may each have a node of one name
    for at in reversed(range(len(ops))):
        if (known := ops[at].readers) is None:
            readers.append([at + 1] if at + 1 < len(ops) else [])
        else:
            readers.append(sorted(places[node] for node in known if node in places))
        places[ops[at].node] = at
    return readers[::-1]


def groups_in(ops: Sequence[Op]) -> Groups:
    """Find the groups of `ops` that the backend fused, judging by their cycles.

    Each group is a sorted list of indexes into `ops`. The backend counts all of a group's cycles on
    its last op.
    """
    readers = readers_of(ops)
    groups: dict[int, set[int]] = {}
    for at, op in enumerate(ops):
        heavy = op.type in _HEAVY
        if op.cycles is None or not op.type or op.type in HELPERS or (op.cycles and not heavy):
            continue
        members = [at]
        while readers[members[-1]] and len(members) < _LONGEST_GROUP:
            members.append(readers[members[-1]][0])
            last = ops[members[-1]]
            if last.cycles is None or not last.type or last.type in _HEAVY:
                break
            if last.cycles:
                if op.cycles <= last.cycles * NEXT_TO_NONE and (heavy or last.type in _ACTIVATIONS):
                    groups.setdefault(members[-1], set()).update(members)
                break
    return [sorted(members) for members in groups.values()]


def main_op(ops: Sequence[Op]) -> Op:
    """Of `ops`, which the backend fused into one, choose the op whose name stands for them all.

    It is the first convolution or matrix product. Failing that, it is the first op that does more
    than reshape, transpose or convert between types, and failing that, the first op.
    """
    return min(ops, key=lambda op: (op.type not in _HEAVY, op.type in HELPERS))


def type_of(ops: Sequence[Op]) -> str | None:
    """The type to show for `ops` that the backend fused into one, such as ``Conv2d+Relu``.

    Each type is named once. Ops that only reshape, transpose or convert between types are left out,
    unless there is nothing else. The result is None if no remaining op has a type to show.
    """
    working = [op for op in ops if op.type not in HELPERS] or ops
    return "+".join(dict.fromkeys(filter(None, map(shown_type, working)))) or None
