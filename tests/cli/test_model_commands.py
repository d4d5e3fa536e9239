"""compile, inspect, cache and bench."""

from pathlib import Path

import numpy as np
import pytest

from aioqnn.cli.parameters import parse_dims
from tests.cli.tensors import near
from tests.support import models

X = np.arange(16, dtype=np.float32).reshape(2, 8) % 3


@pytest.fixture
def free(aioqnn):
    return models.matmul("free.onnx", rows="batch")


@pytest.mark.parametrize(
    ("words", "files", "format"),
    [
        ([], ["free_ctx.onnx"], "EPContext ONNX"),
        (["-o", "a/m.ONNX", "--no-embed"], ["a/m.ONNX", "a/m_qnn.bin"], "EPContext ONNX"),
        (["-o", "new/"], ["new/free_ctx.onnx"], "EPContext ONNX"),
        (["-o", "m.serialized"], ["m.serialized"], "context binary"),
    ],
)
def test_what_compile_writes_is_inspected_and_runs(aioqnn, free, words, files, format):
    report = aioqnn("compile", "free.onnx", "--dim", "batch=2", *words, "--json").json()
    assert list(map(Path, report["files"])) == list(map(Path, files))

    info = aioqnn("inspect", files[0], "--json").json()
    assert (info["format"], info["backend"], info["soc"]) == (format, "htp", "SC8380XP")
    assert {fact: report[fact] for fact in ("format", "size", "soc", "sdk")}.items() <= info.items()
    (graph,) = info["graphs"]
    tensors = [(t["name"], t["shape"], t["dtype"]) for t in graph["inputs"] + graph["outputs"]]
    assert tensors == [("x", [2, 8], "float32"), ("y", [2, 8], "float32")]

    np.save("x", X)
    assert aioqnn("run", files[0], "x.npy", "-o", "y.npy").status == 0
    assert np.load("y.npy") == near(X @ free.weights["w"])


def test_compiling_for_another_soc(aioqnn, matmul):
    done = aioqnn("compile", matmul.path, "--soc", "Snapdragon 8 Gen 3", "-o", "m.bin")
    assert "Wrote m.bin: context binary" in done.out
    assert "SM8650 (Hexagon v75)" in aioqnn("inspect", "m.bin").out

    again = aioqnn("compile", "m.bin", "--soc", "SM8550", "-o", "other.bin")
    assert again.status == 3
    assert "SM8650" in again.err
    assert "SM8550" in again.err
    assert not Path("other.bin").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "as in --dim batch=1."),
        (["--dim", "batch"], "--dim needs a name and a size"),
        (["--dim", "batch=0"], "--dim needs a name and a size"),
        (["--dim", "batch=1,batch=2"], "two sizes"),
        (["--dim", "bacth=1"], '--dim names "bacth"'),
        (["--soc", "SM865O"], "Did you mean"),
        (["-o", "./free.onnx"], "is the model itself"),
        (["-o", "m.DLC"], "does not write .DLC files"),
        (["-o", "free.onnx/m.bin"], "a file is in its way"),
    ],
)
def test_a_mistake_in_compile_is_explained(aioqnn, free, words, message):
    done = aioqnn("compile", "free.onnx", *words)
    assert (done.status, done.out) == (2, "")
    assert message in done.err


def test_the_cache_is_listed_trimmed_and_cleared(aioqnn, free, monkeypatch, tmp_path):
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("AIOQNN_CACHE_LIMIT", "5MB")
    assert aioqnn("cache").out.startswith("0 models (0 bytes)")
    runs = [aioqnn("compile", "free.onnx", "--dim", f"batch={n}", "--json") for n in (1, 2, 1)]
    assert [run.json()["cache"] for run in runs] == ["miss", "miss", "hit"]

    listed = aioqnn("cache", "list", "--json").json()
    assert [entry["dims"] for entry in listed["entries"]] == [{"batch": 1}, {"batch": 2}]
    assert listed["size"] == sum(path.stat().st_size for path in Path("cache").iterdir())
    assert listed["limit"] == 5_000_000
    assert aioqnn("cache", "--json", "list").json() == listed
    assert aioqnn("cache", "list").out.splitlines()[1].split()[:3] == [
        "free",
        "batch=1",
        "SC8380XP",
    ]

    assert aioqnn("cache", "trim", "--json").json()["entries"] == []
    trimmed = aioqnn("cache", "trim", listed["size"] - 1, "--json").json()
    assert [entry["dims"] for entry in trimmed["entries"]] == [{"batch": 2}]
    assert aioqnn("cache", "clear").out.startswith("Removed 1 model (")
    assert list(Path("cache").iterdir()) == []


def test_bench_makes_the_calls_that_it_reports(aioqnn, matmul, conformance):
    conformance.delay("execute", 0.002)
    words = ["--backend", conformance.path, "-c", "1,4", "--calls", 12, "--warmup", 2]
    report = aioqnn("bench", matmul.path, *words, "--json").json()
    assert [(each["concurrency"], each["calls"]) for each in report["results"]] == [
        (1, 12),
        (4, 12),
    ]
    assert len(conformance.executed()) == 2 + 12 + 12
    for result in report["results"]:
        latencies = list(result["latency_seconds"].values())
        assert latencies == sorted(latencies)
        assert latencies[0] >= 0.002
        assert 0 < result["calls_per_second"] <= 500


def test_bench_labels_the_emulator(aioqnn, matmul):
    lines = aioqnn("bench", matmul.path, "--seconds", 0).out.splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["concurrency", "1", "2", "8"]
    assert "emulator" in "".join(lines[4:])
    assert aioqnn("bench", matmul.path, "-c", "0").status == 2


def test_a_dimension_whose_name_has_a_comma(aioqnn):
    models.matmul("comma.onnx", rows="Min(512, s0)")
    assert "--dim 'Min(512, s0)=1'" in aioqnn("compile", "comma.onnx").err
    assert aioqnn("compile", "comma.onnx", "--dim", "Min(512, s0)=2").status == 0
    assert parse_dims(["a=1,Min(2, b)=3, c = 4"]) == {"a": 1, "Min(2, b)": 3, "c": 4}


def test_files_and_flags_that_would_be_lost_in_silence(aioqnn, matmul):
    np.save("x.npy", np.eye(8, dtype=np.float32))
    assert "an input" in aioqnn("profile", matmul.path, "--input", "x=x.npy", "--save", "x.npy").err
    assert "ends in .onnx" in aioqnn("compile", matmul.path, "--no-embed", "-o", "m.bin").err
    Path("out/Result_1").mkdir(parents=True)
    refused = aioqnn("run", matmul.path, "x.npy", "-o", "out")
    assert refused.status == 2 and "from an earlier run" in refused.err
    assert [one.name for one in Path("out").iterdir()] == ["Result_1"]


@pytest.mark.parametrize("argument", ["a=b=~/x.npy", "a=b:=x.npy", "c=x.npy"])
def test_a_report_does_not_replace_an_input(aioqnn, tmp_path, monkeypatch, argument):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    tensor = (np.float32, (1, 4))
    models.build("m.onnx", [models.node("Add", "a=b a=b", "y")], {"a=b": tensor}, {"y": tensor})
    file = Path(argument if argument.startswith("c") else "x.npy")
    np.save(file, np.ones((1, 4), np.float32))
    before = file.read_bytes()
    done = aioqnn("profile", "m.onnx", "--input", argument, "--runs", 1, "--save", file)
    assert (done.status, file.read_bytes()) == (2, before)
    assert "is also the source, an input or a report" in done.err
