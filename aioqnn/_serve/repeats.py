"""Parsing a binary request whose JSON is the last one's, as most clients' is."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..tensor import TensorInfo
from .parsing import Parsed, parse

_LONGEST_JSON = 4096


class _Last(NamedTuple):
    key: tuple[bytes, int]  # the JSON, and the body's length
    options: Parsed  # with no inputs, which would keep the body alive
    places: list[tuple[str, tuple[int, ...], np.dtype[Any], int]]


class Parser:
    """For one model, on any thread."""

    def __init__(self, inputs: Mapping[str, TensorInfo], outputs: Collection[str]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._last: _Last | None = None

    def __call__(self, body: memoryview, json_length: int | None) -> Parsed:
        if not json_length or json_length > _LONGEST_JSON:
            return parse(body, json_length, self._inputs, self._outputs)
        key = bytes(body[:json_length]), len(body)
        if (last := self._last) and last.key == key:
            arrays = {
                name: np.ndarray(shape, dtype, body, start)
                for name, shape, dtype, start in last.places
            }
            return Parsed(arrays, *last.options[1:])
        parsed, places, start = (
            parse(body, json_length, self._inputs, self._outputs),
            [],
            json_length,
        )
        for name, array in parsed.inputs.items():
            places.append((name, array.shape, array.dtype, start))
            start += array.nbytes
        # Values in the JSON would make that too long, and booleans are not taken as they come.
        if start == len(body) and all(dtype.kind != "b" for _, _, dtype, _ in places):
            self._last = _Last(key, parsed._replace(inputs={}), places)
        return parsed
