"""A command's report never waits for the export of its spans."""

import importlib
import json
from contextlib import contextmanager

import numpy as np
import pytest

from tests.released.test_files import SAMPLES


@pytest.mark.parametrize("words", ["run", "bench --calls 1 -c 1", "profile --runs 1"])
def test_the_report_is_out_before_the_flush(aioqnn, monkeypatch, capsys, words):
    @contextmanager
    def exporting():
        yield False
        printed.append(capsys.readouterr().out)

    command, *options = words.split()
    printed = []
    monkeypatch.setattr(importlib.import_module(f"aioqnn.cli.{command}"), "exporting", exporting)
    if command == "run":
        np.save("x.npy", np.ones((8, 8), np.float32))
        options = ["x=x.npy"]
    outcome = aioqnn(command, SAMPLES / "external.onnx", *options, "--json")
    assert (outcome.status, outcome.out) == (0, "")
    assert json.loads(*printed)
