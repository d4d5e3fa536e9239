"""Writing a graph's outputs as the body of an Open Inference Protocol response."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._model.arrays import Array
from ..bodies import Answer, Piece
from ..limits import VALUES_AT_ONCE
from ..refusal import Refusal
from .parsing import Parsed
from .protocol import VERSION, datatype_of


def values_in_json(call: Parsed, outputs: Mapping[str, Array]) -> int:
    """Count the output elements that the request `call` wants as JSON rather than as binary."""
    return sum(outputs[name].size for name, binary in call.outputs.items() if not binary)


def answer_to(call: Parsed, model: str, outputs: Mapping[str, Array]) -> Answer:
    """Build the response to the request `call`: JSON, followed by any binary outputs.

    `model` is the model's name, and `outputs` holds the arrays that it returned, of which only
    those that the request wants are sent. Raises `Refusal` if one that is wanted as JSON holds NaN
    or infinity.
    """
    # Objects are left open, so that long lists can be written a few values at a time.
    head = f'{{"model_name": {json.dumps(model)}, "model_version": "{VERSION}"'
    if call.id is not None:
        head += f', "id": {json.dumps(call.id)}'
    text: list[Piece] = [f'{head}, "outputs": ['.encode()]
    tensors: list[Piece] = []
    for index, (name, binary) in enumerate(call.outputs.items()):
        array = outputs[name]
        text.append((b", " if index else b"") + _described(name, array.dtype, array.shape))
        if binary:
            text.append(b', "parameters": {"binary_data_size": %d}}' % array.nbytes)
            tensors.append(array.ravel().view(np.uint8).data)
        else:
            text += b', "data": [', *_numbers(name, array.ravel()), b"]}"
    text.append(b"]}")
    return Answer(text + tensors, sum(map(len, text)) if tensors else None)


@functools.lru_cache(256)
def _described(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """The JSON object of an output's name, datatype and shape, without its closing brace."""
    return json.dumps({"name": name, "datatype": datatype_of(dtype), "shape": shape})[:-1].encode()


def _numbers(name: str, values: Array) -> Iterator[bytes]:
    """Yield the flat `values` of the output `name` as comma-separated JSON, 4,096 at a time.

    NaN or infinity, which JSON cannot hold, raises a `Refusal` that names the output.
    """
    for start in range(0, values.size, VALUES_AT_ONCE):
        some = values[start : start + VALUES_AT_ONCE].tolist()
        try:
            numbers = json.dumps(some, allow_nan=False, separators=(",", ":"))[1:-1]
        except ValueError:
            raise Refusal(
                f'output "{name}" holds NaN or infinity, which JSON cannot. '
                'Ask for it with the parameter "binary_data": true.'
            ) from None
        yield (b"," if start else b"") + numbers.encode()
