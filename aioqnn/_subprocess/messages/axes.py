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

    `lengths` has its length at each size of the model seen so far. That is None where it is not
    known, or where the output's rank is not the one that it had at the first size. `rules` has the
    formulas (each a `Cut`) that were found to compute all of those lengths from one dimension of
    the inputs. It is empty if none fits, or if any length is None.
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
    """Yield the formulas that give an output axis's length from one dimension of the inputs.

    `axis` is the index of that axis, and `lengths` has its length at each size of the model. A
    formula is ``(times * n + plus) // over``, where n is the dimension's length. Only two forms are
    tried: `over` is 1, as resizing gives, or `times` is 1 and `over` is up to 1,024, as a
    convolution's stride gives.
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
    far. At the size returned, the middle rule of the list disagrees with another, so a run there
    rules out at least one.

    It is the size `base`, with the dimension that the middle rule reads set to one of the 2,048
    lengths that end at its length in `base`, or in `largest`, the largest loaded size. Returns None
    if no such size tells the rules apart.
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
