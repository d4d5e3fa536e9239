"""``aioqnn inspect``: prints a model's format, inputs and outputs, without loading it."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from rich import filesize
from typer import Argument

from aioqnn._prepare.inspect import ModelInfo
from aioqnn._prepare.inspect import inspect as inspect_model
from aioqnn.cli import running, terminal
from aioqnn.cli.parameters import JsonOption
from aioqnn.tensor import Quantization, TensorInfo


def inspect(
    model: Annotated[Path, Argument(metavar="MODEL", help="A context binary, or an ONNX model.")],
    as_json: JsonOption = False,
) -> None:
    """Show a model's inputs, outputs and format.

    For a compiled model, it also shows the backend, SoC and SDK that it was compiled for. For a
    plain ONNX model, it shows the ops, the open dimensions and how to load it.
    """
    info = running.run(inspect_model(model))
    if as_json:
        terminal.print_json(_as_json(info))
        return
    if info.format == "ONNX":
        _print_plain(info)
        return
    architecture = f" (Hexagon v{info.architecture})" if info.architecture else ""
    terminal.print_facts(
        {
            "format": f"{info.format}, {filesize.decimal(info.size)}",
            "backend": info.backend,
            "SoC": f"{info.soc or 'not recorded'}{architecture}",
            "SDK": f"{info.sdk} (API {terminal.dotted(info.api_version)})",
        }
    )
    for graph in info.graphs.values():
        terminal.say()
        terminal.say(f"graph {graph.name}", "bold")
        sides = {"input": graph.inputs, "output": graph.outputs}
        terminal.print_table(
            ["", "name", "shape", "dtype", "stored as", "quantization"],
            [
                (
                    side,
                    name,
                    each.shape,
                    each.dtype,
                    each.storage_dtype,
                    _quantization_text(each.quantization),
                )
                for side, tensors in sides.items()
                for name, each in tensors.items()
            ],
        )
        if len(graph.parts) > 1:
            terminal.say()
            terminal.print_table(
                ["part", "runs on", "nodes", "why"],
                [
                    (number, part.backend, len(part.nodes) or "", part.reason or "")
                    for number, part in enumerate(graph.parts, 1)
                ],
            )


def _print_plain(info: ModelInfo) -> None:
    terminal.print_facts(
        {
            "format": f"ONNX, not compiled, {filesize.decimal(info.size)}",
            "quantization": info.quantization or "none",
            "open dimensions": ", ".join(info.dims) or "none",
            "nodes": sum(info.ops.values()),
            "ops": ", ".join(f"{count} {kind}" for kind, count in info.ops.items()),
        }
    )
    terminal.say()
    (graph,) = info.graphs.values()
    terminal.print_table(
        ["", "name", "shape", "dtype"],
        [
            (side, name, f"({', '.join(str(size or '?') for size in each.shape)})", each.dtype)
            for side, tensors in {"input": graph.inputs, "output": graph.outputs}.items()
            for name, each in tensors.items()
        ],
    )
    terminal.say()
    terminal.say(f"To load it{', with sizes of your choice' * bool(info.dims)}:", "bold")
    terminal.say(f"  {info.command}")


def _quantization_text(quantization: Quantization | None) -> str:
    if quantization is None:
        return ""
    if quantization.axis is not None:
        return f"a scale for each index of axis {quantization.axis}"
    return f"scale {quantization.scale:.6g}, zero point {quantization.zero_point}"


def _as_json(info: ModelInfo) -> dict[str, Any]:
    def tensor(each: TensorInfo) -> dict[str, Any]:
        dtypes = {"dtype": str(each.dtype), "storage_dtype": str(each.storage_dtype)}
        return dataclasses.asdict(each) | dtypes

    graphs = [
        {
            "name": graph.name,
            "inputs": list(map(tensor, graph.inputs.values())),
            "outputs": list(map(tensor, graph.outputs.values())),
            "parts": list(map(dataclasses.asdict, graph.parts)),
        }
        for graph in info.graphs.values()
    ]
    return vars(info) | {"graphs": graphs}
