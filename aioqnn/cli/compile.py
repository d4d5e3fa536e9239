"""``aioqnn compile``: a model for a chosen SoC, written to a file."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from aioqnn import formats
from aioqnn._qnn.socs import soc_name
from aioqnn.cli import running, terminal
from aioqnn.cli.parameters import (
    BackendOption,
    DimOption,
    JsonOption,
    ModelArgument,
    SocOption,
    parse_dims,
)
from aioqnn.errors import InputError, ModelError


def compile(
    model: ModelArgument,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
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
    backend: BackendOption = "htp",
    soc: SocOption = None,
    dim: DimOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compile a model to a context binary or an EPContext model."""
    dims, path = parse_dims(dim), output or Path(f"{model.stem}_ctx.onnx")
    _check_output(model, path)
    as_onnx = path.suffix.lower() == ".onnx"

    async def work() -> dict[str, Any]:
        target = await formats.make_target(backend, soc)
        with terminal.progress(f"Compiling {model.name} for {target.describe()}"):
            compiled = await formats.prepare(model, target, dims=dims)
            made_for = soc_name(compiled.info.soc) if compiled.info.soc else None
            if soc and not compiled.cache and made_for != target.soc_name:
                raise ModelError(
                    f"{model} is already compiled, for {made_for or 'a SoC that it does not name'}"
                    f", and cannot be compiled again for {target.soc_name}. Start from its source."
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            files = await formats.export(
                compiled, path, format="onnx" if as_onnx else "binary", embed=embed
            )
        return {
            "files": list(map(str, files)),
            "format": "EPContext ONNX" if as_onnx else "context binary",
            "size": compiled.binary.size,
            "backend": target.backend,
            "soc": made_for,
            "sdk": compiled.info.build_id,
            "cache": compiled.cache,
        }

    report = running.run(work())
    if as_json:
        terminal.print_json(report)
    else:
        terminal.say(
            f"Wrote {' and '.join(report['files'])}: {report['format']}, "
            f"{terminal.size(report['size'])}, for {report['soc'] or report['backend']}, "
            f"by SDK {report['sdk']}."
        )


def _check_output(model: Path, path: Path) -> None:
    """A compile can take minutes, so what is sure to fail afterwards fails first."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --output a file's name, such as model.bin.")
    if path.exists() and model.exists() and path.samefile(model):
        raise InputError(f"{path} is the model itself. Give --output another name.")
