"""The parameters that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Argument, Option

from aioqnn._qnn.power import MODES, PerformanceMode
from aioqnn.errors import InputError
from aioqnn.options import HtpOptions

# A comma separates two settings only after a size: exporters write names such as "Min(512, s0)".
_SETTING = r"(.*?=\s*\[?\s*-?\d+\s*(?:,\s*-?\d+\s*)*\]?\s*|.+)(?:,|$)"

ModelArgument = Annotated[
    Path,
    Argument(
        metavar="MODEL",
        help="A context binary, ONNX, DLC, model library, ZIP or folder.",
    ),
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
    Option(
        "--dim",
        metavar="NAME=SIZE",
        help="Fix a free ONNX dimension. Give it once for each. With several sizes, as in "
        "length=16,64, a call is padded to the smallest that fits.",
    ),
]
PadOption = Annotated[
    list[str] | None,
    Option("--pad", metavar="NAME=VALUE", help="What to pad an input with, if not 0."),
]
FallbackOption = Annotated[
    Literal["cpu", "none"] | None,
    Option(
        "--fallback",
        help="Run on the host what the backend refuses or gets wrong, or with none, fail.  "
        "[default: cpu, but none in a check]",
    ),
]
VerifyOption = Annotated[
    bool | None,
    Option(
        "--verify/--no-verify",
        show_default=False,
        help="Fail if an ONNX model cannot be compared with the CPU, or check nothing.  "
        "[default: compare where that is possible]",
    ),
]
NoRewriteOption = Annotated[
    bool, Option("--no-rewrite", help="Compile an ONNX model's nodes as they are written.")
]
PerformanceOption = Annotated[
    PerformanceMode | None,
    Option(
        "--performance",
        metavar="MODE",
        help=f"The NPU's power mode: {', '.join(MODES)}.  [default: burst in bench and profile]",
    ),
]
OptimizationOption = Annotated[
    int | None,
    Option(
        "--optimization",
        min=1,
        max=3,
        metavar="1|2|3",
        help="1 compiles fastest, and 3 runs fastest.",
    ),
]
VtcmOption = Annotated[
    int | None,
    Option(
        "--vtcm-mb", min=0, max=64, metavar="MB", help="On-chip memory to compile for. 0 is all."
    ),
]
GraphOption = Annotated[
    str | None, Option("--graph", metavar="NAME", help="Which graph, in a model that has several.")
]
InputOption = Annotated[
    list[str] | None,
    Option("--input", metavar="[NAME=]PATH", help="A .npy, .npz or raw file, in place of samples."),
]
InputsArgument = Annotated[
    list[str] | None,
    Argument(
        metavar="INPUT",
        help="A .npy, .npz or raw file, or a folder of them, as PATH or NAME=PATH. An array may "
        "hold many inputs along its first axis.",
    ),
]
#: Where inputs are arguments, --input is accepted too, since `bench` and `profile` spell it so.
HiddenInputOption = Annotated[list[str] | None, Option("--input", hidden=True)]
InputListOption = Annotated[
    Path | None,
    Option("--input-list", "--input_list", help="A qnn-net-run list: one line for each call."),
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]


class Loading(NamedTuple):
    """The values of the options that say how to load a model, kept as they were typed.

    Every command that loads a model shares them. There is a field for each of --backend, --soc,
    --dim, --pad, --fallback, --verify, --no-rewrite, --optimization, --vtcm-mb and --performance.
    """

    backend: BackendOption = "htp"
    soc: SocOption = None
    dim: DimOption = None
    pad: PadOption = None
    fallback: FallbackOption = None
    verify: VerifyOption = None
    no_rewrite: NoRewriteOption = False
    optimization: OptimizationOption = None
    vtcm_mb: VtcmOption = None
    performance: PerformanceOption = None

    def arguments(self) -> dict[str, Any]:
        """Parse these command-line options into keyword arguments for `Backend.load`.

        The keys are "dims", "pad", "fallback", "verify", "rewrite" and "options". The backend, the
        SoC and the performance mode are left out, since they belong to the `Backend`.
        """
        return {
            "dims": parse_dims(self.dim),
            "pad": _parse_pad(self.pad),
            "fallback": None if self.fallback == "none" else "cpu",
            "verify": self.verify,
            "rewrite": not self.no_rewrite,
            "options": self.compile_options(),
        }

    def compile_options(self) -> HtpOptions | None:
        given: dict[str, Any] = {"optimization": self.optimization, "vtcm_mb": self.vtcm_mb}
        return None if {*given.values()} == {None} else HtpOptions(**given)


def with_loading(*, without: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Any]:
    """Make a decorator that gives a Typer command the shared options for loading a model.

    Each field of `Loading` that is not named in `without` becomes an option. The command receives
    their values together, in its parameter ``loading``.
    """
    fields = inspect.signature(Loading).parameters
    shared = [field for name, field in fields.items() if name not in without]

    def decorate(command: Callable[..., None]) -> Any:
        @functools.wraps(command)
        def spelt_out(**given: Any) -> None:
            command(loading=Loading(**{one.name: given.pop(one.name) for one in shared}), **given)

        parameters = [
            one.replace(kind=one.KEYWORD_ONLY)
            for own in inspect.signature(command).parameters.values()
            for one in (shared if own.name == "loading" else [own])
        ]
        spelt_out.__annotations__ = {one.name: one.annotation for one in parameters}
        vars(spelt_out)["__signature__"] = inspect.Signature(parameters)
        return spelt_out

    return decorate


def parse_dims(settings: list[str] | None) -> dict[str, int | list[int]] | None:
    """Parse the values of --dim into a size, or a list of sizes, for each dimension's name.

    ``["batch=1", "length=16,64"]`` and ``["batch=1,length=16,64"]`` both give ``{"batch": 1,
    "length": [16, 64]}``. A list of one size is typed in brackets, as ``length=[16]``. Returns None
    if there are no values.
    """
    dims: dict[str, int | list[int]] = {}
    for setting in (part for each in settings or () for part in re.findall(_SETTING, each) or [""]):
        name, _, value = (word.strip() for word in setting.rpartition("="))
        words = [word.strip() for word in value.removeprefix("[").removesuffix("]").split(",")]
        if not (name and all(word.isdecimal() and len(word) < 11 and int(word) for word in words)):
            raise InputError(
                f'--dim needs a name and a size above 0, such as batch_size=1, and got "{setting}".'
            )
        sizes = int(value) if value.isdecimal() else list(map(int, words))
        if dims.setdefault(name, sizes) != sizes:
            raise InputError(
                f'--dim gives "{name}" two sizes, {dims[name]} and {sizes}. To load several, '
                "list them after one name, as in length=16,64."
            )
    return dims or None


def _parse_pad(settings: list[str] | None) -> dict[str, float] | None:
    pad: dict[str, float] = {}
    for setting in (part for each in settings or () for part in each.split(",")):
        name, _, value = (word.strip() for word in setting.rpartition("="))
        try:
            number = int(value) if value.lstrip("-").isdecimal() else float(value)
        except ValueError:
            name = ""
        if not name:
            raise InputError(
                f'--pad needs an input and a number, such as input_ids=1, and got "{setting}".'
            )
        if name in pad:
            raise InputError(f'--pad names "{name}" twice. Give it one value.')
        pad[name] = number
    return pad or None
