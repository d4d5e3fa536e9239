"""Backends, contexts and `open_graph`, on Qualcomm's libraries."""

import asyncio
import logging
import threading
from functools import partial

import numpy as np
import pytest

import aioqnn
from aioqnn._qnn.library import Table
from tests.support import graphs, models
from tests.support.needs import old_sdk

X = np.arange(64, dtype=np.float32).reshape(8, 8) / 8


def assert_product(outputs, x, model):
    np.testing.assert_allclose(outputs["y"], x @ model.weights["w"], rtol=2e-3, atol=2e-2)


async def test_64_calls_each_get_their_own_result_and_profile(library, dispatcher, matmul):
    async with aioqnn.Backend(library, profile="detailed") as backend:
        assert backend.info.dispatcher == dispatcher
        graph = (await backend.load(matmul.path)).graph()
        inputs = [np.roll(X, index) for index in range(64)]
        levels = [(None, "basic", "off")[index % 3] for index in range(64)]
        results = await asyncio.gather(
            *(graph.execute(x, profile=level) for x, level in zip(inputs, levels, strict=True))
        )
    for x, level, outputs in zip(inputs, levels, results, strict=True):
        assert_product(outputs, x, matmul)
        assert (outputs.profile is None) == (level == "off")
        if level != "off":
            assert ("matmul" in [op.name for op in outputs.profile.ops]) == (level is None)
    assert len({repr(outputs.profile.events) for outputs in results[::3]}) > 1
    assert backend.statistics().completed == 64


async def test_two_models_run_at_once(library, matmul, tmp_path):
    built = [matmul, models.matmul(tmp_path / "other.onnx", seed=1)]
    async with aioqnn.Backend(library) as backend:
        composed = await graphs.binary(
            backend, partial(graphs.matmul, weights=built[1].weights["w"])
        )
        contexts = await asyncio.gather(backend.load(matmul.path), backend.load(composed))
        calls = [context.graph().execute(X) for context in contexts * 64]
        for outputs, model in zip(await asyncio.gather(*calls), built * 64, strict=True):
            assert_product(outputs, X, model)


async def test_what_the_emulator_says_of_itself(htp):
    assert (htp.info.name, htp.info.soc, htp.info.emulated) == ("htp", "SC8380XP", True)
    assert htp.info.sdk_version.startswith("v2.")
    # It advertises signals, and cannot make one.
    found = htp.capabilities
    assert (found.abort, found.timeout, found.execute_async) == (False, False, False)
    assert found.profiling and found.batch_multiples


async def test_backends_that_follow_each_other_may_have_different_socs():
    exact = {}  # the first computes in float32, and later chips in float16
    for soc in ("SM8350", "SM8750", "SM8350", None):
        async with aioqnn.Backend(soc=soc) as backend:
            graph = await graphs.matmul(await backend.create_context())
            found = (await graph.execute(np.eye(8)))["y"]
            exact[soc] = np.allclose(found, graphs.WEIGHTS, rtol=0, atol=1e-6)
    assert exact == {"SM8350": True, "SM8750": False, None: False}


async def test_two_backends_may_not_disagree_on_the_soc(htp):
    with pytest.raises(aioqnn.InputError, match=r"SC8380XP.*cannot change to SM8650"):
        await aioqnn.Backend(soc="SM8650").__aenter__()
    with pytest.raises(aioqnn.InputError, match="Leave soc= out"):
        await aioqnn.Backend(old_sdk() / "libQnnCpu.so", soc=60).__aenter__()


@pytest.mark.parametrize(
    "arguments",
    [{"lanes": 0}, {"lanes": 1.5}, {"max_pending": -1}, {"profile": True}, {"tracing": True}],
)
def test_bad_settings(arguments):
    with pytest.raises(aioqnn.InputError, match=f"{next(iter(arguments))} is"):
        aioqnn.Backend(**arguments)


@pytest.mark.parametrize(
    "options",
    [{"priority": "urgent"}, {"profile": "all"}, {"timeout": "1"}, {"cancel": asyncio.Event()}],
)
async def test_bad_options_of_a_call(htp, matmul, options):
    graph = (await htp.load(matmul.path)).graph()
    with pytest.raises(aioqnn.InputError, match=f"{next(iter(options))} is"):
        await graph.execute(X, **options)


async def test_the_environment_chooses_the_profile_level(monkeypatch, matmul):
    monkeypatch.setenv("AIOQNN_PROFILE", "Detailed")
    async with aioqnn.open_graph(matmul.path) as graph:
        assert (await graph.execute(X)).profile.ops
    async with aioqnn.open_graph(matmul.path, profile="off") as graph:
        assert (await graph.execute(X)).profile is None


async def test_a_backend_that_is_not_open():
    with pytest.raises(aioqnn.ClosedError, match="async with"):
        await aioqnn.Backend().load("model.onnx")


async def test_graphs_from_open_graph_share_a_backend_until_the_last_closes(matmul):
    async def use(opened, finish):
        async with aioqnn.open_graph(matmul.path) as graph:
            opened.set_result(graph)
            await finish.wait()

    opened = [asyncio.Future(), asyncio.Future()]
    finish = [asyncio.Event(), asyncio.Event()]
    tasks = [asyncio.create_task(use(*pair)) for pair in zip(opened, finish, strict=True)]
    first, second = await asyncio.gather(*opened)
    assert first._engine is second._engine
    finish[0].set()
    await tasks[0]
    with pytest.raises(aioqnn.ClosedError):
        await first.execute(X)
    assert_product(await second.execute(X), X, matmul)
    finish[1].set()
    await tasks[1]
    assert second._engine.closed


async def test_a_failure_has_the_code_the_cause_and_the_backends_log(dispatcher, tmp_path, caplog):
    model = models.build(
        tmp_path / "lookup.onnx",
        [models.node("Gather", "table index", "y")],
        {"index": (np.int32, (1,))},
        {"y": (np.float32, (1, 4))},
        {"table": np.eye(4, dtype=np.float32)},
    )
    async with aioqnn.open_graph(model.path) as graph:
        async with aioqnn.Backend():
            pass  # closing another backend must not take the log with it
        with pytest.raises(aioqnn.ExecutionError, match=r"run lookup.*ERROR_GENERAL") as caught:
            await graph.execute(np.array([1000], np.int32))
        assert (await graph.execute(np.array([2], np.int32)))["y"].round().tolist() == [
            [0, 0, 1, 0]
        ]
    assert caught.value.code == 1100
    logged = [record.message for record in caplog.records if record.levelno == logging.ERROR]
    assert caught.value.log
    for line in caught.value.log:
        assert line in logged and line in str(caught.value) and "%" not in line


async def test_no_native_call_is_made_on_the_loops_thread(monkeypatch, matmul):
    monkeypatch.setenv("AIOQNN_DISPATCH", "python")  # whose execute also goes through the table
    threads, status = {}, Table.status

    def spy(table, name, *args):
        threads.setdefault(threading.get_ident(), set()).add(name)
        return status(table, name, *args)

    monkeypatch.setattr(Table, "status", spy)
    async with aioqnn.open_graph(matmul.path, profile="detailed") as graph:
        assert (await graph.execute(X)).profile.ops
    assert threading.get_ident() not in threads
    assert {"backendCreate", "graphExecute", "contextFree"} <= set().union(*threads.values())


async def test_when_all_is_well_the_log_has_no_warnings(library, matmul, caplog):
    async with aioqnn.open_graph(matmul.path, backend=library, profile="detailed") as graph:
        await graph.execute(X)
    assert caplog.messages == []
