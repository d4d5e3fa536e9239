"""A model of parts takes and gives arrays as any graph does."""

import sys
import weakref

import numpy as np
import pytest
from onnx import helper, numpy_helper

import aioqnn
from aioqnn._runtime.host import HostSession
from tests.support import graphs
from tests.support.split import SHAPE, host, host_part, load, npu, port, split

from .conftest import check, inputs


async def test_it_gives_its_outputs_in_order_and_streams(htp, mixed):
    graph = (await load(htp, mixed)).graph()
    assert (graph.name, list(graph.inputs)) == ("split", ["x", "z"])
    assert graph.parts[1:3] == (
        aioqnn.Part("htp", ("b", "c")),
        aioqnn.Part("onnxruntime", ("d", "e"), "the test put it there"),
    )
    async with graph.stream(map(inputs, range(6))) as results:
        kept = [outputs async for outputs in results]
    for seed, outputs in enumerate(kept):
        assert list(outputs) == ["y", "c", "d"]
        check(outputs, inputs(seed))
    [model], timeline = htp.statistics().models.values(), htp.timeline()
    assert htp.statistics().completed == model.completed == len(timeline) == 6
    assert all(0 < call.host_time < call.ended - call.started for call in timeline)
    assert model.host_time == pytest.approx(sum(call.host_time for call in timeline))
    assert model.busy_time > 0


async def test_an_ordinary_graph_has_one_part(htp):
    graph = await graphs.matmul(await htp.create_context())
    assert graph.parts == (aioqnn.Part("htp", ("product",)),)


async def test_out_is_written_by_the_npu_and_for_the_host(htp, mixed):
    graph = (await load(htp, mixed)).graph()
    out = {name: np.empty(SHAPE, np.float32) for name in "yd"}
    out["c"] = np.empty(SHAPE[::-1], np.float32).T
    outputs = await graph.execute(inputs(), out=out)
    assert all(outputs[name] is out[name] for name in out)
    check(out, inputs())
    given = inputs()
    check(await graph.execute(given, out={"c": given["x"]}), inputs())  # the host reads x after c


async def test_inputs_are_checked_as_for_any_graph(htp, mixed):
    graph = (await load(htp, mixed)).graph()
    with pytest.raises(aioqnn.InputError, match='split is missing input "z"'):
        await graph.execute(inputs(names="x"))
    with pytest.raises(aioqnn.InputError, match=r"needs shape \(2, 4\)"):
        await graph.execute(inputs() | {"x": np.zeros((4, 4))})
    with pytest.raises(aioqnn.InputError, match=r'out\["y"\] of split is float64'):
        await graph.execute(inputs(), out={"y": np.empty(SHAPE)})


async def test_an_output_is_never_an_input_or_another_output(htp, mixed):
    ports = port("y"), port("again", edge="y"), port("given", edge="x")
    graph = (await load(htp, mixed._replace(outputs=ports))).graph()
    given = inputs()
    for out in (None, {"again": np.empty(SHAPE, np.float32)}, {"y": np.empty(SHAPE, np.float32)}):
        outputs = await graph.execute(given, out=out)
        check({"y": outputs["again"], "x": outputs["given"]}, given)
        assert not np.shares_memory(outputs["y"], outputs["again"])
        assert not np.shares_memory(outputs["given"], given["x"])


async def test_quantized_ports_convert_unless_raw(htp):
    model = await split([host("y = Max x x")], dtype=np.uint8)
    coded = np.dtype("f4"), np.dtype("u1"), aioqnn.Quantization(0.5, 10)
    x, y = (port(name)._replace(info=aioqnn.TensorInfo(name, SHAPE, *coded)) for name in "xy")
    graph = (await load(htp, model._replace(inputs=(x,), outputs=(y,)))).graph()
    assert (await graph.execute(np.full(SHAPE, 1.4, np.float32)))["y"].tolist() == [[1.5] * 4] * 2
    codes = (await graph.execute(np.full(SHAPE, 7, np.uint8), raw=True))["y"]
    assert (codes.dtype, codes.max()) == (np.uint8, 7)


