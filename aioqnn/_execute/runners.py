"""Which `Runner` a loaded graph gets."""

from .._runtime.engine import Engine
from .._runtime.placing import Placed, PlacedGraph, PlacedSizes
from .runner import Runner
from .single import SingleRunner


def runner_for(engine: Engine, label: str, placed: Placed) -> tuple[str, Runner]:
    """The graph's name and its runner. `label` is the model's name."""
    if isinstance(placed, PlacedGraph):
        return placed.interface.name, SingleRunner(engine, placed.native, placed.interface)
    if isinstance(placed, PlacedSizes):
        from .shapes import ShapesRunner

        named = {size: runner_for(engine, label, one) for size, one in placed.each.items()}
        runners = {size: runner for size, (_, runner) in named.items()}
        return named[max(named)][0], ShapesRunner(
            placed.sizes, placed.cuts, placed.padding, runners
        )
    from .parts import PartsRunner  # most programs never load such a model

    return placed.model.name, PartsRunner(engine, label, placed)
