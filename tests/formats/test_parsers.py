"""The readers of ONNX and ZIP files agree with the real ones, and are bounded."""

import io
import random
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from aioqnn import ModelError
from aioqnn._formats import zips
from aioqnn._formats.onnx import reader, wire
from aioqnn._prepare.load import prepare
from tests.formats.parsers import parse
from tests.support import models


def field(number, payload):
    size, encoded = len(payload), bytearray([number << 3 | 2])
    while size > 0x7F:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes(encoded) + bytes([size]) + payload


def model_of(graph):
    return b"\x08\x0a" + field(7, graph) + field(8, b"\x10\x15")


def wrapped():
    """An EPContext model with quantized edges, around a stand-in for a binary."""
    nodes = [
        models.node("QuantizeLinear", "x scales zeros", "a", axis=-1),
        models.node(
            "EPContext",
            "a",
            "b",
            ep_cache_context=b"binary",
            io_name_overrides="a=x;",
            source="QNN",
        ),
        models.node("DequantizeLinear", "b scale", "y"),
    ]
    weights = {"scales": np.ones(3, "f4"), "zeros": np.ones(3, "u1"), "scale": np.float32(2)}
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    x, y = (helper.make_tensor_value_info(name, 1, (1, 3)) for name in "xy")
    model = helper.make_model(helper.make_graph(nodes, "main", [x], [y], tensors))
    helper.set_model_props(model, {"aioqnn.ops": '{"version": 1, "ops": {"a": ["b", "c"]}}'})
    return model.SerializeToString()


def test_the_reader_agrees_with_onnx(tmp_path):
    data = models.qdq_cnn(tmp_path / "m.onnx").path.read_bytes()
    expected, model = onnx.load_model_from_string(data).graph, reader.OnnxModel(memoryview(data))
    assert [node[:4] for node in model.nodes] == [
        (node.name, node.op_type, (*node.input,), (*node.output,)) for node in expected.node
    ]
    assert model.inputs == [("image", np.float32, (1, 3, 16, 16))]
    for tensor in expected.initializer:
        array = numpy_helper.to_array(tensor)
        np.testing.assert_array_equal(model.constant(tensor.name), array, strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f2", "i1", "u1", "i2", "u2", "i4"])
def test_constants_that_are_not_raw(dtype):
    array = np.array([0, 1, 100, -3]).astype(dtype)
    tensor = helper.make_tensor("c", helper.np_dtype_to_tensor_dtype(array.dtype), [4], array)
    assert not tensor.raw_data
    model = reader.OnnxModel(memoryview(model_of(field(5, tensor.SerializeToString()))))
    np.testing.assert_array_equal(model.constant("c"), array, strict=True)


def test_external_weights_are_found_wherever_they_are():
    def external(location, offset):
        tensor = numpy_helper.from_array(np.zeros(4, np.float32), location)
        onnx.external_data_helper.set_external_data(tensor, location, offset, 16)
        return tensor

    branch = helper.make_graph([], "branch", [], [], [external("branch.data", 0)])
    nodes = [
        helper.make_node("If", ["c"], ["y"], then_branch=branch),
        helper.make_node("Constant", [], ["k"], value=external("main.data", 100)),
    ]
    constant = helper.make_node("Constant", [], ["f"], value=external("function.data", 8))
    model = helper.make_model(
        helper.make_graph(nodes, "main", [], [], [external("main.data", 0)]),
        functions=[helper.make_function("local", "F", [], ["f"], [constant], [])],
    )
    files = reader.OnnxModel(memoryview(model.SerializeToString())).weight_files()
    assert files == {"main.data": 116, "branch.data": 16, "function.data": 24}


def nested(depth):
    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return graph


@pytest.mark.parametrize(
    ("graph", "limit"),
    [
        (lambda: field(1, b"") * (reader.MAX_NODES + 1), "200,000 nodes"),
        (lambda: b"\x18\x00" * 10_000_000, "500,000 fields in one message"),
        (lambda: field(1, field(3, b"n" * 70_000)), "65,536 bytes in a name"),
        (lambda: field(5, field(14, bytes(wire.MAX_FIELDS))), "5,000,000 fields"),
        (lambda: nested(2000), "100 levels of nesting"),
    ],
)
async def test_limits(graph, limit, target):
    with pytest.raises(ModelError, match=f"more than {limit}.*aioqnn's limit"):
        await prepare(model_of(graph()), target)


async def test_only_the_end_of_a_zip_is_read(target, monkeypatch):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for number in range(20):
            archive.writestr(f"{number}.onnx", bytes(1000))
    monkeypatch.setattr(zips, "MAX_DIRECTORY", 2000)
    with pytest.raises(ModelError, match=r"model files in it: 0\.onnx"):
        await prepare(data.getvalue(), target)
    monkeypatch.setattr(zips, "MAX_DIRECTORY", 500)
    with pytest.raises(ModelError, match="list of files is over the limit"):
        await prepare(data.getvalue(), target)


def test_mutated_files_raise_only_our_errors(tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name in ("dlc.metadata", "htp.cache.sm8650.0"):
            writer.writestr(name, b"")
    plain = models.matmul(tmp_path / "m", 2, rows="rows").path.read_bytes()
    rng = random.Random(0)
    for original in (wrapped(), plain, archive.getvalue()):
        for _ in range(1000):
            data = bytearray(original)
            for _ in range(rng.randint(1, 3)):
                data[rng.randrange(len(data))] = rng.choice((0, 1, 0x7F, 0xFF, rng.randrange(256)))
            parse(bytes(data))
