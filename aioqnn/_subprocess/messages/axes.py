"""Finding the output axes that follow an input's length, from their lengths at several sizes.

The names that a file gives its outputs' axes are not used: exporters get them wrong.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from ..._model.sizes import Cut, Size

#: The outputs' shapes at each size that is known. None is an axis that depends on the data.
Seen: TypeAlias = dict[Size, Mapping[str, tuple[Any, ...]]]

_LONGEST_STRIDE = 1024


class Axis(NamedTuple):
    """An output's axis whose length varies, with every `Cut` that fits the lengths seen so far."""

    output: str
    axis: int
    lengths: Mapping[Size, int | None]
    rules: list[Cut]


def varying_axes(seen: Seen) -> Iterator[Axis]:
    """Find the output axes whose lengths differ between sizes.

    The first size in `seen` must be a compiled one, since that shows which axes depend on the data.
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
    """Every `Cut` that fits these lengths. Resizing and convolutions give lengths of that form."""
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
    """Choose a size to run next, to find which of `rules` gives an output axis's true length.

    All the rules fit the sizes run so far, and about half differ from the rest at this one. It lies
    just below `base` or `largest`. Returns None if the rules agree at every size.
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
