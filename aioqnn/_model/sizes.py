"""Chooses among a model's loaded sizes for a call, pads its inputs, and cuts its outputs back."""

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
    """A formula for the true length of one axis of an output, by which padding is cut off it.

    `dimension` is the index of one of the model's padded dimensions. If a call had length n in that
    dimension before it was padded, the output's `axis` is ``(times * n + plus) // over`` long.
    """

    axis: int
    dimension: int
    times: int = 1
    plus: int = 0
    over: int = 1

    def length(self, size: Size) -> int:
        return max((self.times * size[self.dimension] + self.plus) // self.over, 0)


class Sizes(NamedTuple):
    """The sizes that a model is loaded at, and how a call's inputs are padded to one of them.

    `lists` has the sorted lengths of each dimension for which the user's ``dims=`` gives a list.
    Every combination of those is a size. For each input that is padded, `shapes` has its axes, each
    a length or the name of such a dimension, and `fills` has the scalar that it is padded with.
    `label` names the model in errors.
    """

    label: str
    lists: Mapping[str, tuple[int, ...]]
    shapes: Mapping[str, tuple[int | str, ...]]
    fills: Mapping[str, Array]

    def each(self) -> list[Size]:
        """List every size that the model is loaded at, from the smallest to the largest.

        Each is a tuple with one length for each dimension that the user's ``dims=`` gives a list
        for.
        """
        return list(itertools.product(*self.lists.values()))

    def words(self, size: Size) -> str:
        """A size as text, such as ``batch=1,length=64``."""
        return ",".join(f"{name}={length}" for name, length in zip(self.lists, size, strict=True))

    def measure(self, arrays: Mapping[str, Array]) -> Size:
        """Find a call's length in each dimension for which the model has a list of sizes.

        It raises `InputError` if an input that may be padded has the wrong shape, if two disagree
        on a length, or if a length is 0 or over the largest size. A missing input is passed over
        here, and reported by the graph that runs the call. A dimension that none of the `arrays`
        has gets its smallest listed length.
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
        """Raise `InputError` unless it is safe to pad a call from `lengths` to the loaded `size`.

        `padding` has the check's verdict on each dimension. Every dimension that needs padding must
        have been shown to leave the answer as it is.
        """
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
        """Return a call's input arrays padded to `size`, at the end of each axis.

        `fills` maps the name of each input to pad to the value to pad it with. By default those are
        the values that were chosen when the model was loaded. The arrays' shapes must have been
        validated by `measure`.
        """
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

    def calls_at(self, calls: Sequence[Mapping[str, Array]], size: Size) -> list[dict[str, Array]]:
        """Pick the `calls` for which `size` is the smallest that fits, and pad them to it.

        Each call is a dict of input arrays by name.
        """
        return [self.pad(one, size) for one in calls if self.fitting(self.measure(one)) == size]

    def resized(self, arrays: Mapping[str, Array], size: Size, around: str) -> dict[str, Array]:
        """Return a call's input `arrays` repeated or cut to `size`, to check that size with them.

        A dimension that is too short is filled by repeating the values. One that is too long is cut
        so that the input named `around` keeps its peak, and the other inputs are cut at the same
        place.
        """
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
    """A model that is compiled at several sizes, because the user's ``dims=`` lists them.

    `sizes` says what they are, and `models` has the compiled model for each, the smallest first.
    `padding` says of each dimension whether it may be padded, and `cuts` says of each output how
    the padding is cut off it.

    `cache` is "miss" if any size was not in the cache, "hit" if all were, and None if the model
    came compiled. `stages` has the timed steps of preparing it, and `accuracy` is one report on all
    the sizes, if there is any.
    """

    sizes: Sizes
    models: Mapping[Size, Model | SplitModel]
    cuts: Mapping[str, tuple[Cut, ...]]
    padding: Mapping[str, Evidence]
    cache: Literal["hit", "miss"] | None
    stages: tuple[Stage, ...]
    accuracy: "AccuracyReport | None"


def shape_error(
    label: str, name: str, wanted: Sequence[int | str], shape: Sequence[int], lacks_batch: bool
) -> InputError:
    """Make the error for input `name` of the model `label`, whose `shape` does not fit `wanted`.

    A string in `wanted` is a dimension that may vary. `lacks_batch` says that the shape would fit
    with an axis of 1 in front, which the error then suggests.
    """
    varying = [one for one in wanted if isinstance(one, str)]
    hint = f"Only {', '.join(varying)} may vary." if varying else "None of its axes may vary."
    if lacks_batch:
        hint = f"It lacks the batch axis: try {name if name.isidentifier() else 'array'}[None]."
    axes = ", ".join(map(str, wanted))
    return InputError(f'input "{name}" of {label} needs shape ({axes}) and got {shape}.\n{hint}')


def length_problem(has: str, length: int, largest: float, agreed: int, by: str) -> str:
    """The error message for an input whose `length` in one dimension cannot be run.

    `has` is the start of the message, such as 'input "x" of m has batch 9'. The rest says that the
    length is over `largest`, the largest loaded size, or is 0, or differs from `agreed`, the length
    of that dimension in the input named `by`.
    """
    if length > largest:
        return (
            f"{has}, and the largest that is loaded is {largest}. Cut or split the input, or add "
            "a larger size to dims."
        )
    if not length:
        return f"{has}, so there is nothing to run on. Give at least 1."
    return f'{has}, and input "{by}" has {agreed}. Give them the same length.'


def why_not_padded(evidence: Evidence) -> str:
    """A sentence that tells the user why a dimension is not padded.

    `evidence` is the check's verdict on that dimension: padding changes the answers, or is not
    known to be safe. The sentence gives its cause.
    """
    if evidence.harmless is None:
        return f"Padding is not known to leave the answer as it is: {evidence.cause}."
    return f"The check found that {evidence.cause}."


def is_list(sizes: object) -> bool:
    """Whether a value in the user's ``dims=`` is a collection of sizes, and not a single size."""
    return isinstance(sizes, list | tuple | range | set | frozenset) or (
        isinstance(sizes, np.ndarray) and sizes.ndim == 1
    )


def cut_back(array: Array, cuts: Sequence[Cut], lengths: Size) -> Array:
    """Cut the padding off an output, and return a view of what is left.

    `lengths` are the call's dimensions before it was padded. Each of `cuts` computes from those the
    true length of one axis of the output.
    """
    for cut in cuts:
        array = array[(slice(None),) * cut.axis + (slice(cut.length(lengths)),)]
    return array


def padding_share(lengths: Size, size: Size) -> float:
    """The share of a call's work that is padding, when its `lengths` are padded to `size`.

    The work is taken to grow with the product of the lengths, so 48 padded to 64 gives 0.25.
    """
    return 1 - math.prod(lengths) / math.prod(size)


def _fits(shape: tuple[int, ...], wanted: tuple[int | str, ...]) -> bool:
    """Whether `shape` has the rank and fixed axes of `wanted`, where a string may be any size.

    The first axis is not compared, since the graph may take a multiple of its batch.
    """
    rest = zip(shape[1:], wanted[1:], strict=False)
    return len(shape) == len(wanted) and all(
        isinstance(its, str) or one == its for one, its in rest
    )


def _holding(given: np.dtype[Any], fill: np.dtype[Any]) -> np.dtype[Any]:
    """Choose the dtype for a padded array, from those of the `given` array and of the `fill` value.

    It is one that holds both, if that is still a float for a float, or an integer for an integer.
    Otherwise it is `given`, so that the graph still refuses an array of the wrong kind.
    """
    both = np.promote_types(given, fill)
    return both if (both.kind, given.kind) in _SAME_KIND else given


_SAME_KIND = {("f", "f"), ("i", "i"), ("i", "u"), ("u", "u")}
