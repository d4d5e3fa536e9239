"""What the commands print: results on stdout, and everything else on stderr."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from aioqnn._atomic import remove_unfinished
from aioqnn._windows import terminate
from aioqnn.cli.remedies import in_command_terms
from aioqnn.cli.status import Status
from aioqnn.profile._reports.text import printable

# Names come from models, so nothing that is printed is read as markup.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_displays: list[Callable[[str], object]] = []  # how to change the text of each spinner that turns

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_undos: list[Callable[[], None]] = []


def reserve_stdout() -> None:
    """Keep stdout for ``sys.stdout`` alone: QNN's libraries print on descriptor 1.

    This is never undone, because C flushes what it has buffered only when the process exits.
    """
    if sys.stdout is None:
        return
    sys.stdout.flush()
    encoding = sys.stdout.encoding
    sys.stdout = open(os.dup(1), "w", encoding=encoding, errors="backslashreplace")  # noqa: SIM115
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def drop_unwritten() -> None:
    """Close stdout after a failure such as a full disk, so that exit does not report it again."""
    with suppress(OSError, AttributeError):
        sys.stdout.close()


@contextmanager
def undone_on_failure(undo: Callable[[], None]) -> Iterator[None]:
    """Call `undo` if the block raises, or if `leave_now` ends the process inside it."""
    _undos.append(undo)
    try:
        yield
    except BaseException:
        undo()
        raise
    finally:
        _undos.remove(undo)


def leave_now(status: Status = Status.INTERRUPTED) -> NoReturn:
    """End an interrupted process without waiting for the device or an exporter."""
    with suppress(OSError):
        err.show_cursor()
        sys.stdout.flush()
    remove_unfinished()
    for undo in _undos.copy():
        undo()
    terminate(status)


def say(line: str = "", style: str | None = None) -> None:
    """Print one line of the result, with any control character in it spelt out."""
    out.print(printable(line), style=style)


def say_lines(text: str, style: str | None = None) -> None:
    """Print text of several lines, in which each name has been made `printable`."""
    for line in text.split("\n"):
        say(line, style)


def write(text: str) -> None:
    """Print a model's own text, with control characters other than lines and tabs spelt out."""
    sys.stdout.write(_CONTROL.sub(lambda found: printable(found[0]), text))
    sys.stdout.flush()


def _message(text: object) -> str:
    """Make an error's text safe to print: indent its later lines, and escape control characters."""
    whole = re.sub(r'"[^"]*"', lambda name: printable(name[0]), str(text))
    return "\n  ".join(map(printable, re.split(r"\r?\n", whole.rstrip("\r\n"))))


def note(label: str, text: object, colour: str = "yellow") -> None:
    """Print a warning or an error."""
    err.print(Text.assemble((f"{label}: ", f"bold {colour}"), _message(text)))


class LogLines(logging.Formatter):
    """Formats a log record as one printable line, apart from its traceback."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(in_command_terms(super().formatMessage(record)))

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).split("\n")))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print columns. A heading that starts with ``>`` is aligned to the right."""
    table = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headings))
    for heading in headings:
        table.add_column(
            heading.removeprefix(">"),
            justify="right" if heading.startswith(">") else "left",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else printable(str(cell)) for cell in row))
    # In a file or a pipe, each row stays on one line however long it is.
    options = out.options if out.is_terminal else out.options.update_width(10_000)
    for line in out.render_lines(table, options, pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        out.print(text)


def print_facts(facts: Mapping[str, object]) -> None:
    print_table(["", ""], facts.items())


def dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


@contextmanager
def progress(doing: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Show a spinner, or with `total` a bar, on a terminal.

    Gives a function to call each step, which may be told what is being done now.
    """
    if not err.is_terminal:
        yield lambda *_: None
        return
    counted = (bars.BarColumn(), bars.MofNCompleteColumn()) if total else ()
    with bars.Progress(
        bars.SpinnerColumn("line"),
        bars.TextColumn("{task.description}", markup=False),
        *counted,
        bars.TimeElapsedColumn(),
        console=err,
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
    ) as display:
        task = display.add_task(printable(doing), total=total)
        _displays.append(lambda now: display.update(task, description=printable(f"{doing}: {now}")))
        try:
            yield lambda now=doing: display.update(task, advance=1, description=printable(now))
        finally:
            _displays.pop()


def tell_step(step: str) -> None:
    """Show a step of a compile on a terminal: beside the spinner, or on a line if none turns."""
    if _displays:
        _displays[-1](step)
    elif err.is_terminal:
        err.print(printable(step), style="dim")
