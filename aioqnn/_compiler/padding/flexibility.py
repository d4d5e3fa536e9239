"""Finds whether one compiled size can serve calls of many shapes, by padding or slicing them."""

from ..._model.arrays import Tensors
from ..._model.open_dims import Flexibility, Lengths, OpenDims
from ..._model.source import Source
from .probe import probe
from .rows import probe_rows


def probe_flexibility(
    source: Source,
    label: str,
    dims: OpenDims,
    lengths: Lengths,
    inputs: Tensors | None,
    may_slice: bool,
) -> Flexibility:
    """Find on the CPU which of a model's open dimensions can be padded, and which are a batch.

    `source` is the model's file, and `label` names it in errors. `dims` describes the open
    dimensions, `lengths` has their lengths in the first call, and `inputs` has that call's arrays,
    or is None if there was no real call.

    The candidates for a batch are the dimensions that are only ever a first axis, and for which the
    user gave no lengths. They are tried together, and only if `may_slice` is set and they have one
    length in the call. They are a batch if running the rows one at a time gives the same answers.

    The result names the batch dimensions. For each other dimension it says whether padding is
    harmless, and it says how to cut the padding off each output.
    """
    sliced = tuple(sorted(dims.first_axis_only() - dims.fixed.keys() - dims.lists.keys()))
    size = lengths | {**dims.fixed} | dict.fromkeys(sliced, 1)
    given = [dims.first_slice(inputs, size)] if inputs else []
    is_batch = may_slice and len({lengths[name] for name in sliced}) == 1
    if not (is_batch and probe_rows(source, label, size, given).harmless):
        sliced, size = (), lengths | {**dims.fixed}
        given = [dims.first_slice(inputs, size)] if inputs else []
    varying = [name for name in dims.names if name not in sliced]
    if not varying:
        return Flexibility(sliced)
    size |= {name: max(dims.rounded_up(name, lengths[name]), 2) for name in varying}
    found = probe(source, label, dims.at(size, varying), size, {}, given)
    return Flexibility(sliced, {name: found.padding[name] for name in varying}, found.cuts)
