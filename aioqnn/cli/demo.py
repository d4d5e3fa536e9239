"""``aioqnn demo``: runs two models at once, checks them with NumPy and shows their ops' times."""

import asyncio
from typing import Any, NamedTuple

import numpy as np
import typer
from opentelemetry import trace

import aioqnn
from aioqnn._model.arrays import Array
from aioqnn._telemetry.failures import current_span
from aioqnn.cli import demo_models, running, terminal
from aioqnn.cli.demo_models import DemoModel
from aioqnn.cli.parameters import BackendOption, JsonOption, SocOption
from aioqnn.cli.status import Status
from aioqnn.cli.telemetry import exporting
from aioqnn.graph import use_made_up_inputs
from aioqnn.profile import Profile

CALLS = 8
TOLERANCE = 0.01  # for results of up to about 1, which the NPU computes in float16
_SHADES = np.array(list(" .:-=+*#%@"))
_ASCII_BARS = str.maketrans("█·", "#.")


class _Result(NamedTuple):
    model: DemoModel
    first_output: Array
    largest_error: float
    profile: Profile

    @property
    def correct(self) -> bool:
        return self.largest_error <= TOLERANCE


def demo(
    backend: BackendOption = "htp", soc: SocOption = None, as_json: JsonOption = False
) -> None:
    """Run two small built-in models, and draw their ops' times.

    Their results are checked against NumPy's.
    """

    async def work() -> tuple[aioqnn.BackendInfo, list[_Result], aioqnn.Timeline]:
        async with aioqnn.Backend(backend, soc=soc, profile="detailed") as opened:
            with terminal.progress("Compiling and running two models"):
                quantized = await _has_only_integers(opened)
                makers = demo_models.edge_detector, demo_models.spectrogram
                models = [make(CALLS, quantized) for make in makers]
                if quantized and not as_json:
                    terminal.say("This chip has only integers, so the models are quantized.")
                graphs = await asyncio.gather(*(_load(opened, model) for model in models))
                results = await asyncio.gather(*map(_run, graphs, models))
                return opened.info, results, opened.timeline()

    with exporting() as exported:
        with current_span(trace.get_tracer("aioqnn", aioqnn.__version__), "demo") as span:
            info, results, timeline = running.run(work())
        trace_id = f"{span.get_span_context().trace_id:032x}" if exported else None
        if as_json:
            terminal.print_json(_as_json(info, results, trace_id))
        else:
            _draw(info, results, timeline, trace_id)
    if not all(result.correct for result in results):
        raise typer.Exit(Status.FINDING)


async def _has_only_integers(backend: aioqnn.Backend) -> bool:
    """Whether the backend's chip cannot compute in floats, so that models must be quantized.

    On the HTP this tries to compose a float MatMul, because no table lists every chip.
    """
    if backend.info.name != "htp":
        return backend.info.name in ("dsp", "hta")
    async with await backend.create_context(name="floats") as context:
        builder, shape = context.builder("floats"), (8, 8)
        operands = [builder.input(name, shape, np.float32) for name in "ab"]
        try:
            builder.node("MatMul", operands, builder.output("y", shape, np.float32))
            await builder.finalize()
        except aioqnn.GraphError:
            return True
    return False


async def _load(backend: aioqnn.Backend, model: DemoModel) -> aioqnn.Graph:
    graph = (await backend.load(model.onnx, name=model.name)).graph()
    use_made_up_inputs(graph)  # the demo compares the results itself
    return graph


async def _run(graph: aioqnn.Graph, model: DemoModel) -> _Result:
    calls = await asyncio.gather(*(graph.execute(each) for each in model.inputs))
    got = np.stack([array for outputs in calls for array in outputs.values()])
    expected = np.stack([model.reference(each) for each in model.inputs])
    error = float(np.nan_to_num(np.abs(got - expected), nan=np.inf).max())
    profile = Profile.aggregate(outputs.profile for outputs in calls)
    return _Result(model, got[0], error, profile)


def _as_json(
    info: aioqnn.BackendInfo, results: list[_Result], trace_id: str | None
) -> dict[str, Any]:
    models = {
        result.model.name: {
            "calls": CALLS,
            "correct": result.correct,
            "largest_error": result.largest_error if np.isfinite(result.largest_error) else None,
            "ops": [
                {"name": op.name, "type": op.type, "cycles": op.cycles} for op in result.profile.ops
            ],
        }
        for result in results
    }
    return {"backend": info.name, "emulated": info.emulated, "trace_id": trace_id, "models": models}


def _draw(
    info: aioqnn.BackendInfo,
    results: list[_Result],
    timeline: aioqnn.Timeline,
    trace_id: str | None,
) -> None:
    for result in results:
        terminal.say(f"{result.model.name}: {result.model.about}", "bold")
        terminal.say_lines(_picture(result.first_output.squeeze()), "cyan")
        verdict = "match NumPy" if result.correct else "DIFFER from NumPy"
        terminal.say(
            f"{CALLS} results {verdict}: the largest error is {result.largest_error:.1g}.",
            "green" if result.correct else "bold red",
        )
        bars = result.profile.waterfall(width=min(terminal.out.width, 100))
        terminal.say_lines(bars.translate(_ASCII_BARS) if terminal.out.options.ascii_only else bars)
        terminal.say()
    terminal.say("Who held the device", "bold")
    terminal.say_lines(f"{timeline}\n")
    if info.emulated:
        terminal.say(
            "This ran on Qualcomm's NPU emulator, so the times are not an NPU's.",
            "yellow",
        )
    else:
        terminal.say(f"This ran on QNN's {info.name.upper()} backend.")
    if trace_id:
        terminal.say(f"The trace's id is {trace_id}.")
    else:
        terminal.say("Set OTEL_EXPORTER_OTLP_ENDPOINT to see these ops as spans in Jaeger.")


def _picture(image: Array, lines: int = 11) -> str:
    """Draw a 2-D array as `lines` lines of ASCII art, with one character for each column.

    A character shows the brightest of the pixels that it covers.
    """
    rows = np.stack([band.max(axis=0) for band in np.array_split(np.nan_to_num(image), lines)])
    levels = (rows / max(rows.max(), 1e-6)).clip(0, 1) * (len(_SHADES) - 1)
    return "\n".join(f"  {''.join(row)}".rstrip() for row in _SHADES[levels.astype(int)])
