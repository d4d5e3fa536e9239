"""Chooses the size to compile for a call, for a model that was loaded with open dimensions."""

import math
from bisect import bisect_left
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

from ..errors import InputError
from .arrays import Array
from .evidence import Evidence
from .sizes import Cut, Sizes, length_problem, shape_error

#: A length for each dimension that the model's file leaves open.
Lengths: TypeAlias = dict[str, int]

_SHORTEST_PADDED = 16
#: Past this length, a size lies halfway between each two powers of two as well.
_FINER_FROM = 256


class Flexibility(NamedTuple):
    """What a check on the CPU has shown about running calls of many shapes on one compiled size.

    `sliced` names the batch dimensions, if the model's rows are independent. They are compiled at
    1, and a larger batch runs a row at a time. `padding` has, for each other dimension that
    ``dims=`` does not fix, the verdict on whether it may be padded. `cuts` says for each output how
    to cut the padding off it, where a cut's `dimension` is an index among the keys of `padding`.
    """

    sliced: tuple[str, ...] = ()
    padding: Mapping[str, Evidence] = {}
    cuts: Mapping[str, tuple[Cut, ...]] = {}

    def pads(self, name: str) -> bool:
        """Whether a check on the CPU has shown that it is safe to pad the dimension `name`."""
        return name in self.padding and bool(self.padding[name].harmless)

    def to_json(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_json(cls, saved: Any) -> "Flexibility":
        return cls(
            tuple(saved["sliced"]),
            {name: Evidence(*one) for name, one in saved["padding"].items()},
            {name: tuple(Cut(*cut) for cut in cuts) for name, cuts in saved["cuts"].items()},
        )


class OpenDims(NamedTuple):
    """The shapes that the inputs of a model with open dimensions may have, and how each is padded.

    It combines the shapes in the model's file with the user's ``dims=`` and ``pad=``. `shapes` has
    each input's axes, each a length or the name of a dimension. `fixed` has the dimensions to which
    ``dims=`` gives one length, and `lists` those to which it gives a list. `fills` has, for each
    input that can be padded, the value to pad it with. `label` names the model in errors.
    """

    label: str
    shapes: Mapping[str, tuple[int | str, ...]]
    fixed: Mapping[str, int]
    lists: Mapping[str, tuple[int, ...]]
    fills: Mapping[str, Array]

    @property
    def names(self) -> list[str]:
        """The sorted names of the open dimensions that ``dims=`` does not fix to one size."""
        axes = (one for shape in self.shapes.values() for one in shape)
        return sorted({one for one in axes if isinstance(one, str)} - self.fixed.keys())

    @property
    def is_open(self) -> bool:
        """Whether the model has an open dimension for which the user's ``dims=`` gives no size.

        A dimension counts as given if ``dims=`` has one size for it, or a list of sizes.
        """
        return not self.lists.keys() >= set(self.names)

    def first_axis_only(self) -> set[str]:
        """The dimensions that appear only as an input's first axis, and so may be a batch size."""
        later = {one for shape in self.shapes.values() for one in shape[1:]}
        firsts = (shape[0] for shape in self.shapes.values() if shape)
        return {one for one in firsts if isinstance(one, str) and one not in later}

    def measure(self, arrays: Mapping[str, Array]) -> tuple[Lengths, str]:
        """Find the length of each open dimension in a call's input arrays.

        Returns the lengths by dimension, and a message that is empty if all is well. Otherwise it
        says why no compiled size can run the call: a length is 0, or two inputs disagree on one. It
        raises `InputError` for a shape that the model or the user's ``dims=`` rules out.
        """
        lengths: Lengths = {}
        sources: dict[str, str] = {}
        problem = ""
        for name, wanted in self.shapes.items():
            shape = arrays[name].shape
            if not self._fits(shape, wanted):
                axes = [self.fixed.get(one, one) if isinstance(one, str) else one for one in wanted]
                raise shape_error(self.label, name, axes, shape, self._fits((1, *shape), wanted))
            for axis, length in zip(wanted, shape, strict=True):
                if not isinstance(axis, str):
                    continue
                agreed, by = lengths.setdefault(axis, length), sources.setdefault(axis, name)
                largest = self.lists[axis][-1] if axis in self.lists else math.inf
                if not 0 < length == agreed <= largest:
                    has = f'input "{name}" of {self.label} has {axis} {length}'
                    problem = length_problem(has, length, largest, agreed, by)
                    if length > largest:
                        raise InputError(problem)
        return lengths, problem

    def _fits(self, shape: tuple[int, ...], wanted: tuple[int | str, ...]) -> bool:
        """Whether an input's `shape` matches `wanted`, whose axes are lengths or dimensions' names.

        A named dimension may have any length, unless ``dims=`` fixes it. It must then have that
        length, or on the first axis a multiple of it.
        """
        if len(shape) != len(wanted):
            return False
        for at, (length, axis) in enumerate(zip(shape, wanted, strict=True)):
            if not isinstance(axis, str):
                if length != axis:
                    return False
            elif (size := self.fixed.get(axis, length)) != length and (at or length % size):
                return False
        return True

    def rounded_up(self, name: str, length: int) -> int:
        """The length to which a call's `length` of the dimension `name` is padded.

        If ``dims=`` lists lengths for it, this is the smallest of those that fits, and one must
        fit. Otherwise it is the smallest that fits of 16, 32, 64, 128, 256, 384, 512, 768, 1024 and
        so on.

        A batch is not padded to 16. A dimension that appears only as inputs' first axis can also
        get 1, 2, 4 or 8, and a `length` of 1 stays 1 if the dimension is any input's first axis.
        """
        if sizes := self.lists.get(name):
            return sizes[bisect_left(sizes, length)]
        power = 1 << (length - 1).bit_length()
        if power > _FINER_FROM and length <= power * 3 // 4:
            return power * 3 // 4
        # A batch may also be a later axis of another input, such as a recurrent state.
        is_one_row = length == 1 and any(shape[:1] == (name,) for shape in self.shapes.values())
        return (
            power if is_one_row or name in self.first_axis_only() else max(power, _SHORTEST_PADDED)
        )

    def size_for(self, lengths: Lengths, flexibility: Flexibility, *, pad: bool) -> Lengths:
        """Choose the size to compile for a call whose open dimensions have these `lengths`.

        Returns a length for each open dimension. A batch dimension whose rows may be run one at a
        time gets 1. With `pad`, a dimension that is safe to pad is rounded up, so that the size
        serves other calls too. `flexibility` says which dimensions are of those two kinds. A
        dimension that ``dims=`` fixes has that length, and any other keeps the call's.
        """
        size = lengths | {**self.fixed} | dict.fromkeys(flexibility.sliced, 1)
        for name in filter(flexibility.pads, flexibility.padding if pad else ()):
            size[name] = self.rounded_up(name, lengths[name])
        return size

    def at(self, size: Lengths, varying: Collection[str]) -> Sizes:
        """Make the `Sizes` object that pads a call's inputs to one compiled `size` of the model.

        `size` has a length for each open dimension. The result pads those that are named in
        `varying` up to that length. In every other dimension, a call must have that length already.
        """
        shapes = {
            name: tuple(
                size[one] if isinstance(one, str) and one not in varying else one for one in shape
            )
            for name, shape in self.shapes.items()
            if any(one in varying for one in shape)
        }
        lists = {name: (size[name],) for name in varying}
        return Sizes(self.label, lists, shapes, {name: self.fills[name] for name in shapes})

    def first_slice(self, arrays: Mapping[str, Array], size: Lengths) -> dict[str, Array]:
        """Cut a call's input `arrays` to their first rows, as many as the compiled `size` takes.

        `size` has a length for each open dimension. Returns the arrays by name. An input whose
        first axis is not an open dimension stays whole.
        """
        rows = {
            name: size[shape[0]]
            for name, shape in self.shapes.items()
            if shape and isinstance(shape[0], str)
        }
        return {name: one[: rows[name]] if name in rows else one for name, one in arrays.items()}
