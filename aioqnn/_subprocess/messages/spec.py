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

    `source` is the file, and `label` names the model in errors. `dims` has the length of each open
    dimension, `target` is what to compile for, and `options` are those of the load.

    `host` names the nodes of the rewritten model that must run on the host, each with a phrase that
    says why. A part that is too small to be worth a call to the backend usually moves to the host
    too, and `every_part` keeps it on the backend.
    """

    source: Source
    label: str
    dims: Mapping[str, int]
    target: Target
    options: ModelOptions = DEFAULTS
    host: Mapping[str, str] = {}
    every_part: bool = False


class Built(NamedTuple):
    """Describes the files that one compile wrote: a single graph, or a model of several parts.

    If the backend takes the model whole, `graph` describes its only graph, whose context binary is
    the file named `BINARY` in the compile's folder. `file` is then unused. Otherwise `graph` is
    None, and `file` is the path of an EPContext model of several parts, with its context binaries
    beside it.

    `stages` has the timed steps of composing a whole graph from a DLC file, if that was done.
    """

    file: Path
    graph: GraphInterface | None
    stages: Sequence[Stage] = ()
