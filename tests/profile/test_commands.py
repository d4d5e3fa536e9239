"""``aioqnn profile`` and ``aioqnn compare`` on files."""

import json

import pytest

from aioqnn.cli.app import invoke
from aioqnn.profile import Profile
from tests.profile.captures import HOSTILE, US, event, profile_of, runs_of
from tests.profile.test_csv import CAPTURE

BASE = {"a": 5000, "b": 4000, "tiny": 10}


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_profile_writes_every_report_from_a_csv(tmp_path, capsys):
    (tmp_path / "capture.txt").write_text(CAPTURE, "utf-8")
    files = ["--save", "p.json", "--html", "p.html", "--csv", "p.csv", "--trace", "t.json"]
    assert invoke(["profile", "capture.txt", "--depth", "1", *files]) == 0
    out = capsys.readouterr().out
    assert out.startswith("capture: 2 ops, 2 runs, median 2.75 ms")
    assert "\nprefix" in out
    assert "does not say whether it ran on an NPU" in out
    assert "Flame graph" in (tmp_path / "p.html").read_text("utf-8")
    assert "1234567" in (tmp_path / "p.csv").read_text("utf-8")
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]

    assert invoke(["profile", "p.json", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)["summary"]
    assert (summary["runs"], summary["ops"][0]["cycles"]) == (2, 1234567)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["profile", "in.csv", "--csv", "./in.csv"], "is also the source"),
        (["profile", "in.csv", "--html", "no/a.html"], "there is no folder no"),
        (["profile", "missing.csv"], "missing.csv: No such file"),
        (["profile", "bad.csv"], "line 9"),
        (["profile", "book.xlsx"], "Save it as CSV"),
        (["compare", "in.csv", "model.onnx"], "first run: aioqnn profile MODEL --save"),
        (["compare", "in.csv", "in.csv", "--threshold", "inf"], "must be numbers"),
    ],
)
def test_mistakes(tmp_path, capsys, arguments, message):
    (tmp_path / "in.csv").write_text(CAPTURE, "utf-8")
    (tmp_path / "bad.csv").write_text(CAPTURE.replace("2500", "?"), "utf-8")
    (tmp_path / "book.xlsx").write_bytes(b"PK\x03\x04xl/")
    (tmp_path / "model.onnx").write_bytes(b"\x08\x0a")
    assert invoke(arguments) == 2
    out, err = capsys.readouterr()
    assert (out, message in err) == ("", True)
    assert (tmp_path / "in.csv").read_text("utf-8") == CAPTURE


def compared(capsys, before, after, *options):
    before.save("a.json")
    after.save("b.json")
    status = invoke(["compare", "a.json", "b.json", "--json", *options])
    result = json.loads(capsys.readouterr().out)
    assert status == result["slower"]
    changes = [*result["ops"], result["total"]]
    return status, {op["name"]: op["verdict"] for op in changes if op["verdict"] != "same"}


@pytest.mark.parametrize(
    ("after", "options", "status", "verdicts"),
    [
        (BASE, [], 0, {}),
        (BASE | {"b": 4600}, [], 1, {"b": "slower"}),
        (BASE | {"b": 4600}, ["--threshold", "20"], 0, {}),
        (BASE | {"a": 1000, "b": 4600}, [], 1, {"a": "faster", "b": "slower", "total": "faster"}),
        (BASE | {"tiny": 50}, [], 0, {}),
        (BASE | {"tiny": 50}, ["--min-share", "0"], 1, {"tiny": "slower"}),
        ({"a": 5000, "c": 4000, "tiny": 10}, [], 0, {"b": "gone", "c": "new"}),
        (BASE | {"c": 4000}, [], 1, {"c": "new", "total": "slower"}),
    ],
)
def test_compare_verdicts(capsys, after, options, status, verdicts):
    assert compared(capsys, runs_of(BASE), runs_of(after), *options) == (status, verdicts)


def test_compare_does_not_blame_noise(capsys):
    noisy = runs_of(*({"a": cycles} for cycles in (90, 100, 100, 140, 140)))
    assert compared(capsys, noisy, runs_of({"a": 130})) == (0, {})
    assert compared(capsys, noisy, runs_of({"a": 150}))[0] == 1


def test_compare_uses_time_where_there_are_no_cycles(capsys):
    def run(time):
        return profile_of(
            [event("all", 400, US, 1000), event("_a", 404, US, time, 1)], backend="cpu"
        )

    assert compared(capsys, run(500), run(900)) == (1, {"a": "slower"})


def test_compare_of_totals_alone_has_no_estimate(capsys):
    runs_of(BASE).save("a.json")
    profile_of([event("all", 400, US, 4000)]).save("b.json")
    assert invoke(["compare", "a.json", "b.json", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["total"]["after"], result["estimated"]) == (0.004, False)


def test_compare_prints_the_slower_op_as_text(capsys):
    runs_of({HOSTILE: 100, "b": 100}).save("a.json")
    after = runs_of({HOSTILE: 150, "b": 100})
    after.runs[0].soc = "other"
    after.save("b.json")
    assert invoke(["compare", "a.json", "b.json"]) == 1
    out, err = capsys.readouterr()
    [line] = (line for line in out.split("\n") if "[bold]" in line)
    assert line.split()[-4:] == ["slower", "100", "150", "+50.0%"]
    assert line.isprintable()
    assert "1 op got slower.\nEmulator timings" in out
    assert "differ in 'soc'" in err
    assert Profile.load("b.json").soc == "other"
