"""A model at several sizes: which one a call gets, and how its arrays are padded and cut back."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .._words import listed
from ..errors import InputError
from .arrays import Array
from .evidence import NOT_CHECKED, Evidence
from .model import Model, Stage
from .parts import SplitModel

if TYPE_CHECKING:
    from .report import AccuracyReport

Dims: TypeAlias = Mapping[str, int | Sequence[int]]

#: A length for each dimension that has a list of sizes, in the order of `Sizes.lists`.
Size: TypeAlias = tuple[int, ...]


class Cut(NamedTuple):
    """How to cut padding from an output's axis.

    For a call whose dimension has length n, the axis is ``(times * n + plus) // over`` long.
    """

    axis: int
    dimension: int  # the dimension's index in a `Size`
    times: int = 1
    plus: int = 0
    over: int = 1

    def length(self, size: Size) -> int:
        return max((self.times * size[self.dimension] + self.plus) // self.over, 0)


class Sizes(NamedTuple):
    """The sizes that a model is loaded at: every combination of the sorted `lists`."""

    label: str
    lists: Mapping[str, tuple[int, ...]]
    #: For each input that is padded: its axes, each a size or the name of a list.
    shapes: Mapping[str, tuple[int | str, ...]]
    fills: Mapping[str, Array]  # for each of those inputs, the scalar that it is padded with

    def each(self) -> list[Size]:
        """Every size, from the smallest to the largest."""
        return list(itertools.product(*self.lists.values()))

    def words(self, size: Size) -> str:
        """A size as text, such as ``batch=1,length=64``."""
        return ",".join(f"{name}={length}" for name, length in zip(self.lists, size, strict=True))

    def measure(self, arrays: Mapping[str, Array]) -> Size:
        """The length of each listed dimension in a call's arrays, which must agree with each other.

        A missing input is passed over here, and reported by the graph that runs the call.
        """
        found: dict[str, tuple[int, str]] = {}
        for name, wanted in self.shapes.items():
            if name not in arrays:
                continue
            shape = arrays[name].shape
            if not _fits(shape, wanted):
                raise shape_error(self.label, name, wanted, shape, _fits((1, *shape), wanted))
            for dimension, length in zip(wanted, shape, strict=True):
                if not isinstance(dimension, str):
                    continue
                agreed, by = found.setdefault(dimension, (length, name))
                largest = self.lists[dimension][-1]
                if not 0 < length == agreed <= largest:
                    has = f'input "{name}" of {self.label} has {dimension} {length}'
                    raise InputError(length_problem(has, length, largest, agreed, by))
        return tuple(found[one][0] if one in found else its[0] for one, its in self.lists.items())

    def fitting(self, lengths: Size) -> Size:
        """The smallest loaded size that is at least `lengths` in every dimension."""
        pairs = zip(self.lists.values(), lengths, strict=True)
        return tuple(sizes[bisect_left(sizes, length)] for sizes, length in pairs)

    def check_padding(self, lengths: Size, size: Size, padding: Mapping[str, Evidence]) -> None:
        """Refuse to pad a dimension unless the check has shown that to be harmless."""
        for (name, its), length, wanted in zip(self.lists.items(), lengths, size, strict=True):
            if length == wanted or (evidence := padding[name]).harmless:
                continue
            remedy = f"Give a {name} that is loaded, or add {length} to its sizes in dims."
            if length in its:  # a call with raw=True passes over a size that is on the host
                remedy = "That size takes no raw codes, so give real values."
            elif evidence == NOT_CHECKED:
                remedy += " Or load the model with its check."
            elif evidence.harmless is False:
                remedy += " If the model ignores some value, name it with pad=."
            raise InputError(
                f"this call of {self.label} has {name} {length}, and the sizes that are loaded "
                f"({listed(list(map(str, its)), 8)}) serve only calls that fit them exactly. "
                f"{why_not_padded(evidence)}\n{remedy}"
            )

    def pad(
        self, arrays: Mapping[str, Any], size: Size, fills: Mapping[str, Array] | None = None
    ) -> dict[str, Any]:
        """Pad a call's arrays to `size`, at the end of each axis. Call `measure` on them first."""
        lengths, padded = dict(zip(self.lists, size, strict=True)), dict(arrays)
        for name, fill in (fills or self.fills).items():
            if (array := arrays.get(name)) is None:
                continue
            axes = zip(self.shapes[name], array.shape, strict=True)
            shape = tuple(lengths[one] if isinstance(one, str) else its for one, its in axes)
            if shape != array.shape:
                padded[name] = whole = np.full(shape, fill, _holding(array.dtype, fill.dtype))
                whole[tuple(map(slice, array.shape))] = array
        return padded

    def resized(self, arrays: Mapping[str, Array], size: Size, around: str) -> dict[str, Array]:
        """Repeat or cut a call's arrays to `size`, keeping the largest value of input `around`."""
        lengths, resized = dict(zip(self.lists, size, strict=True)), dict(arrays)
        largest = np.unravel_index(np.abs(arrays[around]).argmax(), arrays[around].shape)
        kept = dict(zip(self.shapes.get(around, ()), map(int, largest), strict=False))
        for name in self.shapes.keys() & arrays.keys():
            for axis, dimension in enumerate(self.shapes[name]):
                if isinstance(dimension, str):
                    start = max(kept.get(dimension, 0) + 1 - lengths[dimension], 0)
                    places = np.arange(start, start + lengths[dimension])
                    resized[name] = resized[name].take(places, axis, mode="wrap")
        return resized


