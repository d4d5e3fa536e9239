"""Exiting and forking with calls in flight. Each runs a program from scenarios.py."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import aioqnn
from tests.conformance.controller import PATIENCE
from tests.support import graphs, needs

from .marks import modes


def run(name, library, mode, binary, tmp_path):
    path = tmp_path / "model.bin"
    path.write_bytes(binary)
    command = [sys.executable, "-m", "tests.contract.scenarios", name, library, mode, path]
    program = subprocess.run(
        command, cwd=needs.ROOT, capture_output=True, text=True, timeout=3 * PATIENCE
    )
    assert program.returncode == 3, program.stderr
    for sign in ("Traceback", "Exception ignored", "Fatal"):
        assert sign not in program.stderr, program.stderr


@pytest.mark.parametrize(
    "name", ["exit_mid_call", "exit_hung", pytest.param("fork", marks=needs.linux("fork"))]
)
@modes("blocking", "async-signals")
@pytest.mark.repeats(dispatcher="python", mode="async-signals")
def test_on_the_conformance_backend(name, rig, mode, tmp_path):
    run(name, rig.qnn.path, mode, rig.sources[0].binary, tmp_path)


@pytest.mark.parametrize("name", ["htp", "cpu"])
@pytest.mark.repeats(dispatcher="python", name="cpu")
async def test_exit_inside_a_real_librarys_execute(name, dispatcher, tmp_path):
    library = name if name == "htp" else str(needs.cpu_backend())
    size = 96 if name == "htp" else 512
    slow = partial(graphs.matmul, weights=np.ones((size, size), np.float32), rows=size)
    async with aioqnn.Backend(library) as backend:
        binary = await graphs.binary(backend, slow)
    run("exit_mid_call", library, "", binary, tmp_path)
