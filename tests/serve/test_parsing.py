"""Requests to arrays, and arrays to answers."""

import json
import random
import re

import numpy as np
import pytest

from aioqnn._serve.oip import answers, parsing
from aioqnn._serve.refusal import Refusal
from tests.serve import fuzz, wire


def parse(content, length=None):
    return parsing.parse(memoryview(content), length, fuzz.INPUTS, fuzz.INPUTS)


def one(datatype, shape, **fields):
    entry = {"name": datatype, "datatype": datatype, "shape": shape, **fields}
    return json.dumps({"inputs": [entry]}).encode()


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("shape", [(), (2, 0), (3, 2, 1), (2, 2500)])
def test_every_type_comes_back_as_it_went(binary, shape):
    rng, arrays = np.random.default_rng(0), {}
    for word, code in wire.DATATYPES.items():
        if "INT" in word:
            values = rng.integers(np.iinfo(code).min, np.iinfo(code).max, shape, code, True)
        else:
            values = rng.integers(2, size=shape) * rng.normal(size=shape)
        arrays[word] = np.array(values, code)
    request = wire.request(arrays, binary=binary)
    call = parse(request["content"], int(request["headers"][wire.LENGTH]) if binary else None)
    answer = answers.answer_to(call, "echo", call.inputs)
    for found in (call.inputs, wire.arrays(b"".join(answer.pieces), answer.json_length)):
        for word, array in arrays.items():
            np.testing.assert_array_equal(found[word], array, strict=True)


def test_any_byte_but_zero_is_true():
    text = one("BOOL", [2], parameters={"binary_data_size": 2})
    assert parse(text + b"\0\7", len(text)).inputs["BOOL"].tobytes() == b"\0\1"


def test_a_body_with_no_json_decides_the_axis_that_varies():
    call = parsing.parse(memoryview(bytes(24)), 0, {"FP32": fuzz.INPUTS["FP32"]}, ["y"])
    assert (call.inputs["FP32"].shape, call.outputs) == ((2, 3), {"y": True})


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_what_json_cannot_hold_is_refused_and_not_changed(value):
    with pytest.raises(Refusal, match="binary_data"):
        answers.answer_to(parsing.Parsed({}, {"y": False}), "model", {"y": np.array([1, value])})


REFUSED = [
    (b"", "not JSON"),
    (b"\xff", "not JSON"),
    (b"[" * 50_000, "not JSON"),
    (b"9" * 5000, "not JSON"),
    (b"[]," * 100_001, "flat list"),
    (b"[]", "JSON object"),
    (b'{"inputs": [1]}', "JSON object"),
    (b'{"id": 1}', "a string"),
    (b'{"parameters": {"priority": true}}', "whole number"),
    (b'{"parameters": {"timeout": -1}}', "0 or more"),
    (b'{"outputs": [{"name": "BOOL", "parameters": {"shared_memory_region": "a"}}]}', "offer"),
    (one("FP32", [1]), "one of"),
    (one("FP32", [-1], data=[1]), "such as [2, -1]"),
    (one("FP32", [0, 2**62], data=[]), "such as"),
    (one("FP32", [1] * 99, data=[1]), "such as"),
    (one("FP32", [2], data=[1]), "1 values"),
    (one("FP32", [2, 3], data=[[1, 2], [3, 4], [5, 6]]), "not nested"),
    (one("FP32", [2, 2], data=[[1], [2, 3, 4]]), "not nested"),
    (one("FP32", [1], data=["1"]), "no FP32"),
    (one("FP32", [1], data=[None]), "no FP32"),
    (one("INT8", [1], data=[1.5]), "no INT8"),
    (one("UINT8", [1], data=[-1]), "range"),
    (one("FP16", [1], data=[70000.0]), "range"),
    (one("FP64", [1], data=[10**400]), "range"),
    (one("FP32", [1], parameters={"binary_data_size": 4}), "4 bytes short"),
    (one("FP32", [1], parameters={"binary_data_size": 0}), "takes 4"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_bad_request_is_explained(content, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        parse(content)


def test_damaged_requests():
    rng = random.Random(0)
    for seed in fuzz.seeds():
        for _ in range(40):
            at = rng.randrange(len(seed))
            fuzz.check(seed[:at] + rng.choice([b"", b"9", b"-", b"[", b"e9"]) + seed[at + 1 :])
