"""The ``aioqnn`` command. Its options and output are public; these modules are not."""

import sys
from importlib.util import find_spec
from typing import NoReturn

from aioqnn._words import needs_extra
from aioqnn.cli.status import Status

__all__ = ["main"]


def main() -> NoReturn:
    if not (find_spec("typer") and find_spec("rich")):
        print("error:", needs_extra("the aioqnn command", "cli"), file=sys.stderr)
        sys.exit(Status.UNAVAILABLE)
    try:
        from aioqnn.cli import app, terminal

        terminal.reserve_stdout()
        status = app.invoke(sys.argv[1:])
    except KeyboardInterrupt:  # during the imports
        sys.exit(Status.INTERRUPTED)
    if status == Status.INTERRUPTED:
        terminal.leave_now()
    if status != Status.OK:
        terminal.drop_unwritten()
    sys.exit(status)
