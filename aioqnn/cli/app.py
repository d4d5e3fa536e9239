"""The table of commands, and the one place where their errors become messages."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from aioqnn import __version__
from aioqnn._words import printable
from aioqnn.cli import (
    bench,
    cache,
    check,
    compare,
    compile,
    demo,
    doctor,
    generate,
    inspect,
    profile,
    quantize,
    run,
    serve,
    terminal,
    top,
    transcribe,
)
from aioqnn.cli.remedies import in_command_terms
from aioqnn.cli.status import Status, status_of
from aioqnn.errors import QnnError

app = typer.Typer(name="aioqnn", no_args_is_help=True, add_completion=False, rich_markup_mode=None)
for command in (
    demo.demo,
    doctor.doctor,
    inspect.inspect,
    compile.compile,
    run.run,
    check.check,
    quantize.quantize,
    bench.bench,
    profile.profile,
    compare.compare,
    generate.generate,
    transcribe.transcribe,
    serve.serve,
    top.top,
):
    app.command()(command)
app.add_typer(cache.commands, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        terminal.say(f"aioqnn {__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _options(
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show QNN's log, and an error's traceback.")
    ] = False,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run, compile and profile models on Qualcomm's NPU."""
    if logging.lastResort is not None:
        logging.lastResort.setFormatter(terminal.LogLines())
    if verbose:
        handler = logging.StreamHandler()
        handler.setFormatter(terminal.LogLines("%(name)s: %(message)s"))
        logging.basicConfig(handlers=[handler])
        logging.getLogger("aioqnn").setLevel(logging.DEBUG)


def invoke(arguments: Sequence[str]) -> int:
    """Run the ``aioqnn`` command with these arguments, and return its exit status.

    Errors and warnings are printed on stderr rather than raised.
    """
    # Move --verbose to the front, where Typer wants it: people add it to the end of a failed line.
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = sorted(arguments[:end], key=lambda word: word not in ("--verbose", "-v"))
    arguments = [*options, *arguments[end:]]
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            typer.main.get_command(app).main(arguments, prog_name="aioqnn")
        except SystemExit as leaving:
            return int(leaving.code or 0)
        except Exception as error:
            return _report(error, arguments)
    return Status.OK


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    terminal.note("warning", in_command_terms(str(message)))


def _report(error: Exception, arguments: Sequence[str]) -> Status:
    """Print the `error` that ended a command, and return the exit status for it.

    `arguments` is the command line. Where the message repeats one of them, such as a path, its
    control characters are escaped.
    """
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    logging.getLogger("aioqnn.cli").debug("the command failed", exc_info=error)
    if isinstance(error, QnnError | ImportError):
        message = in_command_terms(str(error))
    elif isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    elif isinstance(error, MemoryError):
        message = f"out of memory. {error}"
    else:
        message = f"{error!r}\nThis is a bug in aioqnn. --verbose shows where."
    # Paths and models' names appear unquoted in errors, so escape their control characters here.
    for name in (name for word in arguments for name in (word, Path(word).stem)):
        message = message.replace(name, printable(name))
    terminal.note("error", message, "red")
    return status_of(error)
