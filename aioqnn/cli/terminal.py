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
from aioqnn._words import printable
from aioqnn.cli.remedies import in_command_terms
from aioqnn.cli.status import Status

# Names come from models, so nothing that is printed is read as markup.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_displays: list[Callable[[str], object]] = []  # how to change the text of each spinner that turns

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_undos: list[Callable[[], None]] = []


def reserve_stdout() -> None:
    """Discard what native libraries print on stdout, while ``sys.stdout`` keeps working.

    QNN's libraries print on descriptor 1, which would spoil a command's output. So ``sys.stdout``
    moves to a copy of that descriptor, and the original goes to the null device. This is never
    undone, because C flushes what it has buffered only when the process exits.
    """
    if sys.stdout is None:
        return
    sys.stdout.flush()
    encoding = sys.stdout.encoding
    sys.stdout = open(os.dup(1), "w", encoding=encoding, errors="backslashreplace")  # noqa: SIM115
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def drop_unwritten() -> None:
    """Close stdout and ignore any error, once a command has failed.

    If output could not be written, as on a full disk, Python would otherwise try again at exit and
    report that failure a second time.
    """
    with suppress(OSError, AttributeError):
        sys.stdout.close()


@contextmanager
def undone_on_failure(undo: Callable[[], None]) -> Iterator[None]:
    """Call `undo` if the block raises, or if Ctrl-C or SIGTERM ends the process inside it."""
    _undos.append(undo)
    try:
        yield
    except BaseException:
        undo()
        raise
    finally:
        _undos.remove(undo)


def leave_now(status: Status = Status.INTERRUPTED) -> NoReturn:
    """End the process at once with `status`, without waiting for the device or an exporter.

    It first restores the cursor, removes half-written files and runs the pending clean-ups of
    `undone_on_failure`.
    """
    with suppress(OSError):
        err.show_cursor()
        sys.stdout.flush()
    remove_unfinished()
    for undo in _undos.copy():
        undo()
    terminate(status)


def say(line: str = "", style: str | None = None) -> None:
    """Print one line on stdout in a Rich `style`, with any control character in it escaped."""
    out.print(printable(line), style=style)


def say_lines(text: str, style: str | None = None) -> None:
    """Print `text` on stdout in a Rich `style`, keeping its line breaks.

    Other control characters are escaped. The caller must already have escaped any name in the text
    that could hold a line break.
    """
    for line in text.split("\n"):
        say(line, style)


def write(text: str) -> None:
    """Print text that a model generated, at once and with no newline added.

    Control characters other than newlines and tabs are escaped.
    """
    sys.stdout.write(_CONTROL.sub(lambda found: printable(found[0]), text))
    sys.stdout.flush()


def _message(text: object) -> str:
    """Make an error's text safe to print: indent its later lines, and escape control characters."""
    whole = re.sub(r'"[^"]*"', lambda name: printable(name[0]), str(text))
    return "\n  ".join(map(printable, re.split(r"\r?\n", whole.rstrip("\r\n"))))


def note(label: str, text: object, colour: str = "yellow") -> None:
    """Print ``label: text`` on stderr, with the label, such as "warning", in `colour`."""
    err.print(Text.assemble((f"{label}: ", f"bold {colour}"), _message(text)))


class LogLines(logging.Formatter):
    """Formats a log message as one line with control characters escaped, above any traceback.

    Python arguments that the message names are reworded as command-line options.
    """

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(in_command_terms(super().formatMessage(record)))

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).split("\n")))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` as a table. A column whose heading starts with ``>`` is right-aligned."""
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
    """Show the text `doing` with a spinner during the block, if stderr is a terminal.

    With `total`, the number of steps, it shows a bar too. Yields a function to call after each
    step, which may be given a new text to show.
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
    """Show the text of a compile's current `step`, if stderr is a terminal.

    It goes beside the spinner if one is showing, and otherwise on a line of its own.
    """
    if _displays:
        _displays[-1](step)
    elif err.is_terminal:
        err.print(printable(step), style="dim")
