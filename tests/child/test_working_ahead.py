"""Work that a child starts early on another thread saves time, and changes no verdict."""

import os
import threading

import anyio
import numpy as np
import pytest

import aioqnn
from aioqnn._runtime.cpu_copy import CpuCopy
from aioqnn._subprocess.journal import Journal
from aioqnn._subprocess.messages.spec import RAN_ON_CPU
from tests.support import models


def early_or_in_turn(journal, work):
    """In a child: the result of `work`, and whether it came from the other thread."""
    early = journal.start_ahead(lambda own: own.attempt("only", work))()
    return early or journal.step("only", work), bool(early)


def fine(_):
    return "done"


def crashes(_):
    os.abort()


def crashes_only_early(_):
    return "done" if threading.current_thread() is threading.main_thread() else os.abort()


def raises(_):
    raise ValueError("bad")


@pytest.mark.parametrize(
    ("work", "expected", "was_early"),
    [
        (fine, "done", True),
        (crashes_only_early, "done", False),
        (crashes, "crash", False),
        (raises, "untried", False),
    ],
)
def test_what_fails_early_is_done_again_in_its_turn(tmp_path, work, expected, was_early):
    result, early = Journal(tmp_path, may_work_ahead=True).run("work", early_or_in_turn, work)
    assert (getattr(result, "kind", result), early) == (expected, was_early)


@pytest.mark.skipif(os.cpu_count() == 1, reason="nothing is done early on one processor")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_cpu_is_ready_before_the_first_call(tmp_path, monkeypatch, anyio_backend):
    model, steps, opened = models.matmul(tmp_path / "m.onnx", 512, rows=1), [], threading.Event()
    open_now = CpuCopy.open
    monkeypatch.setattr(CpuCopy, "open", lambda *a, **k: (open_now(*a, **k), opened.set()))
    async with aioqnn.Backend() as backend:
        context = await backend.load(model, progress=steps.append)
        assert RAN_ON_CPU in steps and context.accuracy.ok
        assert await anyio.to_thread.run_sync(opened.wait, 30)
        x = np.eye(2, 512, dtype="f4")  # two rows run only if they were found to be independent
        outputs = await context.graph().execute(x)
    assert [part.backend for part in outputs.parts] == ["htp"]
    np.testing.assert_allclose(outputs["y"], model.weights["w"][:2], atol=1e-3)
