"""Finds whether padding changes a model's answers, by running the CPU with and without it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from ..._model.arrays import Tensors
from ..._model.evidence import HARMLESS, Evidence
from ..._model.sizes import Cut, Size, Sizes, cut_back
from ..._model.source import Source
from ..._subprocess.messages.axes import Seen, telling_size, varying_axes
from ..._subprocess.messages.findings import Findings, findings_of
from ..._words import listed
from ..graph.cpu import CpuError
from ..graph.samples import Sampler
from .open_model import OpenModel, is_informative, unmasked

_MOST_PROBES = 24

Trial = tuple[Tensors, Tensors]  # inputs, and the outputs that they give with no padding


def probe(
    source: Source,
    label: str,
    sizes: Sizes,
    dims: Mapping[str, int],
    seen: Seen,
    given: Sequence[Tensors],
) -> Findings:
    """Find on the CPU which of a model's dimensions can be padded without changing its answers.

    The result has a verdict for each dimension, which is yes, no or unknown, and says how to cut
    the padding off each output. `source` is the model's file, and `label` names it in errors.
    `sizes` lists the sizes that the model is compiled for. `dims` has the lengths of all the open
    dimensions at one of them, and fixes those that `sizes` does not vary. `seen` has the outputs'
    shapes at the compiled sizes, and gains those of the other sizes that are tried. `given` has the
    user's own inputs, unpadded, which are tried as well as samples.
    """
    try:
        prober = _Prober(OpenModel(source, label, dims), sizes, seen)
    except CpuError as error:
        return Findings.for_all(sizes, Evidence(None, f"the CPU cannot run the model ({error})"))
    return prober.findings(given)


class _Prober:
    """Runs the model `original` on the CPU with and without padding, and compares the outputs.

    This shows which of the dimensions in `sizes` can be padded. The outputs' shapes at each size
    that it runs are added to `seen`.
    """

    def __init__(self, original: OpenModel, sizes: Sizes, seen: Seen) -> None:
        original.open_axes(lambda name, axis, key: key if key in sizes.lists else None)
        self._original, self._sizes, self._seen = original, sizes, seen
        self._cpu = original.on_cpu()
        self._base, self._largest = _base(sizes), sizes.each()[-1]
        self._cuts: Mapping[str, tuple[Cut, ...]] = {}
        self._refusal = "the samples give only zeros or NaN"

    def findings(self, given: Sequence[Tensors]) -> Findings:
        names = list(self._sizes.lists)
        if not self._note_shapes(self._base):
            cause = f"the CPU gives no result to compare ({self._refusal})"
            return Findings.for_all(self._sizes, Evidence(None, cause))
        self._learn_axes()
        self._cuts, uncut = findings_of(self._sizes, self._seen)
        padding = {name: uncut.get(name) or self._try_dim(at) for at, name in enumerate(names)}
        harmless = {at for at, name in enumerate(names) if padding[name].harmless}
        for trial, size, padded in self._further_trials(given, harmless):
            if padded and padded <= harmless and (found := self._compare(trial, size)):
                harmless -= padded
                padding |= {names[at]: found for at in padded}
        return Findings(self._cuts, padding)

    def _trials(self, lengths: Size, most: int) -> Iterator[Trial]:
        """Yield up to `most` pairs of unpadded sample inputs and the CPU's outputs for them.

        `lengths` has the length of each open dimension. The samples have different signs, since
        zero padding changes a maximum only when all other values are negative. A sample is skipped
        if the CPU fails on it, or gives only zeros or NaN.
        """
        sampler = Sampler(self._original.proto, dict(zip(self._sizes.lists, lengths, strict=True)))
        count = 0
        for style in ("signed", "negative", "unit", "ones", "zeros"):
            if count == most or (count and style in ("ones", "zeros")):
                return
            inputs = sampler.sample(style)
            inputs = inputs if style == "unit" else unmasked(inputs)
            try:
                outputs = self._cpu.run(inputs)
            except CpuError as error:
                self._refusal = str(error)
                continue
            if is_informative(outputs):
                count += 1
                yield inputs, outputs

    def _note_shapes(self, lengths: Size) -> bool:
        """Run a sample with the open dimensions at `lengths`, and record its outputs' shapes.

        Returns whether that worked. It is False if every sample fails, or gives only zeros or NaN.
        """
        for _, outputs in self._trials(lengths, 1):
            self._seen.setdefault(lengths, {name: one.shape for name, one in outputs.items()})
            return True
        return False

    def _learn_axes(self) -> None:
        """Collect output shapes that show how each output axis follows from the inputs' lengths.

        The model runs at more and more sizes, and the outputs' shapes are recorded, until only one
        formula fits each axis or no further size would tell the formulas apart. It gives up at a
        size that gives no usable result, or after 24 further sizes.
        """
        for at, length in enumerate(self._base):
            for short in {(length + 1) // 2, length - 1} - {0, length}:
                self._note_shapes(_with_length(self._base, at, short))
        for _ in range(_MOST_PROBES):
            open_ones = (one.rules for one in varying_axes(self._seen) if len(one.rules) > 1)
            telling = (telling_size(rules, self._base, self._largest) for rules in open_ones)
            if (size := next(filter(None, telling), None)) is None or not self._note_shapes(size):
                return

    def _try_dim(self, at: int) -> Evidence:
        """Test whether padding the open dimension with index `at` changes the model's outputs.

        The evidence says that padding is harmless, that it is not, or that this is unknown. Several
        amounts are tried, from a single element to as much as the shortest input needs.
        """
        base, largest, tried = self._base, self._largest[at], False
        if largest == 1:
            return Evidence(None, "its only size is 1")
        steps = {((base[at] + 1) // 2, base[at]): 3, (base[at] - 1, base[at]): 1}
        if largest > base[at]:
            below = self._sizes.lists[list(self._sizes.lists)[at]][-2]
            steps[min(below + 1, largest - 1), largest] = 1
        for (length, size), samples in steps.items():
            for trial in self._trials(_with_length(base, at, length), samples):
                tried = True
                if found := self._compare(trial, _with_length(base, at, size)):
                    return found
        if not tried:
            return Evidence(None, f"the CPU ran no shorter input to compare ({self._refusal})")
        for power in range((base[at] - 1).bit_length()):
            shortest = _with_length(base, at, 2**power)
            if not all(cut.length(shortest) for cuts in self._cuts.values() for cut in cuts):
                continue  # an input that is shorter than a window has no answer to change
            if trials := list(self._trials(shortest, 3)):
                compared = (self._compare(trial, base) for trial in trials)
                return next(filter(None, compared), HARMLESS)
        return HARMLESS

    def _further_trials(
        self, given: Sequence[Tensors], harmless: set[int]
    ) -> Iterator[tuple[Trial, Size, set[int]]]:
        """Yield more cases to test padding on, once each dimension has been tested alone.

        `harmless` has the indexes of the dimensions whose padding has changed nothing so far. If
        there are several, the first case pads them all at once. The rest are those of the user's
        `given` inputs that the CPU can run. Each case is the unpadded inputs with their outputs,
        the size to pad them to, and the indexes of the dimensions that this pads.
        """
        if len(harmless) > 1:
            halves = ((n + 1) // 2 if at in harmless else n for at, n in enumerate(self._base))
            for trial in self._trials(tuple(halves), 1):
                yield trial, self._base, set(harmless)
        for inputs in given:
            size = self._sizes.fitting(lengths := self._sizes.measure(inputs))
            padded = {at for at in range(len(size)) if lengths[at] != size[at]}
            with suppress(CpuError):  # the accuracy check has already reported these inputs
                yield (inputs, self._cpu.run(inputs)), size, padded

    def _compare(self, trial: Trial, size: Size) -> Evidence | None:
        """Test on the CPU whether padding some inputs to `size` changes their outputs.

        `trial` is the unpadded inputs with their outputs. Returns None if nothing changes.
        Otherwise the verdict is that padding does harm, with what changed or failed, or that this
        is unknown because the model's outputs are random.
        """
        (inputs, expected), sizes, original = trial, self._sizes, self._original
        lengths = sizes.measure(inputs)
        padding = f"padding from {sizes.words(lengths)} to {sizes.words(size)}"
        try:
            padded = self._cpu.run(sizes.pad(inputs, size))
        except CpuError as error:
            return Evidence(False, f"{padding} makes the model fail ({error})")
        changes: list[str] = []
        for name, wanted in expected.items():
            if name not in original.scores:
                actual = cut_back(padded[name], self._cuts.get(name, ()), lengths)
            elif padded[name].ndim == wanted.ndim:
                actual = np.asarray(padded[name][tuple(map(slice, wanted.shape))])
            else:
                continue
            if 1 in lengths and actual.squeeze().shape == wanted.squeeze().shape:
                actual = actual.reshape(wanted.shape)  # the model squeezes an axis of 1 away
            changes += filter(None, [original.change(name, wanted, actual)])
        if not changes:
            return None
        if original.is_random(self._cpu, inputs, expected):
            return Evidence(None, "the model's outputs are random")
        return Evidence(False, f"{padding} changes {listed(changes, 3)}")


def _base(sizes: Sizes) -> Size:
    """Choose the size at which to test padding, from the compiled lengths listed in `sizes`.

    Each dimension gets the smallest length that some call would be padded to. A length n qualifies
    if it is over 1 and n - 1 is not compiled too. If none does, the dimension gets its largest.
    """
    return tuple(
        next((one for one in its if one > 1 and one - 1 not in its), its[-1])
        for its in sizes.lists.values()
    )


def _with_length(size: Size, at: int, length: int) -> Size:
    return (*size[:at], length, *size[at + 1 :])
