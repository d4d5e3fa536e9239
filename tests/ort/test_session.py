"""`InferenceSession` and `patch_onnxruntime`, against ONNX Runtime's own CPU session."""

import asyncio
import logging
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import InferenceSession as ImportedEarly
from opentelemetry import trace

import aioqnn
from aioqnn._ort import portal
from aioqnn.cli.app import invoke
from tests.product.processes import python
from tests.support import models, needs
from tests.support.models import node

X = np.random.default_rng(0).random((8, 8), np.float32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("ort") / "model.onnx"
    nodes = [node("MatMul", "x w", "y"), node("Relu", "y", "z")]
    weights = {"w": (np.random.default_rng(0).integers(-8, 9, (8, 8)) / 8).astype("f4")}
    tensor = np.float32, (8, 8)
    built = models.build(path, nodes, {"x": tensor}, {"z": tensor, "y": tensor}, weights)
    proto = onnx.load(path)
    onnx.helper.set_model_props(proto, {"character": "a\nb"})
    onnx.save(proto, path)
    return built


@pytest.fixture(scope="module")
def session(model):
    return aioqnn.InferenceSession(model.path, providers=["QNNExecutionProvider"])


@pytest.fixture(scope="module")
def compiled(model):
    path = model.path.with_name("compiled.onnx")
    assert not invoke(["compile", str(model.path), "-o", str(path)])
    return aioqnn.InferenceSession(path)


def calls_on_npu(session):
    return session._aioqnn_router._graph._engine.statistics().completed


def described(session):
    sides = session.get_inputs(), session.get_outputs()
    return [[(one.name, one.shape, one.type) for one in side] for side in sides]


def warnings_in(caplog):
    return [one.getMessage() for one in caplog.records if one.levelno >= logging.WARNING]


@pytest.mark.parametrize("which", ["session", "compiled"])
def test_it_describes_the_file_and_runs_it_on_the_npu(which, model, request):
    session, cpu = request.getfixturevalue(which), ImportedEarly(model.path)
    assert isinstance(session, ImportedEarly)
    assert described(session) == described(cpu)
    onnxruntime.IOBinding(session)  # as optimum always does
    before = calls_on_npu(session)
    for names, feed in (None, X), ([], X.tolist()), (["y", "y", "z"], X.T):
        results = session.run(names, {"x": feed})
        assert type(results) is list
        np.testing.assert_allclose(results, cpu.run(names, {"x": feed}), atol=0.02)
    session.ready()
    assert calls_on_npu(session) == before + 3
    assert [part.backend for part in session.parts] == ["htp"]


def test_it_has_the_files_metadata(session, model):
    assert session.get_modelmeta().custom_metadata_map == {"character": "a\nb"}
    assert session._model_path == str(model.path)


@pytest.mark.parametrize("which", ["session", "compiled"])
@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {}),
        (None, {"x": X.astype(np.float64)}),
        (None, {"x": X[:4]}),
        (None, {"x": X[None]}),
        (None, {"x": X, "other": X}),
        (["other"], {"x": X}),
    ],
)
def test_a_wrong_feed_raises_what_onnx_runtime_does(which, names, feed, model, request):
    with pytest.raises(Exception) as expected:
        ImportedEarly(model.path).run(names, feed)
    with pytest.raises(expected.type) as raised:
        request.getfixturevalue(which).run(names, feed)
    assert str(raised.value) == str(expected.value)


def test_a_missing_file_and_a_misspelt_option_are_refused(model, tmp_path):
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.NoSuchFile):
        aioqnn.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="dimz"):
        aioqnn.InferenceSession(model.path, dimz={})


async def test_threads_and_a_running_loop_share_it(session, model):
    def run(scale):
        return session.run(["y"], {"x": X * scale})[0]

    scales = [1 + at / 64 for at in range(32)]
    with ThreadPoolExecutor(8) as pool:
        results = [*pool.map(run, scales)]
    np.testing.assert_allclose(results, [X * one @ model.weights["w"] for one in scales], atol=0.03)
    np.testing.assert_array_equal(run(1.0), results[0])  # which blocks this loop, and returns


