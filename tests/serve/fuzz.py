"""Whatever the parser is given, it refuses it or gives arrays that the model's types allow.

With atheris installed: python -m tests.serve.fuzz -max_total_time=60
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from aioqnn import TensorInfo
from aioqnn._serve.oip import answers, parsing
from aioqnn._serve.refusal import Refusal
from tests.serve import wire

INPUTS = {
    word: TensorInfo(word, (2, None), np.dtype(code), np.dtype(code))
    for word, code in wire.DATATYPES.items()
}


def check(data):
    """A "|" parts JSON from tensors. The inputs are answered as if they were the outputs."""
    text, bar, tensors = data.partition(b"|")
    inputs = INPUTS if text else {"FP32": INPUTS["FP32"]}
    with suppress(Refusal):
        call = parsing.parse(memoryview(text + tensors), len(text) if bar else None, inputs, inputs)
        assert all(array.dtype == inputs[name].dtype for name, array in call.inputs.items())
        call = call._replace(outputs={name: call.outputs.get(name, True) for name in call.inputs})
        answer = answers.answer_to(call, "echo", call.inputs)
        for name, array in wire.arrays(b"".join(answer.pieces), answer.json_length).items():
            np.testing.assert_array_equal(array, call.inputs[name], strict=True)


def seeds():
    yield b"|" + bytes(16)
    yield b'{"id": "a", "outputs": [{"name": "BOOL", "parameters": {"binary_data": false}}]}'
    for word, code in wire.DATATYPES.items():
        for binary in (True, False):
            arrays = {word: np.arange(4).reshape(2, 2).astype(code)}
            request = wire.request(arrays, binary=binary, priority=1, timeout=5)
            content, length = request["content"], int(request["headers"].get(wire.LENGTH, 0))
            yield content[:length] + b"|" + content[length:] if binary else content


if __name__ == "__main__":
    import atheris

    for module in (parsing, answers):
        for each in vars(module).values():
            if hasattr(each, "__code__") and each.__module__ == module.__name__:
                atheris.instrument_func(each)
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(seeds()):
            Path(corpus, str(index)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()
