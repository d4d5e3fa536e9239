"""What a child process is asked to compile, and what it answers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..._model.interface import GraphInterface
from ..._model.model import Stage, Target
from ..._model.options import DEFAULTS, ModelOptions
from ..._model.source import Source

#: The name in the scratch folder of the context binary of a model that is compiled whole.
BINARY = "compiled.bin"
#: The line of progress that says that the CPU has run the model, while its compile goes on.
RAN_ON_CPU = "Still compiling it, and it has run on the CPU"


class CompileSpec(NamedTuple):
    """Says which model file the child process is to compile, and how.

    It has the file, the model's name for errors (`label`), the size of each open dimension, the
    target and the options of the load.
    """

    source: Source
    label: str
    dims: Mapping[str, int]
    target: Target
    options: ModelOptions = DEFAULTS
    #: The prepared model's nodes that must run on the host, each with a phrase that says why.
    host: Mapping[str, str] = {}
    #: Whether even a part that is too small to be worth a call stays on the backend.
    every_part: bool = False


class Built(NamedTuple):
    """What one compile wrote: a single graph, or an EPContext model of several parts."""

    #: Without `graph`: an EPContext model with `PartNotes`, and its context binaries beside it.
    file: Path
    #: The only graph, if the backend takes the model whole. Its binary is then `BINARY`.
    graph: GraphInterface | None
    #: The steps that composing it from a DLC file took.
    stages: Sequence[Stage] = ()
