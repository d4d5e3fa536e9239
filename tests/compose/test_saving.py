"""Compose, save, load: the three flows, and what else a saved context is good for."""

import asyncio
import os
import threading

import numpy as np
import pytest

import aioqnn
from aioqnn import GraphError, InputError, ModelError, UnsupportedError
from aioqnn.options import HtpOptions, Options
from tests.conformance.controller import PATIENCE, until
from tests.product.processes import python
from tests.support import graphs, needs
from tests.support.needs import ROOT

X = np.linspace(-2, 2, 64, dtype=np.float32).reshape(8, 8)


def example(name, *arguments):
    done = python(ROOT / "examples" / name, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_compose_and_run(library):
    assert "as NumPy has them" in example("compose_and_run.py", library)


def test_compose_and_save_then_load_and_run_in_a_fresh_process(library, tmp_path):
    assert "saved single, batch" in example("compose_and_save.py", tmp_path / "a.bin", library)
    assert example("load_and_run.py", tmp_path / "a.bin", library).count("as NumPy has them") == 2


async def test_composing_for_a_named_chip(tmp_path):
    example("compose_and_save.py", tmp_path / "a.bin", "htp", "Snapdragon 8 Gen 3")
    info = await aioqnn.inspect(tmp_path / "a.bin")
    assert (info.soc, info.architecture) == ("SM8650", 75)


async def test_onnx_runtime_runs_our_binary(htp, tmp_path):
    from onnx import TensorProto, helper, save

    (tmp_path / "ours.bin").write_bytes(await graphs.binary(htp, graphs.matmul))
    wrapper = {"embed_mode": 0, "ep_cache_context": "ours.bin", "source": "QNN"}
    node = helper.make_node("EPContext", ["x"], ["y"], "matmul", domain="com.microsoft", **wrapper)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (8, 8)) for name in "xy")
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "wrapper", [x], [y])
    save(helper.make_model(graph, opset_imports=opsets, ir_version=9), tmp_path / "ours.onnx")
    # In a process of its own: it loads QNN globally, and a second QAIRT would then abort this one.
    script = f"""
import sys, numpy as np
from benchmarks.harness import ort_session
np.save(sys.argv[2], ort_session(sys.argv[1]).run(None, {{"x": np.float32({X.tolist()})}})[0])
"""
    done = python("-c", script, tmp_path / "ours.onnx", tmp_path / "y.npy", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), X @ graphs.WEIGHTS, atol=2e-2)


async def test_only_the_chosen_graphs_are_loaded(backend):
    binary = await graphs.binary(backend, graphs.matmul, graphs.add, graphs.chain)
    context = await backend.load(binary, options=Options(graphs=["add"]))
    assert list(context.graphs) == ["add"]
    outputs = await context.graph().execute([1, 2, 3, 4])
    np.testing.assert_allclose(outputs["add_y"], [2, 3, 4, 5], atol=1e-2)
    with pytest.raises(InputError, match='no graph "sum"'):
        await backend.load(binary, options=Options(graphs=["sum"]))


async def test_a_context_goes_on_after_saving(backend, context):
    first = await graphs.matmul(context)
    one, outputs = await asyncio.gather(context.to_bytes(), first.execute(X))
    np.testing.assert_allclose(outputs["y"], X @ graphs.WEIGHTS, atol=2e-2)
    await graphs.add(context)
    both = await backend.load(await context.to_bytes())
    assert set(both.graphs) == {"matmul", "add"}
    assert list((await backend.load(one)).graphs) == ["matmul"]


async def test_a_loaded_context_saves_what_it_loaded_and_takes_no_more(backend, tmp_path):
    binary = await graphs.binary(backend)
    context = await backend.load(binary)
    await context.save(tmp_path / "é.bin")
    assert (tmp_path / "é.bin").read_bytes() == await context.to_bytes() == binary
    with pytest.raises(GraphError, match="create_context"):
        context.builder("more")


async def test_a_failed_save_leaves_the_old_file(htp, tmp_path, monkeypatch):
    context, path = await htp.create_context(), tmp_path / "a.bin"
    path.write_bytes(b"old")
    with pytest.raises(GraphError, match="no graph to save"):
        await context.save(path)
    await graphs.add(context)
    with pytest.raises(ModelError, match=r"missing.a\.bin: No such file"):
        await context.save(tmp_path / "missing" / "a.bin")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ModelError, match="No space left"):
        await context.save(path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"a.bin": b"old"}


@needs.linux("symbolic links")
async def test_saving_through_a_link_keeps_the_link(htp, tmp_path):
    (tmp_path / "latest.bin").symlink_to("v1.bin")
    context = await htp.create_context()
    await graphs.add(context)
    await context.save(tmp_path / "latest.bin")
    assert (tmp_path / "v1.bin").read_bytes() == await context.to_bytes()


