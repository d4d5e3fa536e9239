"""Model files: recognising them, and turning each into the context binary that the runtime loads.

Of this package only `inspect` and its results are public, as ``aioqnn.inspect``.
"""

from ._compile.export import export
from ._compile.inspect import GraphInfo, ModelInfo, inspect
from ._compile.padding.choice import prepare_any
from ._compile.prepare import prepare
from ._compile.target import make_target
from ._model.announce import announce
from ._model.evidence import Evidence
from ._model.host_work import log_host_work
from ._model.interface import GraphInterface, Port
from ._model.model import Model, Stage, Target
from ._model.options import Fallback, ModelOptions, Verify
from ._model.parts import HostPart, NpuPart, Part, SplitModel, binaries_of, parts_of
from ._model.report import AccuracyReport, Culprit, LayerAccuracy, OutputAccuracy
from ._model.sizes import Cut, Dims, Size, SizedModel, Sizes, cut_back, padding_share
from ._model.source import ModelSource, Source, name_of

__all__ = [
    "AccuracyReport",
    "Culprit",
    "Cut",
    "Dims",
    "Evidence",
    "Fallback",
    "GraphInfo",
    "GraphInterface",
    "HostPart",
    "LayerAccuracy",
    "Model",
    "ModelInfo",
    "ModelOptions",
    "ModelSource",
    "NpuPart",
    "OutputAccuracy",
    "Part",
    "Port",
    "Size",
    "SizedModel",
    "Sizes",
    "Source",
    "SplitModel",
    "Stage",
    "Target",
    "Verify",
    "announce",
    "binaries_of",
    "cut_back",
    "export",
    "inspect",
    "log_host_work",
    "make_target",
    "name_of",
    "padding_share",
    "parts_of",
    "prepare",
    "prepare_any",
]