class SizedModel(NamedTuple):
    """A model that is compiled at several sizes: one ordinary model for each, smallest first."""

    sizes: Sizes
    models: Mapping[Size, Model | SplitModel]
    cuts: Mapping[str, tuple[Cut, ...]]  # by output
    padding: Mapping[str, Evidence]  # by dimension: whether it may be padded
    cache: Literal["hit", "miss"] | None  # a miss if any size was one; None if it came compiled
    stages: tuple[Stage, ...]
    accuracy: "AccuracyReport | None"  # of all the sizes


def shape_error(
    label: str, name: str, wanted: Sequence[int | str], shape: Sequence[int], lacks_batch: bool
) -> InputError:
    """The error for an input that does not fit `wanted`, in which a name is an axis that varies."""
    varying = [one for one in wanted if isinstance(one, str)]
    hint = f"Only {', '.join(varying)} may vary." if varying else "None of its axes may vary."
    if lacks_batch:
        hint = f"It lacks the batch axis: try {name if name.isidentifier() else 'array'}[None]."
    axes = ", ".join(map(str, wanted))
    return InputError(f'input "{name}" of {label} needs shape ({axes}) and got {shape}.\n{hint}')


def length_problem(has: str, length: int, largest: float, agreed: int, by: str) -> str:
    """Finish the sentence `has`, for a length that is too large, 0, or unlike input `by`'s."""
    if length > largest:
        return (
            f"{has}, and the largest that is loaded is {largest}. Cut or split the input, or add "
            "a larger size to dims."
        )
    if not length:
        return f"{has}, so there is nothing to run on. Give at least 1."
    return f'{has}, and input "{by}" has {agreed}. Give them the same length.'


def why_not_padded(evidence: Evidence) -> str:
    """A sentence that tells the user why a dimension is not padded."""
    if evidence.harmless is None:
        return f"Padding is not known to leave the answer as it is: {evidence.cause}."
    return f"The check found that {evidence.cause}."


def is_list(sizes: object) -> bool:
    """Whether a value of ``dims`` holds several sizes."""
    return isinstance(sizes, list | tuple | range | set | frozenset) or (
        isinstance(sizes, np.ndarray) and sizes.ndim == 1
    )


def cut_back(array: Array, cuts: Sequence[Cut], lengths: Size) -> Array:
    """A view of what the output would have been without padding."""
    for cut in cuts:
        array = array[(slice(None),) * cut.axis + (slice(cut.length(lengths)),)]
    return array


def padding_share(lengths: Size, size: Size) -> float:
    """The share of a call's work that is padding, when `lengths` run at `size`."""
    return 1 - math.prod(lengths) / math.prod(size)


def _fits(shape: tuple[int, ...], wanted: tuple[int | str, ...]) -> bool:
    """Whether a shape has the wanted fixed axes.

    The first axis is not compared, since the graph may take a multiple of its batch.
    """
    rest = zip(shape[1:], wanted[1:], strict=False)
    return len(shape) == len(wanted) and all(
        isinstance(its, str) or one == its for one, its in rest
    )


def _holding(given: np.dtype[Any], fill: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype for a padded array, which can hold both the given values and the fill.

    It stays of the given kind, so that the graph still refuses an array of the wrong kind.
    """
    both = np.promote_types(given, fill)
    return both if (both.kind, given.kind) in _SAME_KIND else given


_SAME_KIND = {("f", "f"), ("i", "i"), ("i", "u"), ("u", "u")}
