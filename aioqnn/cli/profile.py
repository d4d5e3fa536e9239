"""``aioqnn profile``: shows how much of a model's time each op takes, and writes reports of it."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from aioqnn.cli import terminal
from aioqnn.cli.input_files import parse_argument
from aioqnn.cli.parameters import (
    GraphOption,
    InputOption,
    JsonOption,
    Loading,
    with_loading,
)
from aioqnn.cli.running import inputs_to_measure, open_model, performance_of, run, say_performance
from aioqnn.cli.telemetry import exporting
from aioqnn.errors import InputError
from aioqnn.graph import load_profile
from aioqnn.options import HtpOptions
from aioqnn.profile import Profile
from aioqnn.profile._reports import files, text

_SourceArgument = Annotated[
    Path,
    Argument(
        metavar="MODEL|CSV|JSON",
        help="A model to run, a CSV from ONNX Runtime or qnn-profile-viewer, or a saved profile.",
    ),
]


def _file_option(name: str, what: str) -> object:
    return Option(name, metavar="PATH", dir_okay=False, help=f"Write {what}.")


@with_loading()
def profile(
    source: _SourceArgument,
    runs: Annotated[int, Option(min=1, help="How many runs to measure.")] = 20,
    warmup: Annotated[int, Option(min=0, help="How many runs to make first.")] = 3,
    top: Annotated[int, Option(min=1, help="How many rows to list in each table.")] = 15,
    depth: Annotated[
        int | None,
        Option(min=1, help="Group ops by this many leading levels of their module or name."),
    ] = None,
    as_json: JsonOption = False,
    save: Annotated[Path | None, _file_option("--save", "the profile as JSON")] = None,
    html: Annotated[Path | None, _file_option("--html", "a page with a flame graph")] = None,
    csv: Annotated[Path | None, _file_option("--csv", "the ops as CSV")] = None,
    trace: Annotated[Path | None, _file_option("--trace", "a Chrome/Perfetto trace")] = None,
    objects: Annotated[
        Path | None,
        Option(
            metavar="FOLDER", file_okay=False, help="Record the NPU's optraces, and write them."
        ),
    ] = None,
    inputs: InputOption = None,
    *,
    loading: Loading,
    graph: GraphOption = None,
) -> None:
    """Show which ops take a model's time.

    It runs a model, or reads a profile that was captured earlier. The ops are also exported as
    spans if the OTEL_* environment variables name an exporter or an endpoint.
    """
    reports = [
        (save, Profile.to_json),
        (html, Profile.to_html),
        (csv, Profile.to_csv),
        (trace, Profile.to_chrome_trace),
    ]
    destinations = [path for path, _ in reports if path]
    _check_destinations([source], destinations)

    async def measure() -> tuple[Profile, str | None]:
        options = HtpOptions(optrace=True) if objects and loading.backend == "htp" else None
        model = open_model(
            source, loading, graph, profile="detailed", options=options, measuring=True
        )
        async with model as (backend, opened):
            mode = performance_of(backend)
            # Only the model's own names tell where an argument's name ends and its path begins.
            read = [parse_argument(opened.inputs, each).path for each in inputs or ()]
            _check_destinations(read, destinations)
            arrays = await inputs_to_measure(opened, source, loading, inputs)

            async def once() -> Profile | None:
                return (await opened.execute(arrays)).profile

            await _repeat("Warming up", warmup, once)
            load = load_profile(opened)
            return Profile.aggregate([load, *await _repeat("Profiling", runs, once)]), mode

    with exporting() as exported:
        captured = files.holds_profile(source)
        result, mode = (Profile.load(source, graph=graph), None) if captured else run(measure())
        for path, render in reports:
            if path:
                files.write(path, render(result))
        if objects and not result.save_objects(objects):
            terminal.note("warning", "the profile holds no opaque object to write.")
        if as_json:
            print(result.to_json(), end="", flush=True)
        else:
            terminal.say_lines("\n".join(_summary(result, top, depth)))
            say_performance(mode)
        if captured and exported:  # last, so that no report waits for a collector
            result.emit_spans()


def _check_destinations(read: list[Path], paths: list[Path]) -> None:
    """Raise InputError if one of the reports' `paths` has no folder, or is already taken.

    A path is taken by another report, or by one of the files in `read`, which the command reads.
    This is checked before the long runs.
    """
    taken = {path.resolve() for path in read}
    for path in paths:
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}.")
        if path.resolve() in taken:
            raise InputError(
                f"{path} is also the source, an input or a report. Choose another name."
            )
        taken.add(path.resolve())


async def _repeat(
    doing: str, times: int, once: Callable[[], Awaitable[Profile | None]]
) -> list[Profile | None]:
    profiles = []
    with terminal.progress(doing, total=times) as step:
        for _ in range(times):
            profiles.append(await once())
            step()
    return profiles


def _summary(result: Profile, top: int, depth: int | None) -> list[str]:
    if not (result.ops and result.runs):
        return [result.table(None), "It holds no ops: those need the level 'detailed'."]
    tables = {"op": result.by_op()}
    if any(op.type for op in result.ops):
        tables["type"] = result.by_type()
    if any(op.module for op in result.ops):
        tables["module"] = result.by_module(depth)
    elif depth:
        tables["prefix"] = result.by_prefix(depth)
    lines = [text.headline(result)]
    for title, rows in tables.items():
        lines += ["", *text.op_table(title, rows, top, len(result.runs))]
    return [*lines, "", *text.notes(result), *text.advice(result)]
