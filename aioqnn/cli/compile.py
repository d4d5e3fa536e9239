"""``aioqnn compile``: a model for a chosen SoC, written to a file."""

import os
from pathlib import Path
from typing import Annotated, Any

from rich import filesize
from typer import Option

from aioqnn._model.host_work import log_host_work
from aioqnn._model.model import Model
from aioqnn._model.options import ModelOptions
from aioqnn._model.parts import SplitModel, binaries_of
from aioqnn._model.sizes import SizedModel
from aioqnn._prepare.choice import prepare_any
from aioqnn._prepare.export import export
from aioqnn._prepare.policy import announce
from aioqnn._prepare.target import make_target
from aioqnn._qnn.socs import soc_name
from aioqnn.cli import running, terminal
from aioqnn.cli.output_files import make_folder
from aioqnn.cli.parameters import JsonOption, Loading, ModelArgument, with_loading
from aioqnn.errors import InputError, ModelError

_OTHER_FORMATS = (".dlc", ".so", ".dll", ".tflite", ".pte")
_NO_FALLBACK = (
    "A bare context binary cannot hold nodes for the host, so to use the fallback, end the "
    "output's name in .onnx."
)


@with_loading(without=("performance",))
def compile(
    model: ModelArgument,
    output: Annotated[
        str | None,  # a Path would drop the slash that tells of a folder
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A name that ends in .onnx gets an EPContext model, and any other the bare "
            "context binary.  [default: <MODEL's stem>_ctx.onnx]",
        ),
    ] = None,
    embed: Annotated[
        bool | None,
        Option(
            "--embed/--no-embed",
            show_default=False,
            help="Whether an EPContext model holds its binary, or has it beside it as "
            "<stem>_qnn.bin.  [default: it holds up to 1 GB]",
        ),
    ] = None,
    *,
    loading: Loading,
    as_json: JsonOption = False,
) -> None:
    """Compile a model to a context binary or an EPContext model."""
    given, soc, path = loading.arguments(), loading.soc, _destination(model, output)
    as_onnx = path.suffix.lower() == ".onnx"
    fallback = given["fallback"] if as_onnx else None  # a bare binary cannot hold host parts
    options = ModelOptions(fallback, given["verify"], given["rewrite"])
    if embed is not None and not as_onnx:
        raise InputError("--embed and --no-embed are for an output whose name ends in .onnx.")

    async def work() -> dict[str, Any]:
        target = await make_target(loading.backend, soc, given["options"])
        with terminal.progress(f"Compiling {model.name} for {target.describe()}"):
            try:
                compiled = await prepare_any(
                    model, target, dims=given["dims"], pad=given["pad"], options=options
                )
                announce(compiled.accuracy, options.policy)
            except ModelError as error:
                if as_onnx or 'fallback="cpu"' not in error.args[0]:
                    raise
                message = f"{error.args[0]} {_NO_FALLBACK}"
                raise ModelError(message, code=error.code, log=error.log) from None
            log_host_work(compiled, model.name)
            if given["options"] and not compiled.cache:
                raise InputError(
                    f"{model} is already compiled, so --optimization and --vtcm-mb cannot change "
                    "it. Start from its source."
                )
            each = _by_path(compiled, model, path)
            binaries = [binary for one in each.values() for binary in binaries_of(one)]
            info = binaries[0].info if binaries else None
            made_for = soc_name(info.soc) if info and info.soc else None
            if soc and not compiled.cache and made_for != target.soc_name:
                raise ModelError(
                    f"{model} is already compiled, for {made_for or 'a SoC that it does not name'}"
                    f", and cannot be compiled again for {target.soc_name}. Start from its source."
                )
            files: list[Path] = []
            for its_path, one in each.items():
                files += await export(
                    one, its_path, format="onnx" if as_onnx else "binary", embed=embed
                )
        kind = "EPContext ONNX" if as_onnx else "context binary"
        size = sum(one.binary.size for one in binaries)
        if not binaries:  # all of it runs on the host
            kind, size = "ONNX", sum(file.stat().st_size for file in files)
        return {
            "files": list(map(str, files)),
            "format": kind,
            "size": size,
            "backend": target.backend,
            "soc": made_for,
            "sdk": info.build_id if info else target.build_id,
            "cache": compiled.cache,
        }

    report = running.run(work())
    if as_json:
        terminal.print_json(report)
    elif report["format"] == "ONNX":
        terminal.say(
            f"Wrote {' and '.join(report['files'])}: plain ONNX, since nothing was compiled. "
            "All of it runs on the host."
        )
    else:
        terminal.say(
            f"Wrote {' and '.join(report['files'])}: {report['format']}, "
            f"{filesize.decimal(report['size'])}, for {report['soc'] or report['backend']}, "
            f"by SDK {report['sdk']}."
        )


def _by_path(
    compiled: Model | SplitModel | SizedModel, model: Path, path: Path
) -> dict[Path, Model | SplitModel]:
    """Of several sizes, each goes to a file of its own, such as ``model_ctx_64.onnx``."""
    if not isinstance(compiled, SizedModel):
        return {path: compiled}
    stems = {size: f"{path.stem}_{'x'.join(map(str, size))}" for size in compiled.models}
    return {
        _destination(model, str(path.with_stem(stems[size]))): one
        for size, one in compiled.models.items()
    }


def _destination(model: Path, output: str | None) -> Path:
    """A compile can take minutes, so what is sure to fail afterwards fails first."""
    path = Path(os.path.expanduser(output or ""))
    if not output or output.endswith(("/", os.sep)) or path.is_dir():
        path /= f"{model.stem}_ctx.onnx"
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --output a file's name, such as model.bin.")
    if path.exists() and model.exists() and path.samefile(model):
        raise InputError(f"{path} is the model itself. Give --output another name.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"aioqnn does not write {path.suffix} files. "
            "End the name in .onnx for an EPContext model, or in .bin for a context binary."
        )
    make_folder(path.parent)
    return path
