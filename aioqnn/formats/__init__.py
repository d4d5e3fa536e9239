"""Model files: recognising them, and turning each into the context binary that the runtime loads.

Of this package only `inspect` and its results are public, as ``aioqnn.inspect``.
"""

from ._export import export
from ._inspect import GraphInfo, ModelInfo, inspect
from ._interface import GraphInterface, Port
from ._model import Model, Stage, Target
from ._prepare import prepare
from ._source import ModelSource, name_of
from ._target import make_target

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
