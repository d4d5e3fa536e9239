"""``aioqnn cache``: the compiled models that are kept for the next load."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any

import typer
from rich import filesize

from aioqnn._cache import folder as cache
from aioqnn._words import plural
from aioqnn.cli import terminal
from aioqnn.cli.parameters import JsonOption

commands = typer.Typer(rich_markup_mode=None)


@commands.callback(invoke_without_command=True)
def _by_default(context: typer.Context, as_json: JsonOption = False) -> None:
    """List, trim or clear the cache of compiled models.

    With no subcommand, it lists the models.
    """
    if context.invoked_subcommand is None:
        list_entries(as_json)
    elif as_json:
        context.default_map = {context.invoked_subcommand: {"as_json": True}}


@commands.command("list")
def list_entries(as_json: JsonOption = False) -> None:
    """List the compiled models, the most recently used first."""
    entries, limit = cache.entries(), cache.limit()
    if as_json:
        terminal.print_json({"folder": str(cache.folder()), "limit": limit, **_as_json(entries)})
        return
    if entries:
        terminal.print_table(
            ["model", "dims", "for", "SDK", ">size", "last used"], map(_row, entries)
        )
    most = filesize.decimal(limit)
    terminal.say(f"{_total(entries)} in {cache.folder()}. The limit is {most}.")


@commands.command()
def trim(
    size: Annotated[
        str | None,
        typer.Argument(metavar="[SIZE]", help="Such as 500MB.  [default: the cache's limit]"),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Remove the least recently used models until the rest fit in SIZE."""
    _print_removed(cache.trim(cache.limit() if size is None else cache.parse_size(size)), as_json)


@commands.command()
def clear(as_json: JsonOption = False) -> None:
    """Remove every compiled model. Each is compiled again when it is next loaded."""
    _print_removed(cache.clear(), as_json)


def _print_removed(entries: Sequence[cache.Entry], as_json: bool) -> None:
    if as_json:
        terminal.print_json(_as_json(entries))
    else:
        terminal.say(f"Removed {_total(entries)}.")


def _total(entries: Sequence[cache.Entry]) -> str:
    size = filesize.decimal(sum(entry.size for entry in entries))
    return f"{plural(len(entries), 'model')} ({size})"


def _row(entry: cache.Entry) -> tuple[str, ...]:
    return (
        entry.name or "(damaged)",
        ",".join(f"{name}={size}" for name, size in (entry.dims or {}).items()),
        entry.soc or entry.backend or "",
        (entry.sdk or "").removeprefix("v").rpartition(".")[0],
        filesize.decimal(entry.size),
        f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}",
    )


def _as_json(entries: Sequence[cache.Entry]) -> dict[str, Any]:
    return {
        "size": sum(entry.size for entry in entries),
        "entries": [entry._asdict() | {"path": str(entry.path)} for entry in entries],
    }