async def test_an_outputs_shape_may_depend_on_the_data(htp, mixed):
    found = host_part([helper.make_node("NonZero", ["a"], ["at"], "find")], [port("a")], ["at"])
    outputs = port("at", (2, None), np.int64), port("a")
    model = mixed._replace(inputs=mixed.inputs[:1], outputs=outputs, parts=(mixed.parts[0], found))
    graph = (await load(htp, model)).graph()
    assert graph.outputs["at"].shape == (2, None)
    for x in (np.zeros(SHAPE, np.float32), np.eye(*SHAPE, dtype=np.float32)):
        assert (await graph.execute(x))["at"].tolist() == np.array(x.nonzero()).tolist()
    out = np.empty((2, 2), np.int64)
    assert (await graph.execute(x, out={"at": out}))["at"] is out
    assert out.tolist() == [[0, 1], [0, 1]]
    with pytest.raises(aioqnn.InputError, match=r"np.empty\(\(2, 8\), np.int64\)"):
        await graph.execute(x + 1, out={"at": out})


async def test_int64_is_whole_on_the_host_and_never_wraps_on_the_npu(htp):
    cuts = [host("a = Sub x z"), npu("y = Add a w")]
    graph = (await load(htp, await split(cuts, "x z w", dtype=np.int64))).graph()

    def given(*values):
        return {name: np.full(SHAPE, value) for name, value in zip("xzw", values, strict=True)}

    assert (await graph.execute(given(2**40 + 5, 2**40, 2)))["y"].tolist() == [[7] * 4] * 2
    with pytest.raises(aioqnn.ExecutionError, match=f'tensor "a" of split holds {2**31}, .* int32'):
        await graph.execute(given(2**31, 0, 0))
    with pytest.raises(aioqnn.InputError, match=f'input "w" of split holds {2**31}'):
        await graph.execute(given(0, 0, 2**31))


async def test_an_edge_of_another_shape_never_reaches_the_npu(htp, mixed):
    cut = helper.make_node("ReduceSum", ["x"], ["e"], "sum")
    parts = mixed.parts[0], host_part([cut], [port("x")], ["e"]), mixed.parts[3]
    graph = (await load(htp, mixed._replace(parts=parts, outputs=mixed.outputs[:1]))).graph()
    with pytest.raises(aioqnn.ExecutionError, match=r'"e" of split has shape \(1, 1\)'):
        await graph.execute(inputs())


async def test_an_edge_is_freed_after_its_last_use(htp, monkeypatch):
    cuts = [host("a = Neg x"), npu("b = Neg a"), host("c = Neg b"), host("d = Neg c")]
    graph = (await load(htp, await split([*cuts, host("y = Add d b")]))).graph()
    seen, alive, run = {}, [], HostSession.run

    def spy(self, given):
        seen.update({name: weakref.ref(array) for name, array in given.items()})
        alive.append({name for name, array in seen.items() if array() is not None} - {"x"})
        ran = run(self, given)
        seen.setdefault("a", weakref.ref(ran[0][0]))
        return ran

    monkeypatch.setattr(HostSession, "run", spy)
    await graph.execute(inputs(names="x"))
    assert alive == [set(), {"b"}, {"b", "c"}, {"b", "d"}]


async def test_the_hosts_errors_name_the_node(htp, mixed, capfd):
    table = numpy_helper.from_array(np.ones(3, np.float32), "table")
    at = port("at", (1,), np.int64)
    pick = host_part(
        [helper.make_node("Gather", ["table", "at"], ["y"], "pick")], [at], "y", [table]
    )
    model = mixed._replace(inputs=(at,), outputs=(port("y", (1,)),), parts=(pick,))
    graph = (await load(htp, model)).graph()
    with pytest.raises(aioqnn.ExecutionError, match=r'"pick" of split, on the host: .*out of data'):
        await graph.execute([3])
    assert (await graph.execute([2]))["y"] == 1
    odd = host_part([helper.make_node("Odd", ["at"], ["y"], "odd")], [at], "y")
    with pytest.raises(aioqnn.ModelError, match='cannot load node "odd" of split'):
        await load(htp, model._replace(parts=(odd,)))
    assert capfd.readouterr().err == ""


async def test_onnx_runtime_is_needed_only_for_host_parts(htp, mixed, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(aioqnn.UnsupportedError, match="pip install onnxruntime"):
        await load(htp, mixed)
    model = mixed._replace(parts=mixed.parts[:2], outputs=(port("c"),))
    check(await (await load(htp, model)).graph().execute(inputs()), inputs())


async def test_it_is_not_one_binary(htp, mixed, tmp_path):
    context = await load(htp, mixed)
    for refused in (context.to_bytes(), context.save(tmp_path / "a"), context.apply_section(b"a")):
        with pytest.raises(aioqnn.UnsupportedError, match="aioqnn compile"):
            await refused
