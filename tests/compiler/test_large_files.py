"""A large model's weights stay in its file while it is compiled and checked."""

import os

import numpy as np
import pytest

from aioqnn._compiler import simplify
from aioqnn._compiler.graph.cpu import CpuModel
from aioqnn._formats.onnx.reader import reading
from aioqnn._model.source import Source
from tests.support import models


@pytest.mark.parametrize(
    "link, stays",
    [(None, True), (os.symlink, True), (os.link, False)],
    ids=["file", "link", "hard"],
)
def test_weights_are_read_from_the_models_own_file(tmp_path, monkeypatch, link, stays):
    monkeypatch.setattr(simplify, "_LARGE_MODEL", 0)
    model = models.mlp(path := tmp_path / "m.onnx", layers=2)
    if link:
        (tmp_path / "other").mkdir()
        link(path, path := tmp_path / "other" / "link.onnx")
    source = Source.of_file(path)
    with source.open() as view, reading(view, "m") as read:
        ready = simplify.prepared(source, read, {}, "htp")
    assert (ready.proto.ByteSize() < source.size / 10) == stays
    inputs = model.sample()
    for name, actual in CpuModel(ready.proto, ready.folder).run(inputs).items():
        np.testing.assert_allclose(actual, model.reference(inputs)[name], atol=1e-5)
