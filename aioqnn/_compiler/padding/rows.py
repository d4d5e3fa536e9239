"""Finds whether a model's rows are independent, so that a large batch can run in slices.

It runs the original model on the CPU, on several slices together and on each slice alone.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
from onnx import numpy_helper

from ..._model.arrays import Tensors
from ..._model.evidence import HARMLESS, Evidence
from ..._model.source import Source
from ..._words import listed
from ..graph.cpu import CpuError, CpuModel
from ..graph.model import constant_tensors
from ..graph.samples import Sampler
from .open_model import OpenModel, is_informative, unmasked

#: A model whose weights and inputs have fewer values than this is tried on a longer batch too.
_SMALL = 1 << 20
_LONGER = 17

Slice = tuple[Tensors, Tensors]  # inputs, and the outputs that they give alone


def probe_rows(
    source: Source, label: str, dims: Mapping[str, int], given: Sequence[Tensors] = ()
) -> Evidence:
    """Test on the CPU whether the model in `source` treats the rows of a batch independently.

    If it does, a large batch can be split into slices of a few rows, which run one at a time. The
    rows lie along the inputs' first axis. `dims` fixes the open dimensions to those of one slice.
    `given` has the user's own sets of inputs, if any, of which the first is tried beside samples.
    `label` names the model in errors. The result says yes, no or unknown, with the cause.
    """
    original = OpenModel(source, label, dims)
    sampler, graph = Sampler(original.proto), original.proto.graph
    read = {name for node in graph.node for name in node.input}
    shapes = {name: shape for name, (_, shape) in sampler.inputs.items() if name in read}
    firsts = {shape[0] if len(shape) > 1 else None for shape in shapes.values()}
    if len(firsts) != 1 or None in firsts:
        return Evidence(None, "its inputs have no first axis in common")
    keys: list[str | None] = []

    def first_axis(name: str, axis: int, key: str | None) -> str | None:
        if axis or name not in shapes:
            return None
        keys.append(key)
        return "rows of the probe"

    original.open_axes(first_axis)
    values = sum(
        int(np.prod(one)) for one in (*shapes.values(), *(w.dims for w in graph.initializer))
    )
    try:
        cpu = original.on_cpu()
        slices = list(itertools.islice(_slices(cpu, sampler, given), 4 if values < _SMALL else 2))
        if len(slices) < 2:
            return Evidence(None, "the samples give only zeros or NaN")
        batches = [slices]
        if values < _SMALL:
            batches.append(list(itertools.islice(itertools.cycle(slices[::-1]), _LONGER)))
        is_fixed = not any(keys)
        found = _compare(original, cpu, batches, set(shapes), is_fixed)
        if found.harmless is False and original.is_random(cpu, *slices[0]):
            return Evidence(None, "its outputs are random")
        if found.harmless is None and _open_reshape_batches(graph, firsts.pop()):
            del cpu  # or the weights would be held twice
            if _compare(original, original.on_cpu(), batches, set(shapes), is_fixed).harmless:
                return HARMLESS
    except CpuError as error:
        return Evidence(None, f"the CPU cannot run it ({error})")
    return found


def _slices(cpu: CpuModel, sampler: Sampler, given: Sequence[Tensors]) -> Iterator[Slice]:
    """Yield pairs of a small batch of inputs and the outputs that `cpu` gives for that batch.

    The first batch is the user's first set of `given` inputs, if there is one. The others are made
    by `sampler`, and differ in mean and spread, since rows of the same noise would hide a model
    that normalises over the batch. A batch is skipped if the CPU fails on it, or if its outputs are
    of no use for a comparison.
    """
    for inputs in itertools.chain(given[:1], _samples(sampler)):
        with suppress(CpuError):
            if is_informative(outputs := cpu.run(inputs)):
                yield inputs, outputs


def _samples(sampler: Sampler) -> Iterator[Tensors]:
    yield sampler.sample("signed")
    unit = sampler.sample("unit")
    yield unmasked({k: one / 2 if one.dtype.kind == "f" else one for k, one in unit.items()})
    yield sampler.sample("negative")
    yield unit
    yield sampler.sample("ones")
    yield sampler.sample("zeros")


def _compare(
    original: OpenModel,
    cpu: CpuModel,
    batches: Sequence[Sequence[Slice]],
    batched: set[str],
    is_fixed: bool,
) -> Evidence:
    """Test whether a batch gives the same outputs when it runs whole and when it runs in slices.

    The evidence says yes, no or unknown, with the cause. Each of `batches` is a list of slices, and
    a slice is some inputs with the outputs that they gave alone. The inputs that `batched` names
    are joined along their first axis and run on `cpu`, a session of `original`. `is_fixed` says
    that the file allows only one batch size, so an unexpected output shape proves nothing.
    """
    for slices in batches:
        inputs = slices[0][0] | {
            name: np.concatenate([one[name] for one, _ in slices]) for name in batched
        }
        try:
            together = cpu.run(inputs)
        except CpuError as error:
            return Evidence(None, f"the CPU cannot run it on more rows ({error})")
        changes: list[str] = []
        reshaped = False
        for name, expected in together.items():
            alone = [np.atleast_1d(outputs[name]) for _, outputs in slices]
            if len({one.shape for one in alone}) > 1:
                return Evidence(False, f'the shape of "{name}" depends on the data')
            joined = np.concatenate(alone)
            if joined.shape != expected.shape:
                if name in original.scores:  # such as a constant threshold
                    continue
                reshaped = True
            changes += filter(None, [original.change(name, expected, joined)])
        if changes:
            cause = f"running the rows apart changes {listed(changes, 3)}"
            return Evidence(None if reshaped and is_fixed else False, cause)
    return HARMLESS


def _open_reshape_batches(graph: onnx.GraphProto, rows: int | None) -> bool:
    """Edit each Reshape whose constant shape starts with the batch size `rows` to accept any batch.

    Exporters write ``x.view(x.size(0), -1)`` as a Reshape to ``[1, -1]`` if the batch is fixed. A
    Reshape of a constant, or to a single axis, is left alone, and so are all if `rows` is None.
    Returns whether any Reshape was changed.
    """
    constants, freed = constant_tensors(graph), False
    for node in graph.node:
        target = constants.get(node.input[-1]) if node.op_type == "Reshape" else None
        if target is None or target.external_data or node.input[0] in constants:
            continue
        shape = numpy_helper.to_array(target).copy()
        if shape.size > 1 and shape[0] == rows:
            shape[0] = 0 if -1 in shape else -1
            node.input[-1] = f"{node.output[0]}/shape for any batch"
            del node.attribute[:]  # allowzero, under which 0 would not mean "as it was"
            graph.initializer.append(numpy_helper.from_array(shape, node.input[-1]))
            freed = True
    return freed
