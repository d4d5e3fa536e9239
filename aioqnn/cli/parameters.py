"""The parameters that several commands share."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from aioqnn.errors import InputError

# A comma parts two settings only after a size: exporters write names such as "Min(512, s0)".
_SETTING = r"(.*?=\s*-?\d+\s*|.+)(?:,|$)"

ModelArgument = Annotated[
    Path,
    Argument(metavar="MODEL", help="A context binary, an ONNX model, a DLC or a model library."),
]
BackendOption = Annotated[
    str, Option("--backend", metavar="NAME", help="htp, cpu, gpu, dsp, hta, or a library's path.")
]
SocOption = Annotated[
    str | None,
    Option("--soc", metavar="SOC", help="A SoC's name or number, if not this device's own."),
]
DimOption = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=SIZE", help="Fix a free ONNX dimension. Give it once for each."),
]
GraphOption = Annotated[
    str | None, Option("--graph", metavar="NAME", help="Which graph, in a model that has several.")
]
InputOption = Annotated[
    list[str] | None,
    Option("--input", metavar="[NAME=]PATH", help="A .npy, .npz or raw file, in place of samples."),
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def parse_dims(settings: list[str] | None) -> dict[str, int] | None:
    """``["batch=1", "length=16"]`` or ``["batch=1,length=16"]`` as a mapping."""
    dims: dict[str, int] = {}
    for setting in (part for each in settings or () for part in re.findall(_SETTING, each) or [""]):
        name, _, size = (word.strip() for word in setting.rpartition("="))
        if not (name and size.isdecimal() and len(size) < 11 and int(size) > 0):
            raise InputError(
                f'--dim needs a name and a size above 0, such as batch_size=1, and got "{setting}".'
            )
        if dims.setdefault(name, int(size)) != int(size):
            raise InputError(f'--dim gives "{name}" two sizes, {dims[name]} and {size}.')
    return dims or None
