"""Runs the original model on the CPU with and without padding. It belongs in a child process."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from ...._words import listed
from ..._model.report import Culprit, share
from ..._model.sizes import Size, Sizes, cut_back
from ..._model.source import Source
from ..._onnx.cpu import CpuError, CpuModel, Tensors
from ..._onnx.dims import dimension_names
from ..._onnx.edits import prepared
from ..._onnx.reader import reading
from ..verify.compare import is_close, relative_error
from .axes import Seen, telling_size, varying_axes
from .findings import Findings, findings_of

_MOST_PROBES = 24


class _Original:
    """The model with its listed dimensions left open. It notes the shapes that it gives."""

    def __init__(
        self, source: Source, label: str, sizes: Sizes, dims: Mapping[str, int], seen: Seen
    ) -> None:
        with source.open() as view, reading(view, label) as model:
            ready = prepared(source, model, dims, "cpu", rewrite=False, stale=True)
            names = {value.name: dimension_names(value) for value in model.inputs}
        graph = ready.proto.graph
        del graph.value_info[:]
        for info in graph.output:
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
        for info in graph.input:
            axes = zip(info.type.tensor_type.shape.dim, names.get(info.name, ()), strict=False)
            for dim, name in axes:
                if name in sizes.lists:
                    dim.dim_param = name
        self._proto, self._sizes, self._seen = ready.proto, sizes, seen
        self.cpu = CpuModel(ready.proto, ready.folder)

    def sample(self, size: Size) -> tuple[Tensors, Tensors]:
        from ..._onnx.samples import Sampler

        sampler = Sampler(self._proto, dict(zip(self._sizes.lists, size, strict=True)))
        inputs, outputs = next(sampler.valid(self.cpu))
        self._seen.setdefault(size, {name: array.shape for name, array in outputs.items()})
        return inputs, outputs


def probe(
    source: Source,
    label: str,
    sizes: Sizes,
    dims: Mapping[str, int],
    seen: Seen,
    given: Sequence[Tensors],
) -> Findings:
    """`seen` has the compiled sizes' shapes, and `given` the user's own inputs, unpadded."""
    try:
        original = _Original(source, label, sizes, dims, seen)
    except CpuError as error:
        return findings_of(sizes, seen, unchecked=f"the CPU cannot run it ({error})")
    base, trials, refusal = _base(sizes), [], None
    for lengths in _short_sizes(sizes, base):
        try:
            trials.append(original.sample(lengths))
        except CpuError as error:
            refusal = error
    _settle_axes(original, seen, base, sizes.each()[-1])
    if refusal and not trials:
        return findings_of(sizes, seen, unchecked=f"the CPU runs no shorter input ({refusal})")
    found = findings_of(sizes, seen)
    for inputs in given:
        with suppress(CpuError):  # the check of its size has said so
            trials.insert(0, (inputs, original.cpu.run(inputs)))
    for inputs, expected in trials:
        try:
            if verdict := _compare(original.cpu, sizes, found, inputs, expected):
                return verdict
        except CpuError as error:
            remedy = "Give pad= values that the model accepts"
            return _blamed(found, f"it fails on a padded input ({error})", remedy)
    return _compare_shortest(original, sizes, found, seen, base) or found


def _base(sizes: Sizes) -> Size:
    """The cheapest size at which each dimension has room for padding."""
    return tuple(
        next((one for one in its if one > 1 and one - 1 not in its), its[0])
        for its in sizes.lists.values()
    )


def _short_sizes(sizes: Sizes, base: Size) -> Iterator[Size]:
    """Each dimension in turn, with much padding and then with the least."""
    for at, its in enumerate(sizes.lists.values()):
        below = max((one for one in its if one < base[at]), default=0)
        for length in dict.fromkeys(((below + base[at] + 1) // 2, base[at] - 1)):
            if below < length < base[at]:
                yield (*base[:at], length, *base[at + 1 :])


def _settle_axes(original: _Original, seen: Seen, base: Size, largest: Size) -> None:
    """Try more sizes, until no axis has two rules that differ."""
    with suppress(CpuError):
        for _ in range(_MOST_PROBES):
            open_ones = (one.rules for one in varying_axes(seen) if len(one.rules) > 1)
            telling = (telling_size(rules, base, largest) for rules in open_ones)
            if (size := next(filter(None, telling), None)) is None:
                return
            original.sample(size)


def _compare(
    cpu: CpuModel, sizes: Sizes, found: Findings, inputs: Tensors, expected: Tensors
) -> Findings | None:
    """None if padding changes nothing."""
    lengths = sizes.measure(inputs)
    size = sizes.fitting(lengths)
    padded, changes = cpu.run(sizes.pad(inputs, size)), {}
    for name in (name for name in expected if name not in found.uncut):
        actual = cut_back(padded[name], found.cuts.get(name, ()), lengths)
        if actual.shape != expected[name].shape:
            changes[name] = _reshaped(name, expected[name].shape, actual.shape)
        elif not is_close(actual, expected[name]):
            error = share(relative_error(actual, expected[name]))
            changes[name] = f'output "{name}" by {error} of its peak'
    if not changes:
        return None
    again = cpu.run(inputs)
    if not (
        steady := [how for name, how in changes.items() if is_close(again[name], expected[name])]
    ):
        return found._replace(unchecked="its outputs are random")
    remedy = (
        "Give the model a mask, or with pad= the values that it ignores, or call it only at the "
        "sizes in dims"
    )
    return _blamed(found, _cause(sizes, lengths, steady), remedy)


def _compare_shortest(
    original: _Original, sizes: Sizes, found: Findings, seen: Seen, base: Size
) -> Findings | None:
    """An axis such as that of ``x[:3]`` varies only below every length that was tried so far.

    Values are not compared, since a sample this short may be all masked.
    """
    for lengths, outputs in _shortest_runs(original, base):
        changes = []
        for name, shape in seen[sizes.fitting(lengths)].items():
            if name in found.uncut or name not in outputs or None in shape:
                continue
            actual = cut_back(np.broadcast_to(0, shape), found.cuts.get(name, ()), lengths)
            if not (actual.size and outputs[name].size):  # too short to have an answer
                continue
            if actual.squeeze().shape != outputs[name].squeeze().shape:  # the model may squeeze too
                changes.append(_reshaped(name, outputs[name].shape, actual.shape))
        if changes:
            remedy = "Cut it yourself, or give no input that short"
            return _blamed(found, _cause(sizes, lengths, changes), remedy)
    return None


def _shortest_runs(original: _Original, base: Size) -> Iterator[tuple[Size, Tensors]]:
    """For each dimension, the outputs at the least power of two that the CPU runs."""
    for at, most in enumerate(base):
        for power in range((most - 1).bit_length()):
            lengths = (*base[:at], 2**power, *base[at + 1 :])
            with suppress(CpuError):
                yield lengths, original.sample(lengths)[1]
                break


def _reshaped(name: str, unpadded: tuple[int, ...], padded: tuple[int, ...]) -> str:
    return f'output "{name}" from shape {unpadded} to {padded}'


def _cause(sizes: Sizes, lengths: Size, changes: Sequence[str]) -> str:
    size = sizes.words(sizes.fitting(lengths))
    return f"padding from {sizes.words(lengths)} to {size} changes {listed(changes, 3)}"


def _blamed(found: Findings, cause: str, remedy: str) -> Findings:
    return found._replace(culprits=(*found.culprits, Culprit("", "", cause, remedy, "padding")))
