import pytest

import aioqnn
from tests.support import models
from tests.support.needs import old_sdk


@pytest.fixture(params=["c", "python"])
def dispatcher(request, monkeypatch):
    monkeypatch.setenv("AIOQNN_DISPATCH", request.param)
    return request.param


@pytest.fixture(params=["htp", "htp-2.47", "cpu-2.47"])
def library(request):
    """Each real backend that runs on x86."""
    if request.param == "htp":
        return "htp"
    return old_sdk() / f"libQnn{request.param[:3].title()}.so"


@pytest.fixture
async def htp():
    async with aioqnn.Backend() as backend:
        yield backend


@pytest.fixture(scope="session")
def matmul(tmp_path_factory):
    return models.matmul(tmp_path_factory.mktemp("models") / "matmul.onnx")
