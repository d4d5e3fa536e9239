"""Model files: recognising them, and turning each into the context binary that the runtime loads.

Of this package only `inspect` and its results are public, as ``aioqnn.inspect``.
"""

from ._compile.export import export
from ._compile.inspect import GraphInfo, ModelInfo, inspect
from ._compile.prepare import prepare
from ._compile.target import make_target
from ._model.interface import GraphInterface, Port
from ._model.model import Model, Stage, Target
from ._model.source import ModelSource, name_of

__all__ = [
    "GraphInfo",
    "GraphInterface",
    "Model",
    "ModelInfo",
    "ModelSource",
    "Port",
    "Stage",
    "Target",
    "export",
    "inspect",
    "make_target",
    "name_of",
    "prepare",
]