def test_run_async_calls_back(session):
    answers = queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *answer: answers.put(answer), "mine")
    results, data, error = answers.get(timeout=60)
    np.testing.assert_array_equal(results, session.run(["y"], {"x": X}))
    assert (data, error) == ("mine", "")


def test_a_call_runs_under_its_callers_span(session, monkeypatch):
    graph, seen = session._aioqnn_router._graph, []

    async def execute(inputs):
        seen.append(trace.get_current_span())
        return await aioqnn.Graph.execute(graph, inputs)

    monkeypatch.setattr(graph, "execute", execute)
    with trace.use_span(span := trace.NonRecordingSpan(trace.SpanContext(1, 2, False))):
        session.run(None, {"x": X})
    session.run(None, {"x": X})
    assert seen == [span, trace.INVALID_SPAN]


def test_terminate_cancels_a_call_that_waits(session, monkeypatch):
    options, cancelled = onnxruntime.RunOptions(), threading.Event()

    async def execute(inputs):
        options.terminate = True
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    monkeypatch.setattr(session._aioqnn_router._graph, "execute", execute)
    for _ in range(2):  # during the call, and before it
        with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
            session.run(None, {"x": X}, options)
    assert cancelled.wait(60)


def test_io_binding_runs_on_the_cpu_with_one_log_line(session, compiled, model, caplog):
    def bound_run(session):
        binding = session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    for _ in range(2):
        np.testing.assert_allclose(bound_run(session), X @ model.weights["w"], atol=1e-5)
    assert ["I/O binding" in line for line in warnings_in(caplog)] == [True]
    with pytest.raises(aioqnn.UnsupportedError, match="it is compiled"):
        bound_run(compiled)
    with pytest.raises(aioqnn.UnsupportedError, match="it is compiled"):
        compiled.run(None, {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)})


def test_strings_run_on_the_cpu_with_one_log_line(tmp_path, caplog):
    text = object, (1,)
    model = models.build(
        tmp_path / "m.onnx", [node("Identity", "x", "y")], {"x": text}, {"y": text}
    )
    session = aioqnn.InferenceSession(model.path.read_bytes())
    for _ in range(2):
        assert session.run(None, {"x": np.array(["a"], object)})[0].tolist() == ["a"]
    assert ["tensor(string)" in line for line in warnings_in(caplog)] == [True]
    assert [part.backend for part in session.parts] == ["onnxruntime"]
    with pytest.raises(aioqnn.UnsupportedError):
        aioqnn.InferenceSession(model.path, fallback=None)


def test_with_no_backend_it_runs_on_the_cpu(model, tmp_path, caplog):
    session = aioqnn.InferenceSession(model.path, backend=tmp_path / "absent.so")
    np.testing.assert_allclose(session.run(["y"], {"x": X})[0], X @ model.weights["w"], atol=1e-5)
    assert ["absent.so" in line for line in warnings_in(caplog)] == [True]


def test_weights_that_the_options_replace_are_used(model):
    options, weights = onnxruntime.SessionOptions(), np.eye(8, dtype="f4")
    options.add_initializer("w", kept := onnxruntime.OrtValue.ortvalue_from_numpy(weights))
    session = aioqnn.InferenceSession(model.path, options)
    for x in X * 0, X, X.T:
        np.testing.assert_allclose(session.run(["y"], {"x": x})[0], x, atol=1e-6)
    del session, kept


def test_dropping_a_session_closes_its_graph(session, model):
    graph = aioqnn.InferenceSession(model.path)._aioqnn_router._graph
    with pytest.raises(aioqnn.ClosedError):
        portal.call(lambda: graph.execute(X))
    session.run(None, {"x": X})


class Subclass(ImportedEarly):
    def __init__(self, path):
        super().__init__(path, providers=["CUDAExecutionProvider"])

    def run(self, names, feed):
        return "mine", super().run(names, feed)


