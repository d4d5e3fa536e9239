"""Which `Runner` a loaded graph gets."""

from .._runtime.engine import Engine
from .._runtime.placing import Placed, PlacedGraph
from .runner import Runner
from .single import SingleRunner


def runner_for(engine: Engine, label: str, placed: Placed) -> tuple[str, Runner]:
    """The graph's name and its runner. `label` is the model's name."""
    if isinstance(placed, PlacedGraph):
        return placed.interface.name, SingleRunner(engine, placed.native, placed.interface)
    from .parts import PartsRunner  # most programs never load such a model

    return placed.model.name, PartsRunner(engine, label, placed)
