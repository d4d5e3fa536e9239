"""The results of checking whether a model's inputs may be padded, as the cache keeps them."""

import itertools
import json
from collections.abc import Mapping
from typing import NamedTuple

from ..._model.evidence import Evidence
from ..._model.sizes import Cut, Size, Sizes
from ..._words import listed
from .axes import Seen, telling_size, varying_axes

VERSION = 2


class Findings(NamedTuple):
    """Which dimensions of a model may be padded, and how the padding is cut off its outputs.

    `padding` has, by each dimension's name, the verdict on whether padding it leaves the answers as
    they are. `cuts` has, by each output's name, a formula for the true length of each axis that
    padding lengthens.
    """

    cuts: Mapping[str, tuple[Cut, ...]]
    padding: Mapping[str, Evidence]

    @classmethod
    def for_all(cls, sizes: Sizes, evidence: Evidence) -> "Findings":
        """Make findings with one verdict on padding, `evidence`, for all the dimensions in `sizes`.

        It is for a model whose padding was not tried, or could not be, so it has no formulas for
        cutting padding off the outputs.
        """
        return cls({}, dict.fromkeys(sizes.lists, evidence))

    def to_bytes(self) -> bytes:
        return json.dumps({"version": VERSION, **self._asdict()}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Findings":
        """Read the findings on padding from the JSON that `to_bytes` wrote.

        The data is not validated, since the cache's key and checksum have vouched for it already.
        """
        saved = json.loads(data)
        return cls(
            {name: tuple(Cut(*cut) for cut in cuts) for name, cuts in saved["cuts"].items()},
            {name: Evidence(*one) for name, one in saved["padding"].items()},
        )


def findings_of(sizes: Sizes, seen: Seen) -> Findings:
    """Work out how to cut padding off a model's outputs, from their shapes alone.

    `sizes` describes the sizes that the model is loaded at, and `seen` has the outputs' shapes at
    each size that was compiled or run. The result's `cuts` has a formula for the length of each
    output axis that varies.

    An axis gets none if no formula fits, or if several fit that disagree at other sizes. The
    result's `padding` then marks the dimensions that it varies with as unsafe to pad, or all of
    them if the shapes do not show which. It has no verdict on any other dimension.
    """
    cuts: dict[str, tuple[Cut, ...]] = {}
    padding, each, names = {}, sizes.each(), list(sizes.lists)
    for name, axis, lengths, rules in varying_axes(seen):
        # An axis that has always been as long as a dimension is taken to be that dimension.
        same = [rule for rule in rules if rule == Cut(axis, rule.dimension)]
        if len(same) == 1:
            rules = same
        if rules and (len(rules) == 1 or telling_size(rules, each[0], each[-1]) is None):
            cuts[name] = (*cuts.get(name, ()), rules[0])
            continue
        known = [f"{one or 'absent'} at {sizes.words(at)}" for at, one in sorted(lengths.items())]
        cause = f'output "{name}" cannot be cut back, since its axis {axis} is {listed(known, 4)}'
        for at in _followed(lengths) or range(len(names)):
            padding[names[at]] = Evidence(False, cause)
    return Findings(cuts, padding)


def _followed(lengths: Mapping[Size, int | None]) -> set[int]:
    """The indexes of the model's dimensions that an output axis has been seen to vary with.

    `lengths` has the length of that axis at each size of the model. A dimension counts if the
    length differs between two sizes that differ in that dimension alone, so the set may be empty.
    """
    found = set()
    for one, other in itertools.combinations(lengths, 2):
        differing = [at for at in range(len(one)) if one[at] != other[at]]
        if len(differing) == 1 and lengths[one] != lengths[other]:
            found.add(differing[0])
    return found
