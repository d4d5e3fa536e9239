"""The HTML report, in a real browser."""

import pytest

from tests.profile.captures import CYCLES_BY_NODE, HOSTILE, htp_events, profile_of, runs_of
from tests.support.browser import browser_page


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


@pytest.fixture
def show(page, tmp_path):
    """Opens HTML, and afterwards checks that it asked for nothing and raised nothing."""
    path, trouble = tmp_path / "report.html", []
    listeners = {
        "request": lambda request: request.url == path.as_uri() or trouble.append(request.url),
        "console": lambda message: trouble.append(message.text),
        "pageerror": lambda error: trouble.append(error),
    }
    for name, listener in listeners.items():
        page.on(name, listener)

    def show(html):
        path.write_text(html, "utf-8")
        page.goto(path.as_uri())

    yield show
    for name, listener in listeners.items():
        page.remove_listener(name, listener)
    assert not trouble


def listed(page):
    return page.locator(".by-op tbody tr:visible td:first-child").all_inner_texts()


def test_the_table_sorts_and_filters(page, show):
    show(runs_of(CYCLES_BY_NODE | {"x:0": 90}, CYCLES_BY_NODE | {"x:0": 90}).to_html())
    by_cost = ["/stem/Conv", "/body/0/Conv", "x:0", "/body/0/Relu"]
    assert listed(page) == by_cost
    page.click(".by-op th:text-is('op')")
    assert listed(page) == sorted(by_cost)
    page.click(".by-op th:text-is('cycles')")  # as numbers: 90 is below 300
    assert listed(page) == by_cost
    page.click(".by-op th:text-is('cycles')")
    assert listed(page) == by_cost[::-1]
    page.fill("#filter", "conv")
    assert listed(page) == ["/body/0/Conv", "/stem/Conv"]
    notes = " ".join(page.locator(".note").all_inner_texts())
    assert "Emulator timings" in notes
    assert "estimate" in notes


def test_the_flame_graph_is_to_scale_and_zooms(page, show):
    show(profile_of(htp_events(CYCLES_BY_NODE | {"/body/0/Relu": 1000})).to_html())

    def share(label):
        box = page.locator(f"#flame button:text-is('{label}')").bounding_box()
        return box and round(box["width"] / page.locator("#flame").bounding_box()["width"], 2)

    assert [share(label) for label in ("stem/Conv", "body/0", "Relu")] == [0.3, 0.65, 0.5]
    page.click("#flame button:text-is('body/0')")
    assert [share(label) for label in ("stem/Conv", "body/0", "Relu")] == [None, 1, 0.77]
    page.click("#flame button:text-is('all ops')")
    assert share("stem/Conv") == 0.3


@pytest.mark.parametrize("method", ["to_html", "_repr_html_"])
def test_names_stay_text(page, show, method):
    profile = profile_of(htp_events({"n": 5}), ops={"n": (HOSTILE, HOSTILE)}, model=HOSTILE)
    show(getattr(profile, method)())
    assert listed(page) == [HOSTILE.encode("unicode_escape").decode()]
    assert page.locator("img").count() == 0
    assert "Emulator timings" in page.inner_text("body")
