"""Gives a language model's export as a `StepModel`, from the cache or from a child.

The edited model holds no weights: it points into the user's own files.
"""

import hashlib
import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from ..._tasks.workers import offload
from ...errors import ModelError
from .. import cache
from .._model.decoder import CacheTensor, StepModel
from .._model.model import Stages
from .._model.source import Member, Source
from . import child, store
from .entry import Contents
from .onnx_job import import_compiler
from .prepare import examine
from .turns import Later, in_turn

#: It is part of the key. Raise it when the edits change.
VERSION = 1

_EXPORT = "export.onnx"


async def prepare_step(path: Path, length: int) -> StepModel:
    """`length` is the most tokens that its cache and one step hold."""
    return await in_turn(await offload(_step, path, length))


def _step(path: Path, length: int) -> StepModel | Later[StepModel]:
    source = Source.of_file(path)
    found = examine(source, None)
    if found.recipe is None or found.format != "ONNX":
        raise ModelError(f"{path} is not a plain ONNX model. Give the folder as it was exported.")
    files = {_EXPORT: source, **found.recipe.weights}
    parts = ["step", VERSION, length, {name: cache.sha256_of(file) for name, file in files.items()}]
    entry = cache.path_of(hashlib.sha256(json.dumps(parts).encode()).hexdigest())

    def model_of(contents: Contents) -> StepModel:
        notes = contents.notes["step"]
        onnx = Source.of(b"".join(contents.main.chunks()))
        tables = {
            name: np.load(io.BytesIO(b"".join(file.chunks())))
            for name, file in (contents.files or {}).items()
        }
        member = Member(f"{path.parent.name}.step", source.label, files)
        return StepModel(
            onnx._replace(member=member), [CacheTensor(*one) for one in notes["cache"]], tables
        )

    def run() -> StepModel:
        if kept := store.find(entry, Stages()):  # by another load, while this one waited
            return model_of(kept)
        with child.scratch_folder() as scratch:
            weights = {name: file for name, file in files.items() if name != _EXPORT}
            copy = source._replace(member=Member(_EXPORT, source.label, weights)).on_disk(scratch)
            arguments = copy, source.label, length
            onnx, tensors, tables = child.run(scratch, f"edit {source.label}", _edit, *arguments)
        saved = {}
        for name, table in tables.items():
            np.save(file := io.BytesIO(), table)
            saved[name] = Source.of(file.getvalue())
        notes = {"step": {"version": VERSION, "cache": tensors}}
        about = {"name": f"{path.parent.name} (step)", "dims": {"length": length}}
        contents = Contents(Source.of(onnx), (), saved, notes)
        return model_of(store.keep(entry, contents, about, source.label, cache.limit()))

    kept = store.find(entry, Stages())
    return model_of(kept) if kept else Later(entry, run)


def _edit(source: Source, label: str, length: int) -> Any:
    import_compiler(label)
    from .decoder_trial import edited

    return edited(source, label, length)
