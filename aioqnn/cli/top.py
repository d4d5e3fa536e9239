"""``aioqnn top``: shows a live table of the activity of each model on an ``aioqnn serve``."""

import http.client
import json
import os
import time
import urllib.error
import urllib.request
from typing import Annotated, Any

from typer import Argument, Option

from aioqnn.cli import terminal
from aioqnn.cli.parameters import JsonOption
from aioqnn.cli.serve import TOKEN_VARIABLE
from aioqnn.errors import InputError, QnnError

_TIMEOUT = 5  # seconds for one answer
_LARGEST_ANSWER = 1 << 20
_HEADINGS = [
    *("model", ">calls/s", ">p50 ms", ">p99 ms", ">queue", ">running"),
    *(">device", ">host ms", ">timeouts"),
]


def top(
    url: Annotated[
        str, Argument(metavar="[URL]", help="Where `aioqnn serve` listens.")
    ] = "http://127.0.0.1:8000",
    interval: Annotated[float, Option(min=0.1, max=3600, help="Seconds between updates.")] = 1,
    once: Annotated[bool, Option("--once", help="Print the table once, and exit.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show a live table of the models on an aioqnn server.

    It has each model's rate of calls, latency, queue and share of the device. The command sends
    AIOQNN_SERVE_TOKEN if that is set. With --json, or in a pipe, it prints once.
    """
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    activity = _fetch(url)
    if as_json:
        terminal.print_json(activity)
    elif once or not terminal.out.is_terminal:
        _print(url, activity)
    else:
        _watch(url, activity, interval)


def _watch(url: str, activity: dict[str, Any], interval: float) -> None:
    """Redraw the table of the server at `url` every `interval` seconds, until Ctrl-C.

    `activity` holds the first figures to show. If the server stops answering, the last figures stay
    with a warning, since it may be restarting.
    """
    trouble = None
    try:
        with terminal.out.screen():
            while True:
                with terminal.out:  # one write, so that the screen does not flicker
                    terminal.out.clear()
                    _print(url, activity)
                    terminal.say(trouble or "Ctrl-C quits.", "red" if trouble else "dim")
                time.sleep(interval)
                try:
                    activity, trouble = _fetch(url), None
                except QnnError as error:
                    trouble = f"These figures are old: {error}"
    except KeyboardInterrupt:
        pass


def _fetch(url: str) -> dict[str, Any]:
    if not url.lower().startswith(("http://", "https://")):
        raise InputError(f'the URL is "{url}". Give one such as http://127.0.0.1:8000.')
    # It has no handler for redirects or proxies, so the token goes to this server alone.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        request = urllib.request.Request(f"{url}/activity", headers=headers)
        with opener.open(request, timeout=_TIMEOUT) as answer:
            status, body = answer.status, answer.read(_LARGEST_ANSWER)
    except (ValueError, http.client.InvalidURL):  # its text may quote the token
        raise InputError(f"cannot ask {url}. Check that URL, and {TOKEN_VARIABLE}.") from None
    except (OSError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        raise QnnError(
            f"{url} does not answer: {cause}. Start `aioqnn serve`, or give its URL."
        ) from None
    if status == 401:
        raise InputError(f"{url} needs its token. Set {TOKEN_VARIABLE} to it.")
    if status == 403:
        raise InputError(f"{url} refuses that name for itself. Start it with --allow-host.")
    try:
        activity: dict[str, Any] = json.loads(body)
        _table(url, activity)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"{url} answers (with status {status}), but not as this version of `aioqnn serve` "
            "does. Give the server's own URL, with no path."
        ) from None
    return activity


def _table(url: str, activity: dict[str, Any]) -> tuple[str, list[list[object]]]:
    """Format `activity`, the JSON from the server at `url`, as a title and a row for each model."""

    def milliseconds(seconds: float | None) -> str:
        return "-" if seconds is None else f"{seconds * 1000:.{2 if seconds < 0.01 else 0}f}"

    rows: list[list[object]] = [
        [
            name,
            f"{model['calls_per_second']:.1f}",
            *map(milliseconds, (model["p50"], model["p99"])),
            *(model["waiting"], model["running"]),
            f"{model['device_share']:.0%}",
            milliseconds(model["host_time"]),
            f"{model['recent_timeouts']} of {model['timeouts']}" if model["timeouts"] else 0,
        ]
        for name, model in activity["models"].items()
    ]
    device = f"{activity['backend']}{' emulator' * activity['emulated']}"
    mode, seconds = activity["performance"], activity["seconds"]
    return f"{url}: {device}, {mode} mode, the last {seconds:.1f} s", rows


def _print(url: str, activity: dict[str, Any]) -> None:
    title, rows = _table(url, activity)
    terminal.say(title, "bold")
    terminal.print_table(_HEADINGS, rows)
    if not rows:
        terminal.say("No model has loaded yet.")
