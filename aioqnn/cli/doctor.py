"""``aioqnn doctor``: what is installed, and what this machine's backend really does."""

import os
import platform
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich.text import Text

import aioqnn
from aioqnn._cache import folder as cache
from aioqnn._dispatch import extension
from aioqnn._qnn import discovery
from aioqnn._subprocess import run as child
from aioqnn._tasks.workers import offload
from aioqnn.cli import probes, running, terminal
from aioqnn.cli.parameters import BackendOption, JsonOption, SocOption
from aioqnn.cli.status import Status, status_of

T = TypeVar("T")

_PACKAGES = "numpy anyio cffi opentelemetry-api opentelemetry-sdk onnx onnxruntime onnxruntime-qnn"
# Never OTEL_*, whose headers hold secrets, nor the server's token.
_VARIABLES = ("AIOQNN_", "QNN_SDK_ROOT", "QAIRT_SDK_ROOT", "ADSP_LIBRARY", "DSP_LIBRARY")
_COLOURS = {"ok": "green", "not offered": "yellow", "failed": "bold red"}


def doctor(
    backend: BackendOption = "htp",
    soc: SocOption = None,
    patience: Annotated[
        float, typer.Option(min=1, metavar="SECONDS", help="When a check counts as hung.")
    ] = 30,
    as_json: JsonOption = False,
) -> None:
    """Report what is installed, and test what this device can do.

    Each check runs in a process of its own, so a crash or a hang is reported like any other
    failure. The output hides your home folder, so you can paste it into a bug report.
    """
    report = _surroundings()

    async def in_child(doing: str, function: Callable[..., T], *arguments: Any) -> T:
        def wait() -> T:
            with child.scratch_folder() as scratch:
                result: T = child.run(scratch, doing, function, *arguments, timeout=patience)
                return result

        with terminal.progress(f"Trying to {doing}"):
            return await offload(wait)

    async def examine() -> Status:
        try:
            report["libraries"] = await in_child("find the libraries", probes.libraries)
            opening = probes.in_backend, probes.describe, backend, soc
            report["backend"] = await in_child("open the backend", *opening)
            if report["backend"]["dispatcher"] == "python":
                report["dispatcher_reason"] = extension.why_unused()
        except aioqnn.QnnError as error:
            report["error"] = _error_text(error)
            return Status.UNAVAILABLE if isinstance(error, child.CrashError) else status_of(error)
        status = Status.OK
        for name, check in probes.CHECKS.items():
            try:
                finding = await in_child(f"check {name}", probes.in_backend, check, backend, soc)
            except aioqnn.QnnError as error:
                finding = probes.Finding("failed", _error_text(error))
            report["checks"][name] = finding._asdict()
            status = Status.FINDING if finding.result == "failed" else status
        return status

    status = running.run(examine())
    (terminal.print_json if as_json else _print_text)(_without_home(report))
    raise typer.Exit(status)


def _error_text(error: aioqnn.QnnError) -> str:
    """An error's text, without its advice to run ``aioqnn doctor``."""
    return re.sub(r"(?<=\.) [^.\n]*`aioqnn doctor`[^.\n]*\.", "", str(error))


def _surroundings() -> dict[str, Any]:
    """Start the doctor's report with the versions, platform and relevant environment variables.

    The entries about the backend and its checks are left empty, to be filled in later.
    """
    packages: dict[str, str | None] = dict.fromkeys(_PACKAGES.split())
    for name in packages:
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    return {
        "aioqnn": aioqnn.__version__,
        "python": f"{platform.python_implementation()} {sys.version.split()[0]}",
        "platform": f"{discovery.host()} ({platform.platform()})",
        "packages": packages,
        "variables": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith(_VARIABLES) and not name.endswith("_TOKEN")
        },
        "cache": str(cache.folder()),
        "libraries": {},
        "backend": None,
        "dispatcher_reason": None,
        "error": None,
        "checks": {},
    }


def _without_home(value: Any) -> Any:
    """Return `value` with the home folder written as ``~``, in a string or in nested dicts.

    This keeps the user's name out of a bug report.
    """
    home = Path(os.path.expanduser("~"))
    if isinstance(value, dict):
        return {key: _without_home(each) for key, each in value.items()}
    if isinstance(value, str) and home.name:
        return value.replace(f"{home}{os.sep}", f"~{os.sep}")
    return value


def _print_text(report: dict[str, Any]) -> None:
    packages = (f"{name} {version or 'missing'}" for name, version in report["packages"].items())
    facts = {name: report[name] for name in ("aioqnn", "python", "platform", "cache")}
    facts |= {"packages": ", ".join(packages), **report["variables"]}
    facts |= {f"{name} library": path for name, path in report["libraries"].items()}
    if about := report["backend"]:
        why = f" ({report['dispatcher_reason']})"
        hexagon = f", Hexagon v{about['architecture']}" if about["architecture"] else ""
        facts |= {
            "system library": about["system_library"] or "missing: no model file can be loaded",
            "backend": f"{about['name']}, from {about['path']}",
            "SDK": f"{about['sdk_version']} (API {terminal.dotted(about['api_version'])})",
            "SoC": (about["soc"] or "unknown") + (", emulated" if about["emulated"] else hexagon),
            "dispatcher": about["dispatcher"] + (why if about["dispatcher"] == "python" else ""),
            "offers": ", ".join(name for name, has in about["capabilities"].items() if has),
        }
    terminal.print_facts(facts)
    terminal.say()
    if report["error"]:
        terminal.say_lines(f"The backend does not open: {report['error']}", "red")
        return
    terminal.print_table(
        ["check", "result", "detail"],
        [
            (name, Text(found["result"], _COLOURS[found["result"]]), found["detail"])
            for name, found in report["checks"].items()
        ],
    )
    if about["emulated"]:
        terminal.say()
        terminal.say("This is the emulator: an NPU's results and times may differ.", "yellow")
