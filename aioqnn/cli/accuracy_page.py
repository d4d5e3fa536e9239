"""Renders an accuracy report as one self-contained HTML page, with no JavaScript."""

import html
import math
from collections.abc import Collection, Iterable, Sequence
from importlib.resources import files

from aioqnn._model.report import share
from aioqnn._words import printable
from aioqnn.accuracy import AccuracyReport, LayerAccuracy
from aioqnn.profile._reports.html import document

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 1200, 380, 64, 14, 44
_LEAST, _MOST = -5, 1  # the powers of ten at the plot's edges, where all beyond them is drawn
_WORST_ROWS = 15


def page(report: AccuracyReport) -> str:
    style = files(__package__).joinpath("accuracy_page.css").read_text("utf-8")
    parts = [f"<h1>{_escape(report.verdict)}</h1>"]
    parts += (f'<p class="note fault">{_escape(str(one))}</p>' for one in report.culprits)
    moved = (str(one).removesuffix(f" {one.remedy}.") for one in report.moved)
    parts += (f'<p class="note">Moved to the host: {_escape(one)}</p>' for one in moved)
    parts += (f"<p>{_escape(note)}</p>" for note in report.notes)
    parts.append("<h2>Error, layer by layer</h2>")
    if report.layers:
        parts += _layers(report.layers, {one.node for one in (*report.culprits, *report.moved)})
    else:
        parts.append("<p>No layer was measured. That takes an ONNX model that runs to its end.</p>")
    if report.outputs:
        rows = (
            f"<tr><td>{_escape(name)}</td><td>{one.cosine:.6f}</td><td>{one.max_error:.3g}</td>"
            f"<td>{share(one.relative_error)}</td></tr>"
            for name, one in report.outputs.items()
        )
        headings = "output", "cosine", "largest error", "of peak"
        parts += "<h2>Outputs</h2>", _table("outputs", headings, rows)
    return document(f"Accuracy of {report.model}", "".join(parts), more_style=style)


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _table(kind: str, headings: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(f'<th scope="col">{heading}</th>' for heading in headings)
    body = "".join(rows)
    return f'<table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _layers(layers: Sequence[LayerAccuracy], at_fault: Collection[str]) -> list[str]:
    """The pieces of HTML that plot and list the error of each of `layers`, the model's nodes.

    There is a plot of them all, a table of the worst, and a folded table of them all in order.
    `at_fault` names the nodes to highlight.
    """
    has_own = any(one.own_error is not None for one in layers)

    def row(index: int, anchor: str = "") -> str:
        one = layers[index]
        own = "" if one.own_error is None else share(one.own_error)
        return (
            f"<tr{anchor}{' class=fault' * (one.node in at_fault)}><td>{_escape(one.node)}</td>"
            f"<td>{_escape(one.op_type)}</td><td>{index + 1}</td><td>{_so_far(one)}</td>"
            f"{f'<td>{own}</td>' * has_own}</tr>"
        )

    def rank(index: int) -> tuple[bool, float]:
        one = layers[index]
        return one.node in at_fault, (one.own_error or 0) if has_own else one.error

    headings = ["node", "type", "layer", "error so far", *["its own error"] * has_own]
    rows = max(_WORST_ROWS, sum(one.node in at_fault for one in layers))
    worst = sorted(range(len(layers)), key=rank, reverse=True)[:rows]
    every = (row(index, f' id="layer-{index + 1}"') for index in range(len(layers)))
    keys = ['<span class="so-far">error so far</span>']
    keys += ['<span class="own">its own error, on equal inputs</span>'] * has_own
    keys += ['<span class="at-fault">at fault</span>'] * any(o.node in at_fault for o in layers)
    return [
        "<p>Each layer's largest error, as a share of its largest value. Point at a layer for its "
        f'name, or click for its row.</p><p id="key">{"".join(keys)}</p>',
        _plot(layers, at_fault),
        f"<h2>{'Nodes at fault, and the worst' if at_fault else 'Worst'} layers</h2>",
        _table("layers worst", headings, map(row, worst)),
        f"<details><summary>All {len(layers):,} in order</summary>",
        _table("layers every", headings, every),
        "</details>",
    ]


def _is_measured(layer: LayerAccuracy) -> bool:
    """Whether a layer has an error figure. It has none if it overflows float16 or does not run."""
    return math.isfinite(layer.error) or layer.own_error is not None


def _so_far(layer: LayerAccuracy) -> str:
    """The error of one node's results as text: a percentage, or "off the scale" if unmeasured.

    It is their largest error as a share of their largest value, and includes the error that earlier
    nodes have passed on.
    """
    return share(layer.error) if _is_measured(layer) else "off the scale"


def _height(error: float) -> float:
    """The y coordinate at which a relative error is drawn, on the plot's logarithmic scale."""
    power = math.log10(min(max(error, 10.0**_LEAST), 10.0**_MOST))
    return _TOP + (_HEIGHT - _TOP - _BOTTOM) * (_MOST - power) / (_MOST - _LEAST)


def _plot(layers: Sequence[LayerAccuracy], at_fault: Collection[str]) -> str:
    step = (_WIDTH - _LEFT - _TOP) / len(layers)
    places = [_LEFT + step * (index + 0.5) for index in range(len(layers))]
    points = " ".join(
        f"{x:.1f},{_height(o.error):.1f}"
        for x, o in zip(places, layers, strict=True)
        if _is_measured(o)
    )
    marks, faults, columns = [], [], []
    radius = min(max(step / 2, 1.5), 4)
    for number, (x, one) in enumerate(zip(places, layers, strict=True), 1):
        facts = f'{number}: {one.op_type} "{one.node}", error so far: {_so_far(one)}'
        at = f'cx="{x:.1f}" cy="{_height(one.error):.1f}"'
        if step > 8 and _is_measured(one):
            marks.append(f'<circle class="so-far" {at} r="2.5"/>')
        if one.own_error is not None:
            facts += f", its own: {share(one.own_error)}"
            y = _height(one.own_error)
            marks.append(f'<circle class="own" cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}"/>')
        link = f'<a href="#layer-{number}" tabindex="-1"><title>{_escape(facts)}</title>'
        columns.append(
            f'{link}<rect x="{x - step / 2:.2f}" y="{_TOP}" width="{step:.2f}" '
            f'height="{_HEIGHT - _TOP - _BOTTOM}"/></a>'
        )
        if one.node in at_fault:
            faults.append(f'{link}<circle class="at-fault" {at} r="7"/></a>')
    return (
        f'<svg id="plot" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="The error of {len(layers)} layers">{_axes(places)}{"".join(marks)}'
        f'<polyline points="{points}"/>{"".join(columns + faults)}</svg>'
    )


def _axes(places: Sequence[float]) -> str:
    """The SVG of the plot's grid lines and labels. `places` holds each layer's x coordinate."""
    parts = []
    for power in range(_LEAST, _MOST + 1):
        y, edge = _height(10.0**power), {_LEAST: "≤", _MOST: "≥"}.get(power, "")
        parts.append(
            f'<line x1="{_LEFT}" x2="{_WIDTH - _TOP}" y1="{y:.1f}" y2="{y:.1f}"/>'
            f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{edge}'
            f"{10.0 ** (power + 2):g}%</text>"
        )
    rounds = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
    every = next(one for one in rounds if len(places) <= 15 * one)
    parts += (
        f'<text x="{places[number - 1]:.1f}" y="{_HEIGHT - _BOTTOM + 20}">{number}</text>'
        for number in range(every, len(places) + 1, every)
    )
    parts.append(f'<text x="{(_WIDTH + _LEFT) / 2}" y="{_HEIGHT - 4}">layer</text>')
    return f'<g text-anchor="middle">{"".join(parts)}</g>'
