"""A call whose values are unlike those that have passed is compared with the CPU."""

import asyncio
import gc
import logging
import shutil

import anyio
import numpy as np
import pytest

import aioqnn
from aioqnn._execute import checked
from aioqnn._runtime import cpu_copy, machine
from aioqnn.graph import use_made_up_inputs
from tests.conformance import until
from tests.support.models import build, node

from .conftest import WIDTH, assert_right, ran_on, values

CPU, NPU = "onnxruntime", "htp"
LOUD = 4096


async def test_the_model_is_wrong_on_loud_inputs_without_the_check(squares, comparisons):
    async with aioqnn.open_graph(squares, verify=False) as graph:
        with pytest.raises(AssertionError):
            assert_right(await graph.execute(values(LOUD)), squares, values(LOUD))
    assert not comparisons


async def test_a_section_that_is_refused_leaves_the_check_on(squares):
    async with aioqnn.Backend() as backend:
        context = await backend.load(squares)
        with pytest.raises(aioqnn.ModelError, match="is empty"):
            await context.apply_section(b"")
        assert_right(await context.graph().execute(values(LOUD)), squares, values(LOUD), CPU)


async def test_a_wrong_first_call_gets_the_cpus_answer_and_mends_the_model(
    squares, children, comparisons
):
    loud, steps = values(LOUD), []
    async with aioqnn.Backend() as backend:
        context = await backend.load(squares, progress=steps.append)
        graph = context.graph()
        [first] = backend._engine.table.live
        assert_right(await graph.execute(loud), squares, loud, CPU)
        await graph.ready()
        assert "square" in {one.node for one in context.accuracy.moved}
        assert any(step.startswith("Moving") for step in steps)
        outputs = await graph.execute(loud)
        assert_right(outputs, squares, loud)
        assert outputs.parts == graph.parts
        assert "differs from the CPU's on inputs" not in str(outputs.parts)
        await graph.ready()
        await until(lambda: first.handle is None)
        del children[:], comparisons[:]
        again = (await backend.load(squares)).graph()
        assert_right(await again.execute(loud), squares, loud)
        assert (children, comparisons, again.parts) == ([], [], graph.parts)


@pytest.mark.parametrize(("junk", "at"), [(LOUD, 3), (np.nan, 0), (1e30, 50)])
async def test_one_call_of_junk_leaves_the_others_on_the_npu(squares, children, caplog, junk, at):
    async with aioqnn.open_graph(squares) as graph:
        for number in range(101):
            x = values(junk if number == at else 1, seed=number)
            assert_right(await graph.execute(x), squares, x, CPU if number == at else NPU)
        await graph.ready()
    assert not children
    assert [one.levelno for one in caplog.records if one.name == "aioqnn.accuracy"] == [
        logging.WARNING
    ]


@pytest.mark.parametrize("rows", [1, 1300])  # a large input is measured in another way
async def test_junk_that_looks_like_a_mask_is_compared(squares, rows):
    junk = values(rows=rows)
    junk[-1, 3] = -2e9
    async with aioqnn.open_graph(squares) as graph:
        assert_right(await graph.execute(values()), squares, values(), NPU)
        for _ in range(2):
            outputs = await graph.execute(junk)
            assert_right({"y": outputs["y"][-1:]}, squares, junk[-1:])
            assert ran_on(outputs) == {CPU}
        assert_right(await graph.execute(values()), squares, values(), NPU)


async def test_a_mask_that_has_passed_is_left_out_of_the_range(tmp_path, comparisons, monkeypatch):
    monkeypatch.setattr(checked, "LAST_SAMPLED_CALL", 0)
    nodes = [node("Add", "x mask", "masked"), node("Softmax", "masked", "y")]
    tensor = ("float32", [1, 16])
    model = build(tmp_path / "m.onnx", nodes, {"x": tensor, "mask": tensor}, {"y": tensor})

    def masked(value, at):
        return {"x": values(), "mask": np.float32([np.where(np.arange(16) < at, 0, value)])}

    calls = [masked(value, at) for value in (-1e9, -3e38, -np.inf) for at in (4, 9)]
    for _ in range(2):  # the second load reads the history
        async with aioqnn.open_graph(model) as graph:
            results = await asyncio.gather(*map(graph.execute, calls))
        for outputs, inputs in zip(results, calls, strict=True):
            assert_right(outputs, model, inputs, NPU)
        assert len(comparisons) == 1


