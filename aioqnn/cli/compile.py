"""``aioqnn compile``: a model for a chosen SoC, written to a file."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from aioqnn import formats
from aioqnn.cli import running, terminal
from aioqnn.cli.parameters import (
    BackendOption,
    DimOption,
    JsonOption,
    ModelArgument,
    SocOption,
    parse_dims,
)
from aioqnn.errors import InputError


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
    """Compile a model to a context binary, or to an EPContext model that ONNX Runtime also runs."""
    dims, path = parse_dims(dim), output or Path(f"{model.stem}_ctx.onnx")
    _check_output(model, path)

    async def work() -> dict[str, Any]:
        target = await formats.make_target(backend, soc)
        with terminal.progress(f"Compiling {model.name} for {target.describe()}"):
            compiled = await formats.prepare(model, target, dims=dims)
            path.parent.mkdir(parents=True, exist_ok=True)
            as_onnx = path.suffix.lower() == ".onnx"
            files = await formats.export(
                compiled, path, format="onnx" if as_onnx else "binary", embed=embed
            )
        written = await formats.inspect(path)
        return {
            "files": list(map(str, files)),
            **{
                fact: getattr(written, fact) for fact in ("format", "size", "backend", "soc", "sdk")
            },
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
