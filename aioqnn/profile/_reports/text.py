"""Formats profiles as plain text: tables, a waterfall chart, notes and advice."""

import textwrap
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._words import plural, printable
from .. import _statistics as statistics
from .._data import ProfileData
from .._events import UNIT_NAMES
from .._findings import findings
from .._fused import groups_in
from .._op import OpStatistics, shapes_text, shown_shapes, shown_type

EMULATED = "Emulator timings: they say nothing about an NPU's speed."
UNKNOWN_DEVICE = "The capture does not say whether it ran on an NPU or on the emulator."
ESTIMATED = "~ marks an estimate: the op's share, by cycles, of the accelerator's time."
HOST_ESTIMATED = "On the host, ~ marks an equal share of the time of the op's part."
FUSED = "A type such as Conv2d+Relu is ops that ran as one: the backend counts only their sum."
UNTYPED = "An op with 0 cycles may have run as one with a later op, which then has its cycles."
_MOSTLY_OPS = 0.6  # of a call's time


def shorten(text: str, width: int = 64) -> str:
    """Make a name printable and at most `width` characters long.

    A longer one loses its start, which becomes "...", since the end of an op's name tells most.
    """
    text = printable(text)
    return text if len(text) <= width else "..." + text[len(text) - width + 3 :]


def _ends(text: str, width: int) -> str:
    """Make an op's name printable, and shorten it to `width` characters by cutting its middle.

    The name's start tells the layer, and its end the op.
    """
    text, head = printable(text), (width - 3) // 2
    return text if len(text) <= width else f"{text[:head]}...{text[head + 3 - width :]}"