async def test_a_model_is_mended_once_most_calls_fail(squares, children):
    async with aioqnn.open_graph(squares) as graph:
        await graph.execute(values())
        for count in range(1, 18):
            assert not children, count
            assert_right(await graph.execute(values(LOUD)), squares, values(LOUD), CPU)
            await graph.ready()
        assert len(children) == 1


async def test_calls_are_compared_at_new_ranges_and_powers_of_two_and_only_once(
    squares, comparisons
):
    async with aioqnn.open_graph(squares) as graph:
        for number in range(1, 301):
            await graph.execute(values(seed=number))
        await graph.ready()
        compared = [its[0]["x"].tobytes() for its in comparisons]
        assert compared == [values(seed=2**power).tobytes() for power in range(9)]
        for scale, is_new in [(0, 1), (0, 0), (1 / 4, 0), (4, 1), (2, 0)]:
            del comparisons[:]
            assert_right(await graph.execute(values(scale)), squares, values(scale), NPU)
            assert len(comparisons) == is_new, scale
    async with aioqnn.open_graph(squares) as graph:
        for scale in (1, 4, 0):
            await graph.execute(values(scale))
        await graph.ready()
        assert not comparisons
        assert graph._jit.cpu.session is None


async def test_calls_that_start_together_share_one_comparison(squares, comparisons):
    async with aioqnn.open_graph(squares) as graph:
        results = await asyncio.gather(*(graph.execute(values(seed=n)) for n in range(7)))
        await graph.ready()
    for seed, outputs in enumerate(results):
        assert_right(outputs, squares, values(seed=seed), NPU)
    assert len(comparisons) == 3  # calls 1, 2 and 4


async def test_a_fault_inside_the_range_is_found_in_the_background(squares, monkeypatch, caplog):
    monkeypatch.setattr("aioqnn._execute.recompiling.Recompiler.start", lambda *_, **__: None)
    async with aioqnn.open_graph(squares) as graph:
        await graph.execute(values())
        graph._runner._version.ranges.note_pass([LOUD * 0.75])
        await graph.execute(values(LOUD))
        await graph.ready()
        assert "has already returned" in caplog.text
        assert_right(await graph.execute(values(LOUD)), squares, values(LOUD), CPU)
        assert_right(await graph.execute(values(LOUD / 2)), squares, values(LOUD / 2), CPU)
        assert_right(await graph.execute(values()), squares, values(), NPU)


async def test_a_call_that_the_cpu_answers_is_like_any_other(squares, telemetry):
    loud, batch = values(LOUD), np.concatenate([values(), values(LOUD), values(seed=1)])
    async with aioqnn.Backend(tracing=telemetry.tracing()) as backend:
        graph = (await backend.load(squares)).graph()
        await graph.execute(values())
        both = loud.copy()  # the comparison must not read what the NPU wrote over the input
        outputs = await graph.execute(both, out=both, profile="detailed")
        assert outputs["y"] is both
        assert_right(outputs, squares, loud, CPU)
        assert [op.name for op in outputs.profile.ops] == ["mix", "square", "shrink"]
        for given in (loud.tolist(), {"x": loud.astype(np.float64)}, np.asfortranarray(loud)):
            assert_right(await graph.execute(given, raw=True), squares, loud, CPU)
        shared, target = [await backend.shared_array(loud.shape, "f") for _ in range(2)]
        for x, where in [(values(), NPU), (loud, CPU)]:
            shared[...] = x
            assert (await graph.execute(shared, out=target, priority="high"))["y"] is target
            assert_right({"y": target}, squares, x)
            assert ran_on(await graph.execute(shared)) == {where}
        rows = (await graph.execute(batch))["y"]
        for row, x in zip(rows, batch, strict=True):
            assert_right({"y": row[None]}, squares, x[None])
        async with graph.stream([loud, values(), loud]) as results:
            assert [ran_on(one) async for one in results] == [{CPU}, {NPU}, {CPU}]
        with pytest.raises(aioqnn.InputError, match="needs shape"):
            await graph.execute(loud[:, :3])
        with pytest.raises(aioqnn.InputError, match=r'out\["y"\]'):
            await graph.execute(loud, out=np.empty(3))
        assert backend.statistics().models["squares"].host_time > 0
    names = [span.name for span in telemetry.spans]
    assert "qnn.compare squares" in names
    assert "part 0 (onnxruntime)" in names


