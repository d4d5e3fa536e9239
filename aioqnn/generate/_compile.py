"""Compiles a language model's ONNX export into a folder that loads with no compiler."""

import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from .._model.decoder import StepModel, Table
from .._model.host_work import log_host_work
from .._model.model import Model, Target
from .._model.options import ModelOptions, Verify
from .._model.parts import SplitModel
from .._model.source import Source
from .._prepare.ahead import Compiled, compile_ahead, each_size
from .._prepare.export import export, write_files
from .._tasks.workers import offload
from ..errors import InputError
from ._compiled import MANIFEST, TABLES, VERSION, CompiledExport, step_file
from ._export import Export, check_unquantized, checked_steps, step_model
from ._folders import BESIDE_AN_EXPORT, find_model
from ._settings import name_of


async def compile_language_model(
    source: Path,
    folder: Path,
    target: Target,
    context_length: int | None,
    options: ModelOptions,
    embed: bool | None,
) -> tuple[list[Model | SplitModel], list[Path], Path]:
    """Compile the ONNX language model in `source` for `target`, and write it to `folder`.

    `context_length` is the most tokens that it will take. None means the model's own limit, up to
    2,048. `options` says how the model is rewritten and checked, and whether nodes may run on the
    host. `embed` says whether each context binary goes inside its ONNX file, and None does that up
    to 1 GB.

    The model is compiled once for single tokens, and once for chunks of a prompt. This returns
    those compiled models, the paths of their files, and the path of the manifest, a JSON file that
    describes the folder. It raises `InputError` if `source` is compiled already, or if `folder` is
    the model's own.
    """
    found = await offload(find_model, source)
    if not isinstance(found, Export) or isinstance(found, CompiledExport):
        raise InputError(f"{source} is compiled already. Give the model's ONNX export.")
    if await offload(folder.samefile, found.text.folder):
        raise InputError(f"{folder} is the model's own folder. Give --output another.")
    model = await step_model(found, context_length, target.backend)

    async def compile_step(dims: dict[str, int], verify: Verify, _: Compiled | None) -> Compiled:
        its = options._replace(verify=verify)
        return await compile_ahead(model.onnx, target, dims, None, its, measures_limits=False)  # type: ignore[arg-type]

    compiled = await checked_steps(model, options.verify, compile_step)
    steps = {chunk_length: each_size(one)[()] for chunk_length, one in compiled.items()}
    for step in steps.values():
        graph = step if isinstance(step, SplitModel) else step.graphs[0]
        check_unquantized(found.path, [port.info for port in (*graph.inputs, *graph.outputs)])
    log_host_work(steps[1], name_of(source))
    await offload(
        (folder / MANIFEST).unlink, True
    )  # it is written last, so that it vouches for all
    files: list[Path] = []
    for chunk_length, step in steps.items():
        files += await export(step, folder / step_file(chunk_length), format="onnx", embed=embed)
    await offload(_write_the_rest, found.text.folder, folder, model, [*steps])
    return [*steps.values()], files, folder / MANIFEST


def _write_the_rest(
    source: Path, folder: Path, model: StepModel, chunk_lengths: Sequence[int]
) -> None:
    """Write to `folder` the files that a compiled language model needs besides its compiled graphs.

    The configuration and the tokenizer are copied from the folder `source`. One file gets the
    tensors of `model` that depend only on positions, such as RoPE's tables and causal masks. The
    manifest lists the `chunk_lengths` that were compiled, which are the numbers of new tokens in a
    call.
    """
    files: dict[Path, Iterable[bytes | memoryview]] = {
        folder / file.name: Source.of_file(file).chunks()
        for pattern in BESIDE_AN_EXPORT
        for file in source.glob(pattern)
    }
    np.savez(tables := io.BytesIO(), *(one.values for one in model.tables.values()))
    manifest = {
        "version": VERSION,
        "context_length": model.length,
        "chunk_lengths": chunk_lengths,
        "cache": [{"past": one.past, "new": one.new} for one in model.cache],
        "tables": [
            {"name": name, **({"axis": one.axis} if isinstance(one, Table) else {"rank": one.rank})}
            for name, one in model.tables.items()
        ],
    }
    files[folder / TABLES] = [tables.getvalue()]
    files[folder / MANIFEST] = [json.dumps(manifest, indent=1).encode()]
    write_files(files)
