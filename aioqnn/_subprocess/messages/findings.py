"""What is known of padding a model, in the form that the cache keeps."""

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
    """Which dimensions of a model may be padded, and how its outputs are then cut back."""

    cuts: Mapping[str, tuple[Cut, ...]]  # by output
    padding: Mapping[str, Evidence]  # by dimension: whether it may be padded

    @classmethod
    def for_all(cls, sizes: Sizes, evidence: Evidence) -> "Findings":
        """Findings that give the same `evidence` for every dimension, for when no probe has run."""
        return cls({}, dict.fromkeys(sizes.lists, evidence))

    def to_bytes(self) -> bytes:
        return json.dumps({"version": VERSION, **self._asdict()}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Findings":
        """Read what `to_bytes` wrote. The cache's key and checksum have vouched for it already."""
        saved = json.loads(data)
        return cls(
            {name: tuple(Cut(*cut) for cut in cuts) for name, cuts in saved["cuts"].items()},
            {name: Evidence(*one) for name, one in saved["padding"].items()},
        )


def findings_of(sizes: Sizes, seen: Seen) -> Findings:
    """Work out from the outputs' shapes alone how to cut each one back.

    A dimension is marked as harmful to pad if an output follows it and no `Cut` fits.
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
    """The indexes of the dimensions that an output's axis has been seen to vary with."""
    found = set()
    for one, other in itertools.combinations(lengths, 2):
        differing = [at for at in range(len(one)) if one[at] != other[at]]
        if len(differing) == 1 and lengths[one] != lengths[other]:
            found.add(differing[0])
    return found