async def test_without_the_fallback_a_wrong_call_raises(squares):
    async with aioqnn.open_graph(squares, fallback=None) as graph:
        for _ in range(2):
            with pytest.raises(aioqnn.ModelError, match=r'differ from the CPU.*fallback="cpu"'):
                await graph.execute(values(LOUD))
            assert_right(await graph.execute(values()), squares, values(), NPU)


async def test_only_the_first_call_outlasts_its_timeout(squares, slow_cpu, comparisons):
    async with aioqnn.open_graph(squares) as graph:
        first = asyncio.ensure_future(graph.execute(values(), timeout=0.5))
        await until(slow_cpu.reached.is_set)
        await anyio.sleep(0.55)
        slow_cpu.open.set()
        assert_right(await first, squares, values(), NPU)
        slow_cpu.open.clear()
        x = values(8)
        with pytest.raises(aioqnn.TimedOutError):
            await graph.execute(x, timeout=0.2)
        x[:] = np.nan  # the check goes on with a copy
        assert_right(await graph.execute(values()), squares, values(), NPU)  # it holds no lane
        slow_cpu.open.set()
        await graph.ready()
        del comparisons[:]
        graph._jit.history.next_sampled = 512
        assert_right(await graph.execute(values(8)), squares, values(8), NPU)
        assert not comparisons


@pytest.mark.parametrize("how", ["token", "task", "close"])
async def test_the_wait_for_a_comparison_ends_at_once(squares, slow_cpu, how):
    async with aioqnn.open_graph(squares) as graph:
        token = aioqnn.CancelToken()
        call = asyncio.ensure_future(graph.execute(values(), cancel=token))
        await until(slow_cpu.reached.is_set)
        {"token": token.cancel, "task": call.cancel}.get(how, lambda: None)()
        if how == "close":
            await graph.aclose()
        error = {"token": aioqnn.AbortedError, "task": asyncio.CancelledError}
        with pytest.raises(error.get(how, aioqnn.ClosedError)):
            await call
        slow_cpu.open.set()


async def test_made_up_inputs_never_count(squares, comparisons):
    async with aioqnn.open_graph(squares) as graph:
        use_made_up_inputs(graph)
        for _ in range(3):
            await graph.execute(values())
        assert not comparisons
    async with aioqnn.open_graph(squares) as graph:
        await graph.execute(values())
        assert len(comparisons) == 1


async def test_inputs_to_verify_with_count_as_real_calls(squares, comparisons):
    async with aioqnn.open_graph(squares, verify={"x": values(4)}) as graph:
        assert_right(await graph.execute(values(4, seed=1)), squares, values(4, seed=1), NPU)
        assert not comparisons


