import json

from aioqnn.cli import demo_models
from tests.product.processes import python
from tests.support.jaeger import attributes, otlp_receiver


def test_the_demo_checks_draws_and_names_the_emulator(aioqnn):
    done = aioqnn("demo")
    assert done.status == 0, done.err
    assert done.out.count("8 results match NumPy") == 2
    for op in ("sobel", "fourier_real"):
        assert any(line.startswith(f"{op} ") and "|" in line for line in done.out.splitlines())
    assert "This ran on Qualcomm's NPU emulator" in done.out


def test_the_demos_bars_stay_bars_where_stdout_is_not_unicode():
    done = python("-m", "aioqnn", "demo", PYTHONIOENCODING="ascii")
    assert "##" in next(line for line in done.stdout.splitlines() if "|" in line and "#" in line)
    assert "\\" not in done.stdout


def test_the_demo_fails_on_a_wrong_result(aioqnn, monkeypatch):
    right = demo_models._edges
    monkeypatch.setattr(demo_models, "_edges", lambda frame: right(frame)[..., ::-1])
    done = aioqnn("demo")
    assert done.status == 1
    assert "DIFFER from NumPy" in done.out


def test_the_demos_json_holds_a_result_that_is_not_a_number(aioqnn, monkeypatch):
    right = demo_models._edges
    monkeypatch.setattr(demo_models, "_edges", lambda frame: right(frame) * float("nan"))
    done = aioqnn("demo", "--json")
    assert (done.status, json.loads(done.out)["models"]["edges"]["largest_error"]) == (1, None)


def test_the_demo_exports_one_trace_by_otlp():
    with otlp_receiver() as receiver:
        settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_METRICS_EXPORTER": "otlp"}
        done = python("-m", "aioqnn", "demo", "--json", **settings)
    assert (done.returncode, done.stderr) == (0, "")
    assert {span.trace_id.hex() for span in receiver.spans} == {json.loads(done.stdout)["trace_id"]}
    names = [span.name for span in receiver.spans]
    assert [names.count(f"qnn.execute {model}") for model in ("edges", "spectrogram")] == [8, 8]
    ops = {attributes(span).get("qnn.op.name") for span in receiver.spans}
    assert ops >= {"sobel", "fourier_real"}
    assert receiver.metrics
