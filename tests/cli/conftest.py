import json
from typing import NamedTuple

import pytest

from aioqnn.cli.app import invoke
from tests.conformance.fixtures import conformance  # noqa: F401
from tests.support import models


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def aioqnn(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in a scratch folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *words: Outcome(invoke(list(map(str, words))), *capsys.readouterr())


@pytest.fixture(scope="package")
def matmul(tmp_path_factory):
    return models.matmul(tmp_path_factory.mktemp("models") / "matmul.onnx")