def test_a_patch_catches_subclasses_on_any_thread_and_is_undone(model):
    init = ImportedEarly.__init__
    with (
        aioqnn.patch_onnxruntime(fallback=None, dims={"of_another": 1}),
        ThreadPoolExecutor() as pool,
    ):
        session = pool.submit(Subclass, model.path).result()
    later = ImportedEarly(model.path)
    assert ImportedEarly.__init__ is init
    assert not hasattr(later, "ready")
    assert type(session) is Subclass
    session.set_providers(["CPUExecutionProvider"])
    session.ready()
    before, (word, results) = calls_on_npu(session), session.run(None, {"x": X})
    assert (word, calls_on_npu(session)) == ("mine", before + 1)
    np.testing.assert_allclose(results, later.run(None, {"x": X}), atol=0.02)


def test_a_patch_leaves_small_calls_and_host_parts_on_the_cpu(model, tmp_path):
    nodes = [node("MatMul", "x w", "a"), node("Det", "a", "y")]
    sides = {"x": (np.float32, (4, 64, 64))}, {"y": (np.float32, (4,))}
    large = models.build(tmp_path / "det.onnx", nodes, *sides, {"w": np.eye(64, dtype="f4")})
    feed = {"x": large.sample()["x"] / 256 + np.eye(64, dtype="f4")}
    with aioqnn.patch_onnxruntime():
        small, split = ImportedEarly(model.path), ImportedEarly(large.path)
        (y,) = split.run(None, feed)
    assert [(part.backend, "too small" in part.reason) for part in small.parts] == [
        ("onnxruntime", True)
    ]
    assert [part.backend for part in split.parts] == ["htp", "onnxruntime"]
    np.testing.assert_allclose(y, np.linalg.det(feed["x"]), rtol=0.02)
    hosts = split._aioqnn_router._graph._engine.hosts
    assert hosts
    assert not any(hasattr(host.session, "ready") for host in hosts)


PROGRAM = """
import asyncio, os, signal, sys, threading
import numpy as np
import aioqnn

session = aioqnn.InferenceSession(sys.argv[1])
feed = {"x": np.ones((8, 8), np.float32)}
(expected,) = session.run(["y"], feed)
graph, cancelled = session._aioqnn_router._graph, threading.Event()

async def execute(inputs):
    os.kill(os.getpid(), signal.SIGINT)
    try:
        await asyncio.Event().wait()
    finally:
        cancelled.set()

graph.execute = execute
try:
    session.run(None, feed)
except KeyboardInterrupt:
    print("cancelled", cancelled.wait(60), flush=True)
del graph.execute
if not os.fork():
    os._exit(0 if np.allclose(session.run(["y"], feed)[0], expected, atol=0.02) else 1)
print("child", os.wait()[1], (session.run(["y"], feed)[0] == expected).all())
"""


@needs.linux("signals and fork")
def test_a_program_survives_ctrl_c_and_fork_and_exits_with_a_session_open(session, model):
    done = python("-c", PROGRAM, model.path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-2:] == ["cancelled True", "child 0 True"]
    assert ["forked" in line for line in done.stderr.splitlines()] == [True]


EXITS_DURING_A_LOAD = """
import sys, threading, time
import numpy as np
import onnxruntime
import aioqnn
from aioqnn._runtime import host, process

process.EXIT_GRACE = 0  # which is for the backend's calls, and must not cut this wait short
loading, stopped = threading.Event(), threading.Event()
load, stop = host.HostSession._load, onnxruntime.SessionOptions.set_load_cancellation_flag

def long_load(*arguments):
    loading.set()
    stopped.wait()
    time.sleep(0.1)  # for an exit that does not wait to get ahead
    try:
        load(*arguments)
    finally:
        print("left ONNX Runtime", flush=True)

host.HostSession._load = long_load
onnxruntime.SessionOptions.set_load_cancellation_flag = lambda *its: stop(*its) or stopped.set()
session = aioqnn.InferenceSession(sys.argv[1])
unchecked = {"x": np.full((8, 8), 700, np.float32)}  # so the call is compared with the CPU's copy
threading.Thread(target=session.run, args=(None, unchecked), daemon=True).start()
assert loading.wait(120)
"""


def test_exit_stops_a_cpu_copy_that_is_loading_and_waits_for_it(session, model):
    """A thread that left ONNX Runtime after Python had begun to exit would abort the process."""
    done = python("-c", EXITS_DURING_A_LOAD, model.path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1:] == ["left ONNX Runtime"]
