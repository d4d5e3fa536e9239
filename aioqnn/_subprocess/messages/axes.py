"""Works out how an output's length depends on the inputs' lengths, so that padding can be cut off.

It compares the shapes that the outputs have at several sizes of the model. The names that an ONNX
file gives its outputs' axes are not used, because exporters get them wrong.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from ..._model.sizes import Cut, Size

#: The outputs' shapes at each size that is known. None is an axis that depends on the data.
Seen: TypeAlias = dict[Size, Mapping[str, tuple[Any, ...]]]

_LONGEST_STRIDE = 1024


class Axis(NamedTuple):
    """The axis number `axis` of the output named `output`, whose length varies with the size.

    `lengths` has its length at each size of the model seen so far, or None where that is not known.
    `rules` has every formula (a `Cut`) that computes all of those lengths from one dimension of the
    inputs.
    """

    output: str
    axis: int
    lengths: Mapping[Size, int | None]
    rules: list[Cut]


def varying_axes(seen: Seen) -> Iterator[Axis]:
    """Yield each output axis whose length differs between sizes, with the formulas that fit it.

    `seen` maps each size of the model to the shapes of its outputs. Its first size must be one that
    was compiled, since only those mark (as None) the axes that depend on the data, which are
    skipped.
    """
    for name, first in next(iter(seen.values())).items():
        shapes = {size: its[name] for size, its in seen.items() if name in its}
        for axis in range(max(map(len, shapes.values()))):
            lengths = {
                size: shape[axis] if len(shape) == len(first) > axis else None
                for size, shape in shapes.items()
            }
            if first[axis : axis + 1] != (None,) and len(set(lengths.values())) > 1:
                known = {size: length for size, length in lengths.items() if length is not None}
                rules = list(_rules(axis, known)) if len(known) == len(lengths) else []
                yield Axis(name, axis, lengths, rules)


def _rules(axis: int, lengths: Mapping[Size, int]) -> Iterator[Cut]:
    """Yield every formula that gives an output axis's length from one dimension of the inputs.

    `axis` is the index of that axis, and `lengths` has its length at each size of the model. A
    formula is ``(times * n + plus) // over``, which is the form that resizing and convolutions
    give.
    """
    for dimension in range(len(next(iter(lengths)))):
        pairs = sorted({(size[dimension], length) for size, length in lengths.items()})
        if len(pairs) != len(dict(pairs)):  # it varies with something else too
            continue
        (low, shortest), (high, longest) = pairs[0], pairs[-1]
        times = max((longest - shortest) // (high - low), 1)
        for over in range(1, _LONGEST_STRIDE + 1 if times == 1 else 2):
            least = max(length * over - times * n for n, length in pairs)
            end = min((length + 1) * over - times * n for n, length in pairs)
            for plus in range(least, end):
                yield Cut(axis, dimension, times, plus, over)


def telling_size(rules: list[Cut], base: Size, largest: Size) -> Size | None:
    """Choose the next size to run a model at, to learn which of `rules` gives an output's length.

    Each rule is a formula for the length of one output axis, and all of them fit the sizes run so
    far. At the size returned, about half of them differ from the rest. It is the size `base` with
    one dimension changed, to just below its length in `base` or in `largest`, the largest loaded
    size. Returns None if the rules agree at all such sizes.
    """
    middle = rules[len(rules) // 2]
    for other in (*rules[len(rules) // 2 - 1 :: -1], *rules[len(rules) // 2 + 1 :]):
        at = middle.dimension
        reach = 2 * _LONGEST_STRIDE
        near = range(base[at], max(base[at] - reach, 0), -1)
        far = range(largest[at], max(largest[at] - reach, base[at]), -1)
        for length in (*near, *far):
            size = (*base[:at], length, *base[at + 1 :])
            if 0 < middle.length(size) != other.length(size) > 0:
                return size
    return None
