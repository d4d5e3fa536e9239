"""Builds the right `Runner` for a loaded graph."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._dispatch.call import Call
from .._model.interface import Port
from .._runtime.engine import Engine
from .._runtime.placing import Placed, PlacedGraph, PlacedSizes
from .._tasks.workers import import_off_loop
from .limits import LimitsRunner
from .runner import Runner
from .single import SingleRunner

if TYPE_CHECKING:
    from .._runtime.jit import Jit


async def runner_with_jit(jit: "Jit", placed: Placed | None, call: Call) -> Runner:
    """Build the runner of a plain ONNX model whose calls are checked, or may have new shapes.

    `jit` holds the original model and its session on the CPU, for checks and later compiles.
    `placed` is what its load has put on the device, or None if nothing is compiled yet. `call` is
    that load.
    """
    await import_off_loop([f"{__package__}.{name}" for name in ("plain_onnx", "parts")])
    from .plain_onnx import runner_for_onnx

    engine, label = jit.engine, jit.name
    return await runner_for_onnx(jit, placed, call, lambda one: runner_for(engine, label, one)[1])


def runner_for(engine: Engine, label: str, placed: Placed) -> tuple[str, Runner]:
    """Build the runner for a model that is on the device. Returns its graph's name and the runner.

    `placed` is one graph, a model of several parts, or several sizes of either, loaded on `engine`.
    `label` is the model's name, for errors. The runner does not compare calls with the CPU, but
    refuses inputs beyond any limits that the compiled model records.
    """
    if isinstance(placed, PlacedGraph):
        single = SingleRunner(engine, placed.native, placed.interface)
        return placed.interface.name, _within_limits(single, label, placed.interface.inputs)
    if isinstance(placed, PlacedSizes):
        from .shapes import ShapesRunner

        named = {size: runner_for(engine, label, one) for size, one in placed.each.items()}
        runners = {size: runner for size, (_, runner) in named.items()}
        return named[max(named)][0], ShapesRunner(
            placed.sizes, placed.cuts, placed.padding, runners
        )
    from .parts import PartsRunner  # most programs never load such a model

    parts = PartsRunner(engine, label, placed)
    return placed.model.name, _within_limits(parts, label, placed.model.inputs)


def _within_limits(runner: Runner, label: str, inputs: Sequence[Port]) -> Runner:
    is_limited = any(port.limit is not None or port.floors for port in inputs)
    return LimitsRunner(runner, label, inputs) if is_limited else runner
