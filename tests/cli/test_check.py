"""``aioqnn check``, and its page in a real browser."""

import json
import math
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from aioqnn.accuracy import AccuracyReport, Culprit, LayerAccuracy, OutputAccuracy
from aioqnn.cli import accuracy_page
from aioqnn.cli.check import print_report
from tests.support import models
from tests.support.browser import browser_page

HOSTILE = '"><img src=x onerror=alert(1)></title></svg>&amp;\n\x1b[2J'
SPELT_OUT = HOSTILE.replace("\n", r"\n").replace("\x1b", r"\x1b")


@contextmanager
def shown(path):
    """No command can run meanwhile, since the browser's driver has a loop on this thread."""
    asked, address = [], Path(path).absolute().as_uri()
    with browser_page() as page:
        page.on("request", lambda request: asked.append(request.url))
        page.goto(address)
        yield page
    assert asked == [address]


def long_report():
    layers = [LayerAccuracy(f"/block.{n}/Add", "Add", 1e-4 + n / 2e5, 3e-4) for n in range(1000)]
    layers[0] = LayerAccuracy("exact", "Reshape", 0.0, None)
    layers[699] = LayerAccuracy(HOSTILE, HOSTILE, math.inf, math.inf)
    outputs, culprit = {HOSTILE: OutputAccuracy(0.5, 1, 1)}, Culprit(*[HOSTILE] * 4)
    return AccuracyReport(
        HOSTILE, "htp", "sample inputs", outputs, (culprit,), (culprit,), (HOSTILE,), tuple(layers)
    )


def test_a_wrong_node_is_named_and_plotted(aioqnn):
    nodes = [
        models.node("Tanh", "x", "t", "first"),
        models.node("Pad", "t pads", "p", "edge", mode="edge"),
        models.node("Sigmoid", "p", "y", "last"),
    ]
    sides = {"x": (np.float32, ("n", 2, 6, 6))}, {"y": (np.float32, ("n", 2, 8, 8))}
    models.build("pad.onnx", nodes, *sides, {"pads": [0, 0, 1, 1] * 2})
    np.save("x.npy", np.random.default_rng(0).standard_normal((2, 2, 6, 6)))
    words = "check", "pad.onnx", "x.npy", "--dim", "n=1", "--no-rewrite"
    status, out, err = aioqnn(*words, "--html", "report.html")
    assert status == 1, err
    assert "pad is wrong" in out and 'Pad "edge"' in out and "--fallback cpu" in out
    with shown("report.html") as page:
        assert page.locator(".worst .fault td:first-child").all_inner_texts() == ["edge"]
        assert page.locator(".every td:first-child").all_text_contents() == [
            "first",
            "edge",
            "last",
        ]
    status, out, _ = aioqnn(*words, "--json")
    report = json.loads(out)
    assert (status, report["ok"], report["culprits"][0]["node"]) == (1, False, "edge")


def test_a_sound_model_gives_a_table(aioqnn, matmul):
    status, out, err = aioqnn("check", matmul.path)
    assert status == 0, err
    assert "matmul is sound" in out
    row = next(line.split() for line in out.splitlines() if line.startswith("y "))
    assert float(row[1]) > 0.9999


def test_a_page_of_a_thousand_layers(tmp_path):
    (path := tmp_path / "long.html").write_text(accuracy_page.page(long_report()), "utf-8")
    with shown(path) as page:
        assert page.locator("img, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.locator(".worst td").first.inner_text() == SPELT_OUT
        assert page.locator(".layers tbody tr:visible").count() < 20
        plot, mark = (page.locator(one).bounding_box() for one in ("#plot", "#plot .at-fault"))
        assert (mark["x"] - plot["x"]) / plot["width"] == pytest.approx(0.7, abs=0.03)
        assert 0 <= mark["y"] - plot["y"] < 0.1 * plot["height"]
        page.locator("#plot .at-fault").click()
        page.locator("#layer-700:target").wait_for(state="visible")


def test_names_cannot_reach_the_terminal(capsys):
    print_report(long_report())
    out = capsys.readouterr().out
    assert out.count(SPELT_OUT) == out.count("<img") > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m.html --html m.html", "is an input of this command"),
        ("m.html x.html --html sub/../x.html", "is an input of this command"),
        ("other.onnx --reference m.html --html m.html", "is an input of this command"),
        ("m.html --html weights.data", "ends in .html"),
        ("open.onnx x.html --dim row=8", "--dim rows="),
    ],
)
def test_mistakes_come_before_any_work(aioqnn, tmp_path, words, message):
    models.matmul("m.html", save_as_external_data=True, location="weights.data", size_threshold=0)
    models.matmul("open.onnx", rows="rows")
    np.zeros((8, 8), np.float32).tofile("x.html")
    (tmp_path / "sub").mkdir()
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    status, _, err = aioqnn("check", *words.split())
    assert status == 2 and message in err
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*.*")}