async def test_the_cpus_copy_is_dropped_when_idle_and_outlives_its_file(
    squares, tmp_path, scratch, monkeypatch
):
    monkeypatch.setattr("aioqnn._execute.comparison.AFTER_COMPARING", 0)
    monkeypatch.setattr(cpu_copy, "AFTER_COMPARING", 0)
    monkeypatch.setattr("aioqnn._prepare.original._SMALL_FILE", 0)
    monkeypatch.setattr(cpu_copy, "_LONG_TO_PARSE", 0)
    copy = shutil.copy(squares, tmp_path / "copy.onnx")
    async with aioqnn.open_graph(copy) as graph:
        copy.unlink()
        for scale in (1, 8):
            assert_right(await graph.execute(values(scale)), squares, values(scale), NPU)
            await until(lambda: graph._jit.cpu.session is None)
            assert not any(scratch.iterdir())


async def test_only_checked_calls_go_on_after_the_file_is_written_over(
    squares, tmp_path, monkeypatch
):
    monkeypatch.setattr("aioqnn._prepare.original._SMALL_FILE", 0)
    copy = shutil.copy(squares, tmp_path / "copy.onnx")
    async with aioqnn.open_graph(copy) as graph:
        for scale, where in [(1, NPU), (LOUD, CPU)]:
            assert_right(await graph.execute(values(scale)), squares, values(scale), where)
        await graph.ready()
        copy.write_bytes(b"another model")
        graph._jit.cpu.keep_for(0, at_most=True)
        await until(lambda: graph._jit.cpu.session is None)
        for scale in (8, LOUD, 16, 1e-4):
            with pytest.raises(aioqnn.ModelError, match=r"(?s)written over.*again.*verify=False"):
                await graph.execute(values(scale))
            assert_right(await graph.execute(values()), squares, values(), NPU)
        await graph.ready()


async def test_a_copy_that_would_not_fit_is_refused_at_the_load(squares, monkeypatch):
    monkeypatch.setattr(machine, "total_memory", lambda: 2 * squares.path.stat().st_size)
    async with aioqnn.Backend() as backend:
        with pytest.raises(aioqnn.ModelError, match=r"aioqnn compile.*real inputs.*verify=False"):
            await backend.load(squares)
        await backend.load(squares, verify=False)


async def test_dropping_the_graph_ends_its_compile(squares, scratch):
    async with aioqnn.Backend() as backend:
        graph = (await backend.load(squares)).graph()
        await graph.execute(values(LOUD))
        jit, report = graph._jit, graph._jit.accuracy
        await until(lambda: any(scratch.iterdir()))
        del graph
        gc.collect()
        await until(lambda: not any(scratch.iterdir()) and not backend._engine.table.live)
        assert jit.accuracy is report  # the load's: no later compile has finished


async def test_an_index_that_rounding_tips_is_no_fault(tmp_path):
    """Two scores that float16 cannot tell apart. The compiler's check sees them, and clears it."""
    nodes = [node("MatMul", "x w", "scores"), node("ArgMax", "scores", "best", axis=1)]
    inputs, outputs = {"x": ("float32", [1, WIDTH])}, {"best": ("int64", [1, 1])}
    model = build(tmp_path / "best.onnx", nodes, inputs, outputs, {"w": np.eye(WIDTH, dtype="f")})
    x = values()
    x[0, 3], x[0, 9] = 0.95, 0.950001
    async with aioqnn.open_graph(model) as graph:
        stored = graph.outputs["best"].storage_dtype
        outputs = await graph.execute(x, raw=True)
        assert (outputs["best"].item(), outputs["best"].dtype, ran_on(outputs)) == (
            9,
            stored,
            {CPU},
        )
        await graph.ready()
        for takes_raw in (True, False):  # False is as after a mend that changed what it stores
            graph._runner._version.takes_raw = takes_raw
            outputs = await graph.execute(x, raw=True)
            assert (outputs["best"].dtype, ran_on(outputs)) == (stored, {NPU})


def test_it_works_under_trio(squares):
    async def main():
        async with aioqnn.open_graph(squares) as graph:
            assert_right(await graph.execute(values()), squares, values(), NPU)
            assert_right(await graph.execute(values(LOUD)), squares, values(LOUD), CPU)
            await graph.ready()

    anyio.run(main, backend="trio")
