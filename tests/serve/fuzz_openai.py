"""Whatever the parsers of OpenAI's requests are given, they refuse it or give usable values.

With atheris installed: python -m tests.serve.fuzz_openai -max_total_time=60
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from aioqnn._serve import fields
from aioqnn._serve.openai import parsing
from aioqnn._serve.refusal import Refusal
from aioqnn.generate._chat import StopStrings, checked_messages
from aioqnn.generate._sampler import Sampling

MESSAGE = {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "b"}
REQUEST = {
    "model": "m",
    "messages": [MESSAGE],
    "prompt": [[1], "a"],
    "input": ["a"],
    "stop": ["ab"],
    "temperature": 1,
    "top_p": 0.5,
    "top_k": 2,
    "seed": 1,
    "repetition_penalty": 1.1,
    "n": 1,
    "max_tokens": 1,
    "stream": True,
    "stream_options": {},
    "encoding_format": "float",
}
ODD = [None, True, -1, 0, 10**400, 1e-320, float("nan"), "", "\ud800", [], [[]], [None], {}, [{}]]


def check(data):
    for parse in (parsing.chat, parsing.completion, parsing.embedding):
        with suppress(Refusal):
            asked = parse(fields.decoded(data, if_too_large="", if_invalid=""))
            if parse is parsing.embedding:
                assert asked.texts and all(isinstance(text, str) for text in asked.texts)
                continue
            assert asked.prompts or checked_messages(asked.messages)
            assert 0 <= Sampling().changed(**asked.sampling).sampler([0])(np.ones(3, "f4")) < 3
            assert "abc".startswith(StopStrings(asked.stops).add("abc"))


def seeds():
    for value in ODD:
        messages = [value, *(MESSAGE | {key: value} for key in MESSAGE)]
        changes = [{key: value} for key in REQUEST] + [{"messages": [one]} for one in messages]
        for request in (value, *(REQUEST | change for change in changes)):
            yield json.dumps(request).encode()


if __name__ == "__main__":
    import atheris

    for module in (parsing, fields):
        for each in vars(module).values():
            if hasattr(each, "__code__") and each.__module__ == module.__name__:
                atheris.instrument_func(each)
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(seeds()):
            Path(corpus, str(index)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()
