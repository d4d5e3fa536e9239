"""Finds how few sizes can serve a model whose dimensions are open. It runs in a child process."""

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
    """Find which open dimensions can be sliced as a batch, and which can be padded.

    `lengths` are those of the first call, and `inputs` are its arrays, or None if they were made
    up.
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
