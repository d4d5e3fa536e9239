import asyncio
import shutil
import threading

import numpy as np
import pytest

import aioqnn
from aioqnn._execute import checked
from aioqnn._runtime.cpu_copy import CpuCopy
from aioqnn._subprocess import run as child
from tests.profile.conftest import telemetry  # noqa: F401
from tests.support.compiling import cache_folder, scratch  # noqa: F401
from tests.support.models import build, node

WIDTH = 16


def squaring(path, rows=1):
    """Right on the NPU for inputs near 1. Near 1,000 its squares leave float16's range."""
    nodes = [
        node("MatMul", "x w", "mixed", "mix"),
        node("Mul", "mixed mixed", "squares", "square"),
        node("Mul", "squares small", "y", "shrink"),
    ]
    w = (np.random.default_rng(0).integers(1, 9, (WIDTH, WIDTH)) / 64).astype(np.float32)
    tensor = ("float32", [rows, WIDTH])
    return build(path, nodes, {"x": tensor}, {"y": tensor}, {"w": w, "small": np.float32(1 / 64)})


def values(scale=1.0, rows=1, seed=0):
    """Their peak is between half of `scale` and `scale`."""
    return (np.random.default_rng(seed).uniform(0.6, 0.9, (rows, WIDTH)) * scale).astype(np.float32)


@pytest.fixture(scope="package")
def _squares(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squares")
    model = squaring(folder / "squares.onnx")

    async def compile_it():
        async with aioqnn.open_graph(model):
            pass

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIOQNN_CACHE_DIR", str(folder / "cache"))
        asyncio.run(compile_it())
    return model, folder / "cache"


@pytest.fixture
def squares(_squares, cache_folder):  # noqa: F811
    """`squaring`, in a cache that has it compiled and has seen no real call."""
    shutil.copytree(_squares[1], cache_folder)
    return _squares[0]


@pytest.fixture
def children(monkeypatch):
    """What each child process was started to do."""
    started, run = [], child.run
    monkeypatch.setattr(child, "run", lambda *a, **k: started.append(a[1]) or run(*a, **k))
    return started


@pytest.fixture
def comparisons(monkeypatch):
    """The inputs of each call that was compared with the CPU."""
    compared, compare = [], checked.compare
    monkeypatch.setattr(checked, "compare", lambda *a: compared.append(a[2]) or compare(*a))
    return compared


class Gate:
    """While it is shut, a run of the CPU's copy waits at its start."""

    def __init__(self):
        self.open, self.reached = threading.Event(), threading.Event()


@pytest.fixture
def slow_cpu(monkeypatch):
    gate, run = Gate(), CpuCopy.run

    def waiting(self, inputs):
        gate.reached.set()
        gate.open.wait(30)
        return run(self, inputs)

    monkeypatch.setattr(CpuCopy, "run", waiting)
    yield gate
    gate.open.set()


def ran_on(outputs):
    return {part.backend for part in outputs.parts}


def assert_right(outputs, model, inputs, where=None):
    inputs = inputs if isinstance(inputs, dict) else {"x": inputs}
    for name, expected in model.reference(inputs).items():
        assert outputs[name].shape == expected.shape
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(outputs[name], expected, atol=0.02 * scale + 1e-6, err_msg=name)
    assert where is None or ran_on(outputs) == {where}
