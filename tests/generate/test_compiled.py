"""A language model's folder from ``aioqnn compile``, against the CPU on the export as it is."""

from pathlib import Path
from unittest import mock

import anyio
import pytest

import aioqnn
from aioqnn.cli.app import invoke

from . import exports
from .test_exports import follows_the_cpu

#: Written in version 1 of the format, as the test below writes its own. Never write it again.
SAMPLE = Path(__file__).parent.parent / "released" / "samples" / "language-model.zip"


def test_it_needs_neither_its_source_nor_a_compiler(tmp_path):
    source, folder = exports.write(tmp_path, external=True), tmp_path / "shipped"
    assert invoke(["compile", str(source), "--context-length", "64", "-o", str(folder)]) == 0

    async def run(given):
        async with aioqnn.open_generator(given) as model:
            assert (model.context_length, model.stop_tokens) == (64, {46, 47})
            await follows_the_cpu(model, source, [20, 1, 1, -5, 30, 1])

    with mock.patch("subprocess.Popen", side_effect=AssertionError("it started a child")):
        anyio.run(run, folder)
        anyio.run(run, SAMPLE)
    with pytest.raises(aioqnn.InputError, match="compiled for at most 64"):
        anyio.run(lambda: _open(folder, context_length=65))
    (folder / "aioqnn_tables.npz").write_bytes(b"")
    with pytest.raises(aioqnn.ModelError, match="Copy the whole folder again"):
        anyio.run(_open, folder)


async def _open(folder, **options):
    async with aioqnn.open_generator(folder, **options):
        pass
