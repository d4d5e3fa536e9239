"""What is known of padding a model, and its place in the cache."""

import json
from collections.abc import Mapping
from dataclasses import astuple
from typing import NamedTuple

from ...._words import listed
from ..._model.report import Culprit
from ..._model.sizes import Cut, Sizes
from .axes import Seen, telling_size, varying_axes

VERSION = 1


class Findings(NamedTuple):
    cuts: Mapping[str, tuple[Cut, ...]]
    uncut: Mapping[str, str]  # why, for each output that is given with some of its padding
    culprits: tuple[Culprit, ...] = ()
    unchecked: str = ""  # why the outputs' values could not be compared

    def to_bytes(self) -> bytes:
        culprits = list(map(astuple, self.culprits))
        return json.dumps({"version": VERSION, **self._asdict(), "culprits": culprits}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Findings":
        """The cache's key has the version, and its checksum has held."""
        saved = json.loads(data)
        return cls(
            {name: tuple(Cut(*cut) for cut in cuts) for name, cuts in saved["cuts"].items()},
            saved["uncut"],
            tuple(Culprit(*culprit) for culprit in saved["culprits"]),
            saved["unchecked"],
        )


def findings_of(sizes: Sizes, seen: Seen, unchecked: str = "") -> Findings:
    """What the outputs' shapes alone tell."""
    cuts: dict[str, tuple[Cut, ...]] = {}
    uncut, each = {}, sizes.each()
    for name, axis, lengths, rules in varying_axes(seen):
        # An axis that has always been as long as a dimension is taken to be that dimension.
        same = [rule for rule in rules if rule == Cut(axis, rule.dimension)]
        if len(same) == 1:
            rules = same
        if rules and (len(rules) == 1 or telling_size(rules, each[0], each[-1]) is None):
            cuts[name] = (*cuts.get(name, ()), rules[0])
        else:
            known = [
                f"{one or 'absent'} at {sizes.words(at)}" for at, one in sorted(lengths.items())
            ]
            uncut[name] = f"its axis {axis} is {listed(known, 4)}, which is ambiguous"
    for at, (dimension, its) in enumerate(sizes.lists.items()):
        if its != (1,) and len({size[at] for size in seen}) == 1:
            why = f"its shape is known at only one {dimension}: {unchecked}"
            uncut |= dict.fromkeys(seen[each[-1]], why)
    return Findings(cuts, uncut, (), unchecked)
