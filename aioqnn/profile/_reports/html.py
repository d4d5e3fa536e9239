"""Formats profiles as HTML: a self-contained page, and a table for notebooks."""

import base64
import hashlib
import html
from collections.abc import Iterator, Sequence
from importlib.resources import files

from ..._words import plural, printable
from .._data import ProfileData
from .._findings import findings
from .._op import OpStatistics
from . import text

_NOTEBOOK_ROWS = 20
_MAX_FLAME_DEPTH = 24
_MIN_FLAME_SHARE = 1e-5
_COLOURS = 8  # as many as report.css has

_Leaf = tuple[list[str], OpStatistics]


def _escape(value: str) -> str:
    # Notebooks would typeset what lies between two dollar signs.
    return html.escape(printable(value)).replace("$", "<span>$</span>")


def _attribute(value: str) -> str:
    return html.escape(printable(value))


def fragment(profile: ProfileData) -> str:
    rows = profile.by_op()
    body = _table("op", rows[:_NOTEBOOK_ROWS], profile) if rows else _events(profile)
    more = len(rows) - _NOTEBOOK_ROWS
    notes = [f"And {more:,} more."] * (more > 0) + text.notes(profile)
    return (
        f"<div><p><b>{_escape(text.headline(profile))}</b></p>{body}"
        f"<p>{_escape(' '.join(notes))}</p>{_findings(profile)}</div>"
    )


def page(profile: ProfileData) -> str:
    script = files(__package__).joinpath("report.js").read_text("utf-8")
    sections = []
    if found := _findings(profile):
        sections.append("<h2>What to change</h2>" + found)
    if ops := profile.by_op():
        types = profile.by_type()
        typed = [row.name for row in types if row.type]
        position = {op.name: index for index, op in enumerate(profile.ops)}
        in_order = sorted(ops, key=lambda op: position.get(op.name, 0))
        sections.append("<h2>Flame graph</h2>" + _flame_graph(in_order, typed[:_COLOURS]))
        if typed:
            sections.append("<h2>By type</h2>" + _table("type", types, profile))
        if any(op.module for op in ops):
            sections.append("<h2>By module</h2>" + _table("module", profile.by_module(), profile))
        sections.append(
            '<h2>Ops</h2><input id="filter" type="search" placeholder="Filter by name or type" '
            'aria-label="Filter by name or type">' + _table("op", ops, profile)
        )
    for call in {id(p): p for p in (text.typical(profile), *profile.setup)}.values():
        title = "one run" if call.operation == "execute" else call.operation
        sections.append(
            f"<details{' open' * (not ops)}><summary>Events of {_escape(title)}</summary>"
            f"{_events(call)}</details>"
        )
    notes = "".join(f'<p class="note">{_escape(note)}</p>' for note in text.notes(profile))
    body = f"<h1>{_escape(text.headline(profile))}</h1>{notes}{''.join(sections)}"
    return document(f"Profile of {profile.model or 'a model'}", body, script=script)


def document(title: str, body: str, *, more_style: str = "", script: str = "") -> str:
    """Wrap the HTML `body` in a whole page, with the given `title` and the reports' style sheet.

    `more_style` is extra CSS, and `script` is JavaScript to include. The page's security policy
    lets it load nothing, and run no other script.
    """
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    if script:
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy += f"; script-src 'sha256-{digest}'"
        body += f"<script>{script}</script>"
    style = files(__package__).joinpath("report.css").read_text("utf-8") + more_style
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>{_attribute(title)}</title><style>{style}</style></head>"
        f"<body>{body}</body></html>\n"
    )


def _findings(profile: ProfileData) -> str:
    items = "".join(
        f"<li><b>{found.share:.0%}</b> {_escape(found.cause)}. {_escape(found.remedy)}.</li>"
        for found in findings(profile)
    )
    return f'<ul id="findings">{items}</ul>' if items else ""


def _events(profile: ProfileData) -> str:
    return "<pre>" + "\n".join(map(_escape, text.event_table(profile, None))) + "</pre>"