def _cell_width(text: str) -> int:
    """The width of text in a terminal's cells. Chinese and Japanese characters take two."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(1 + (unicodedata.east_asian_width(c) in ("W", "F")) for c in spacing)


def seconds(value: float | None, estimated: bool = False) -> str:
    if value is None:
        return "-"
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "us")
    scaled = value * scale
    return f"{'~' * estimated}{scaled:.{2 if scaled < 10 else 1 if scaled < 100 else 0}f} {unit}"


def count(value: float | None) -> str:
    return "-" if value is None else f"{value:,}"


def columns(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """Format a table as lines of text, with the `header` first and the columns aligned.

    The first `text_columns` columns are aligned to the left. The others hold numbers, and are
    aligned to the right. A column whose cells are all "-" is left out.
    """
    kept = [i for i in range(len(header)) if any(row[i] != "-" for row in rows)]
    widths = {i: max(_cell_width(row[i]) for row in (header, *rows)) for i in kept}

    def pad(cell: str, column: int) -> str:
        padding = " " * (widths[column] - _cell_width(cell))
        return cell + padding if column < text_columns else padding + cell

    return ["  ".join(pad(row[i], i) for i in kept).rstrip() for row in (header, *rows)]


def headline(profile: ProfileData) -> str:
    where = ", ".join(
        filter(None, (profile.backend, profile.soc, "emulator" * bool(profile.emulated)))
    )
    title = printable((profile.model or "profile") + (f" ({where})" if where else ""))
    runs = profile.runs
    facts = [] if runs else [printable(profile.operation)]
    if profile.cache:
        facts.append(f"cache {printable(profile.cache)}")
    if profile.padding is not None:
        size = printable(profile.size or "several sizes")
        facts.append(f"{size} ({profile.padding:.0%} padding)")
    if profile.ops:
        facts.append(plural(len(profile.ops), "op"))
    if len(runs) > 1:
        p95 = statistics.percentile((run.duration for run in runs), 0.95)
        facts.append(f"{len(runs):,} runs, median {seconds(profile.duration)}, p95 {seconds(p95)}")
    elif profile.duration is not None:
        facts.append(seconds(profile.duration))
    if profile.cycles:
        facts.append(f"{profile.cycles:,} cycles")
    return f"{title}: {', '.join(facts) or 'no events'}"


def caveats(*profiles: ProfileData) -> list[str]:
    on_host = {op.host for profile in profiles for op in profile.ops if op.estimated}
    known = {
        EMULATED: any(profile.emulated for profile in profiles),
        UNKNOWN_DEVICE: any(profile.emulated is None for profile in profiles),
        ESTIMATED: False in on_host,
        HOST_ESTIMATED: True in on_host,
    }
    return [note for note, applies in known.items() if applies]


def notes(profile: ProfileData) -> list[str]:
    """The sentences to print under a profile's report.

    They explain fused ops and estimated times, say whether the timings are an emulator's, and warn
    if much of a call's time is spent outside the ops.
    """
    fractions = (
        sum(op.duration or 0 for op in run.ops) / run.duration
        for run in profile.runs
        if run.duration and any(op.duration for op in run.ops)
    )
    inside = statistics.percentile(fractions, 0.5)
    said = [*_on_fusing(profile), *caveats(profile)]
    if inside is None or inside >= _MOSTLY_OPS:
        return said
    outside = (
        f"{1 - inside:.0%} of a call's time is spent outside the ops, such as on the way to the "
        "accelerator and back."
    )
    return [outside, *said]


def _on_fusing(profile: ProfileData) -> list[str]:
    if any(op.type for op in profile.ops):
        return [FUSED] * any(groups_in(profile.ops))
    return [UNTYPED] * any(op.cycles == 0 for op in profile.ops)


def advice(profile: ProfileData) -> list[str]:
    """The lines of the "What to change" section that ends a text report.

    They suggest how to make the model faster. The list is empty if there is nothing to suggest.
    """
    lines = [
        line
        for finding in findings(profile)
        for line in textwrap.wrap(
            printable(str(finding)), 100, initial_indent="- ", subsequent_indent="  "
        )
    ]
    return ["", "What to change:", *lines] if lines else []


class Column(NamedTuple):
    title: str
    field: str  # of OpStatistics, or "output" or "shapes"
    is_text: bool = False

    def value(self, row: OpStatistics) -> Any:
        if self.field == "output":
            return row.output_shapes and f"{shapes_text(row.output_shapes[:1])} {row.dtype or ''}"
        return shown_shapes(row) if self.field == "shapes" else getattr(row, self.field)

    def show(self, row: OpStatistics) -> str:
        value = self.value(row)
        if self.is_text:
            return "-" if value is None else printable(value)
        if self.field == "share":
            return f"{value:.1%}"
        return seconds(value, row.estimated) if "duration" in self.field else count(value)


def op_columns(
    title: str, rows: Sequence[OpStatistics], runs: int, *, wide: bool = False
) -> list[Column]:
    """Choose the columns for a table of `rows`, leaving out those that would be empty.

    Each `Column` has a heading, and formats a row's value for it, such as its name, share or time.
    `title` heads the first column, and says what a row is: "op", "type" or "module". `runs` is the
    number of profiled calls, and p95 columns need more than one. A `wide` table shows all of an
    op's shapes, and a narrow one only its first output.
    """
    described = ("module", "shapes", "dtype") if wide else ("module", "output")
    wanted = [
        Column(title, "name", is_text=True),
        Column("type", "type", is_text=True) if title == "op" else Column("ops", "op_count"),
        *(Column(field, field, is_text=True) for field in described),
        Column("share", "share"),
        Column("cycles", "cycles"),
        Column("p95 cycles", "cycles_p95"),
        Column("time", "duration"),
        Column("p95 time", "duration_p95"),
    ]
    return [
        column
        for column in wanted
        if any(column.value(row) is not None for row in rows)
        and (runs > 1 or not column.field.endswith("p95"))
    ]


def op_table(title: str, rows: Sequence[OpStatistics], limit: int | None, runs: int) -> list[str]:
    shown = rows[:limit]
    chosen = op_columns(title, shown, runs)
    cells = [
        [shorten(c.show(row), 36 if c.field == "module" else 64) for c in chosen] for row in shown
    ]
    lines = columns([c.title for c in chosen], cells, sum(c.is_text for c in chosen))
    if rest := rows[len(shown) :]:
        lines.append(f"and {len(rest):,} more, {sum(row.share for row in rest):.1%} in all")
    return lines


def event_table(profile: ProfileData, limit: int | None) -> list[str]:
    cells = []
    for row in profile._rows[:limit]:
        unit = UNIT_NAMES.get(row.unit, f"(unit {row.unit})")
        if row.data is not None:
            value = f"object of {len(row.data):,} bytes"
        elif unit == "us":
            value = seconds(row.value / 1e6)
        else:
            value = count(row.value) + ("" if unit in ("count", "none") else f" {unit}")
        cells.append(("  " * min(row.depth, 16) + shorten(row.identifier), value))
    lines = columns(("event", "value"), cells, 1) if cells else []
    if rest := len(profile._rows) - len(cells):
        lines.append(f"and {rest:,} more")
    return lines


def typical(profile: ProfileData) -> ProfileData:
    """Choose one call to stand for all those in `profile`: the execute call of median duration.

    If it holds no execute call, the result is the first of its other operations, such as a load.
    """
    runs = sorted(profile.runs, key=lambda run: run.duration or 0)
    return runs[len(runs) // 2] if runs else profile.setup[0]


def report(profile: ProfileData, limit: int | None) -> str:
    if profile.ops and profile.runs:
        body = op_table("op", profile.by_op(), limit, len(profile.runs))
    else:
        body = event_table(typical(profile), limit)
    return "\n".join((headline(profile), *body, *notes(profile), *advice(profile)))


def waterfall(profile: ProfileData, limit: int | None, width: int) -> str:
    [ops] = statistics.as_fused([profile.ops], profile.ops)
    if not ops:
        return report(profile, limit)
    costs = statistics.costs(ops)
    total = sum(costs) or 1
    heaviest = set(sorted(range(len(ops)), key=lambda index: -costs[index])[:limit])
    cells, extents, elapsed = [], [], 0.0
    for index, (op, cost) in enumerate(zip(ops, costs, strict=True)):
        if index in heaviest:
            name = _ends(op.name, max(width * 2 // 5, 8))
            time = seconds(op.duration, op.estimated)
            cells.append((name, shorten(shown_type(op) or "-", 20), time, f"{cost / total:.1%}"))
            extents.append((elapsed / total, (elapsed + cost) / total))
        elapsed += cost

    header, *lines = columns(("op", "type", "time", "share"), cells, 2)
    room = max(width - len(header) - 4, 10)
    for index, (start, end) in enumerate(extents):
        left = min(round(start * room), room - 1)
        thin = (end - start) * room < 0.5  # by its own width, wherever the cells' edges fall
        bar = "·" if thin else "█" * max(round(end * room) - left, 1)
        lines[index] += f"  |{(' ' * left + bar).ljust(room)}|"
    if rest := len(ops) - len(cells):
        lines.append(f"and {plural(rest, 'lighter op')}")
    return "\n".join((headline(profile), header, *lines, *notes(profile)))
