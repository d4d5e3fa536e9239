"""The child's work on a language model's export: edit it, and see that it computes the same."""

import numpy as np
import onnx

from ...errors import ModelError, UnsupportedError
from .._model.decoder import IDS, LOGITS, MASK, POSITIONS, CacheTensor, Tensors, step_inputs
from .._model.source import Source
from .._onnx.cpu import CpuError, CpuModel
from .._onnx.decoder import cache_of, make_step, zeros_for
from .._onnx.reader import reading

_LARGE = 4096  # bytes; shapes and other small constants must stay in the model
_TOKENS, _WIDTH, _CAPACITY = [5, 1, 7, 2, 9, 4, 3], 4, 6
#: The fewest positions that the trial needs.
_SHORTEST = _WIDTH + _CAPACITY


def edited(source: Source, label: str, length: int) -> tuple[bytes, list[CacheTensor], Tensors]:
    assert source.path is not None
    proto, folder = _without_weights(source, label), source.path.parent
    cache = cache_of(proto.graph, label)
    try:
        count = len(_TOKENS)
        inputs = zeros_for(proto.graph, {"width": count, "length": count, "capacity": 0}, cache)
        for name, values in ((IDS, _TOKENS), (MASK, 1), (POSITIONS, np.arange(count))):
            if name in inputs:
                inputs[name][0] = values
        expected = CpuModel(proto, folder).run(inputs)[LOGITS][0, -1]
        past = zeros_for(proto.graph, {"width": 1, "length": 1, "capacity": _CAPACITY}, cache)
        tables = make_step(proto, cache, max(length, _SHORTEST), folder, label)
        actual = _in_two_steps(CpuModel(proto, folder), past, cache, tables)
    except CpuError as error:
        raise ModelError(
            f"{label} does not run in ONNX Runtime on the CPU: {error}. Export it again."
        ) from None
    if not np.abs(actual - expected).max() <= 0.02 * np.abs(expected).max():
        raise UnsupportedError(
            f"{label} gives other logits once its cache has a fixed size: it works out positions "
            "in a way that aioqnn does not follow. Llama's and Qwen's exports are known to work."
        )
    return bytes(proto.SerializeToString()), cache, tables


def _without_weights(source: Source, label: str) -> onnx.ModelProto:
    """The weights that the file holds become external ones, whose file is itself."""
    assert source.path is not None
    proto = onnx.ModelProto()
    with source.open() as view, reading(view, label) as model:
        proto.ParseFromString(view)
        for tensor in proto.graph.initializer:
            for start, end in model.initializers[tensor.name].spans(9)[-1:]:
                if end - start > _LARGE:
                    tensor.ClearField("raw_data")
                    tensor.data_location = onnx.TensorProto.EXTERNAL
                    place = {"location": source.path.name, "offset": start, "length": end - start}
                    for key, value in place.items():
                        tensor.external_data.add(key=key, value=str(value))
    return onnx.load_model_from_string(proto.SerializeToString())  # so that the memory is freed


def _in_two_steps(
    model: CpuModel, past: Tensors, cache: list[CacheTensor], tables: Tensors
) -> np.ndarray[tuple[int, ...], np.dtype[np.float32]]:
    for position in (0, _WIDTH):
        ids = _TOKENS[position : position + _WIDTH]
        given = step_inputs(tables, ids, position, _WIDTH, _CAPACITY)
        typed = {name: one.astype(past.get(name, one).dtype) for name, one in given.items()}
        outputs = model.run(past | typed)
        for one in cache if position == 0 else ():
            past[one.past][:, :, :_WIDTH] = outputs[one.new]
    rows = outputs[LOGITS][0]
    return np.asarray(rows[min(len(ids), len(rows)) - 1], np.float32)