def _table(title: str, rows: Sequence[OpStatistics], profile: ProfileData) -> str:
    columns = text.op_columns(title, rows, len(profile.runs), wide=True)
    head = "".join(
        f'<th scope="col" style="text-align:{"left" if column.is_text else "right"}"'
        f"{' aria-sort=descending' * (column.title == 'share')}>{column.title}</th>"
        for column in columns
    )

    def cell(column: text.Column, row: OpStatistics) -> str:
        shown = _escape(column.show(row))
        if column.is_text:
            return f'<td style="text-align:left">{shown}</td>'
        edge = f"{row.share:.1%}"
        bar = f' style="background:linear-gradient(to right,#f59e0b66 {edge},#0000 {edge})"'
        value = getattr(row, column.field) or 0
        return f'<td data-value="{value}"{bar * (column.title == "share")}>{shown}</td>'

    body = "".join(f"<tr>{''.join(cell(column, row) for column in columns)}</tr>" for row in rows)
    return f'<table class="by-{title}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _path(op: OpStatistics) -> list[str]:
    if op.module:
        return [*op.module.split(".", _MAX_FLAME_DEPTH), op.name]
    return op.name.removeprefix("/").split("/", _MAX_FLAME_DEPTH)


def _flame_graph(ops: Sequence[OpStatistics], coloured: list[str]) -> str:
    leaves = [(_path(op), op) for op in ops]
    boxes, deepest = [], 0
    for label, depth, left, members in _frames("all ops", leaves, 0.0, 0):
        share = sum(op.share for _, op in members)
        op = max((op for _, op in members), key=lambda op: op.share)
        single = not any(path for path, _ in members)  # one node, which may be several ops
        duration = None if op.duration is None else sum(o.duration or 0 for _, o in members)
        facts = (
            op.name if single else f"{label} ({plural(len(members), 'op')})",
            " + ".join(o.type for _, o in members if o.type and single),
            f"{share:.1%}",
            None if duration is None else text.seconds(duration, op.estimated),
        )
        colour = f"t{coloured.index(op.type)}" if op.type in coloured else "op"
        boxes.append(
            f'<button class="{colour if single else "group"}" data-left="{left:.8f}" '
            f'data-share="{share:.8f}" title="{_attribute(", ".join(filter(None, facts)))}" '
            f'style="--depth:{depth};left:{left:.4%};width:{share:.4%}">{_escape(label)}</button>'
        )
        deepest = max(deepest, depth)
    legend = "".join(
        f'<span class="t{i}">{_escape(name)}</span>' for i, name in enumerate(coloured)
    )
    return (
        "<p>Ops grouped by module or name, as wide as their cost. Click to zoom.</p>"
        f'<div id="flame" style="--depth:{deepest + 1}">{"".join(boxes)}</div>'
        f'<p id="legend">{legend}</p>'
    )


def _frames(
    label: str, leaves: list[_Leaf], left: float, depth: int
) -> Iterator[tuple[str, int, float, list[_Leaf]]]:
    """Yield a box of a flame graph, and then all the boxes below it.

    Each is a tuple of its label, its depth, its left edge and the ops in it. `label`, `left` and
    `depth` describe the first box, with `left` as a fraction of the graph's width. `leaves` has a
    pair for each op in that box: the components of the op's name that lie below the box, and the
    op's statistics. Boxes that are too narrow to see are left out.
    """
    # A chain of groups that each hold one thing is a single box.
    while depth and all(path and path[0] == leaves[0][0][0] for path, _ in leaves):
        label += "/" + leaves[0][0][0]
        leaves = [(path[1:], op) for path, op in leaves]
    yield label, depth, left, leaves
    groups: dict[str, list[_Leaf]] = {}
    for path, op in leaves:
        if path:
            groups.setdefault(path[0], []).append((path[1:], op))
    for name, members in groups.items():
        if (share := sum(op.share for _, op in members)) >= _MIN_FLAME_SHARE:
            yield from _frames(name, members, left, depth + 1)
        left += share
