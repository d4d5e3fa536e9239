import numpy as np
import pytest

import aioqnn
from tests.cli.conftest import aioqnn as command  # noqa: F401
from tests.conformance.fixtures import conformance  # noqa: F401
from tests.profile.conftest import telemetry  # noqa: F401
from tests.support.models import build, node

#: Every test that loads `encoder` so shares its two compiles.
DIMS = {"batch": 1, "length": [8, 4]}
PAD = {"ids": 3}


@pytest.fixture(scope="package")
def encoder(tmp_path_factory):
    """Its outputs' axes are misnamed. "seen" counts the ids that are not its padding, 3."""
    nodes = [
        node("Gather", "table ids", "tokens"),
        node("Transpose", "tokens", "columns", perm=[0, 2, 1]),
        node("Unsqueeze", "mask one", "row"),
        node("MatMul", "row tokens", "pooled"),
        node("Gather", "counted ids", "ones"),
        node("ReduceSum", "ones one", "seen"),
    ]
    weights = {
        "table": np.arange(40, dtype=np.float32).reshape(10, 4) / 8,
        "counted": (np.arange(10) != 3).astype(np.float32),
        "one": np.array([1]),
    }
    inputs = {"ids": ("int64", ["batch", "length"]), "mask": ("float32", ["batch", "length"])}
    shapes = {
        "columns": ["batch", 4, "other"],
        "pooled": ["batch", 1, "wide"],
        "seen": ["batch", 1],
    }
    outputs = {name: ("float32", shape) for name, shape in shapes.items()}
    return build(
        tmp_path_factory.mktemp("shapes") / "encoder.onnx", nodes, inputs, outputs, weights
    )


@pytest.fixture
async def graph(encoder):
    async with aioqnn.open_graph(encoder, dims=DIMS, pad=PAD) as opened:
        yield opened


def sentence(length, rows=1):
    ids = np.arange(rows * length).reshape(rows, length) % 10
    return {"ids": ids, "mask": np.ones(ids.shape, np.float32)}


def assert_same(outputs, expected):
    assert list(outputs) == list(expected)
    for name, array in expected.items():
        assert outputs[name].shape == array.shape, name
        assert outputs[name].flags.c_contiguous
        np.testing.assert_allclose(outputs[name], array, rtol=5e-3, atol=5e-3, err_msg=name)