async def test_weight_sharing_stores_common_weights_once(htp):
    weights = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
    sizes = []
    for sharing in (False, True):
        context = await htp.create_context(options=HtpOptions(weight_sharing=sharing))
        await graphs.matmul(context, "prefill", weights, rows=8)
        await graphs.matmul(context, "decode", weights, rows=4)
        sizes.append(len(await context.to_bytes()))
    assert sizes[0] - sizes[1] > weights.size  # a copy in float16 takes twice that


async def test_context_tensors_join_graphs_and_survive_a_reload(cpu):
    context = await cpu.create_context()
    hidden, weights = context.tensor("hidden", X.shape, X.dtype), context.constant("w", X)
    encoder, decoder = context.builder("encoder"), context.builder("decoder")
    encoder.node("MatMul", [encoder.input("x", X.shape, X.dtype), weights], hidden)
    decoder.node("ElementWiseAdd", ["hidden", "w"], decoder.output("y", X.shape, X.dtype))
    await decoder.finalize()
    await encoder.finalize()
    for holder in (context, await cpu.load(await context.to_bytes())):
        assert (
            holder.graph("encoder").outputs == holder.graph("decoder").inputs == {"hidden": hidden}
        )
        outputs = await holder.graph("decoder").execute(await holder.graph("encoder").execute(X))
        np.testing.assert_allclose(outputs["y"], X @ X + X, atol=1e-4)


async def test_mistakes_with_context_tensors(cpu):
    context = await cpu.create_context()
    state = context.tensor("state", 4, np.float32)
    builder = context.builder("g")
    with pytest.raises(GraphError, match="taken by a tensor of the context"):
        builder.input("state", 4, np.float32)
    with pytest.raises(GraphError, match="which this graph takes as an input"):
        builder.node("Relu", state, state)

    x, y = builder.input("x", 4, np.float32), builder.output("y", 4, np.float32)
    builder.node("Relu", x, between := builder.tensor("between", 4, np.float32))
    builder.node("Reshape", between, state)
    with pytest.raises(GraphError, match='context tensor "state", which this graph writes'):
        builder.node("ElementWiseNeg", state, y)
    builder.node("ElementWiseNeg", between, y)
    outputs = await (await builder.finalize()).execute([-1, 0, 1, 2])
    assert (outputs["state"].tolist(), outputs["y"].tolist()) == ([0, 0, 1, 2], [0, 0, -1, -2])


async def test_the_htp_has_no_context_tensors(htp):
    with pytest.raises(UnsupportedError, match="HTP backend has no context tensors"):
        (await htp.create_context()).tensor("state", 4, np.float32)


async def test_the_older_htp_composes_too():
    async with aioqnn.Backend(needs.old_sdk() / "libQnnHtp.so") as backend:
        graph = (await backend.load(await graphs.binary(backend))).graph()
        np.testing.assert_allclose((await graph.execute(X))["y"], X @ graphs.WEIGHTS, atol=2e-2)


@pytest.mark.parametrize("architecture", [69, 73, 75, 79, 81, 85])
async def test_a_binary_is_for_the_architecture_that_was_asked_for(architecture):
    async with aioqnn.Backend(options=HtpOptions(architecture=architecture)) as backend:
        info = await aioqnn.inspect(await graphs.binary(backend, graphs.add))
        assert (info.architecture, info.soc) == (architecture, backend.info.soc)


async def test_an_architecture_that_qnn_would_ignore():
    with pytest.raises(InputError, match="has architecture 69"):
        await aioqnn.Backend(soc="SM8450", options=HtpOptions(architecture=81)).__aenter__()


@needs.linux("file modes")
async def test_a_loaded_context_saves_over_its_own_file_which_stays_private(htp, tmp_path):
    (path := tmp_path / "model.bin").write_bytes(binary := await graphs.binary(htp))
    path.chmod(0o600)
    context = await htp.load(path)
    await context.save(path)
    assert (path.read_bytes(), await context.to_bytes()) == (binary, binary)
    assert path.stat().st_mode & 0o777 == 0o600


async def test_a_cancelled_save_never_lands(htp, tmp_path, monkeypatch):
    def stall(descriptor):
        monkeypatch.undo()
        stalled.set()
        go_on.wait(PATIENCE)

    binaries = [await graphs.binary(htp, compose) for compose in (graphs.add, graphs.matmul)]
    old, new = [await htp.load(binary) for binary in binaries]
    path, stalled, go_on = tmp_path / "model.bin", threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", stall)
    task = asyncio.create_task(old.save(path))
    await until(stalled.is_set)
    task.cancel()
    await new.save(path)
    go_on.set()
    await until(lambda: os.listdir(tmp_path) == ["model.bin"])
    assert path.read_bytes() == binaries[1]
