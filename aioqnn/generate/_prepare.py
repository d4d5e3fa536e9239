"""Edits a language model's ONNX export to have a KV cache of fixed size, and caches the result.

A child process does the editing. The edited model holds no weights: it points into the user's own
files.
"""

import importlib.util
import io
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from .._cache import folder as cache
from .._cache.entry import Contents
from .._model.arrays import Array
from .._model.decoder import CacheTensor, CausalMask, Prompt, StepModel, Table
from .._model.links import name_in_hub
from .._model.source import Member, Source
from .._prepare.cached import Miss, cached
from .._prepare.load import examine
from .._subprocess import run as child
from .._subprocess.limit import Later, in_turn
from .._tasks.workers import offload
from ..errors import ModelError

#: The version of the entry's notes, and part of its key.
VERSION = 3

_EXPORT = "export.onnx"


async def prepare_step(
    path: Path, length: int, window: int, bos: int | None, tokenizer: Path
) -> StepModel:
    """Edit the ONNX language model at `path` into one forward pass over `length` tokens of context.

    The result is the edited model, not yet compiled, with a KV cache of fixed size and a sample
    prompt for accuracy checks. It comes from aioqnn's cache folder if it is there. `window` is how
    many recent tokens the model attends to, or 0 for all. If the export's own attention masks do
    not apply that window, the context is shortened to it. The sample prompt starts with the token
    `bos`, unless that is None because the model has none. The prompt is real text if `tokenizer` is
    a tokenizer.json that can be used.
    """
    return await in_turn(await offload(_step, path, length, window, bos, tokenizer))


def _step(
    path: Path, length: int, window: int, bos: int | None, tokenizer: Path
) -> StepModel | Later[StepModel]:
    source, weights = files_of(path)
    files = {_EXPORT: source, **weights}
    has_text = os.access(tokenizer, os.R_OK) and tokenizer.is_file() and _has_tokenizers()
    digests = {name: cache.sha256_of(file) for name, file in files.items()}
    vocabulary = cache.sha256_of(Source.of_file(tokenizer)) if has_text else None

    def read(contents: Contents) -> StepModel:
        return from_contents(contents, Member(f"{path.parent.name}.step", source.label, files))

    def make(miss: Miss) -> StepModel:
        with child.scratch_folder() as scratch:
            member = Member(_EXPORT, source.label, weights)
            copy = source._replace(member=member).on_disk(scratch)
            arguments = copy, source.label, length, window, bos, tokenizer if has_text else None
            doing, function = f"edit {source.label}", "aioqnn._compiler.tasks:edit_decoder"
            (onnx, model), modules = child.run(scratch, doing, function, *arguments)
        name = name_in_hub(source.label) or path.parent.name
        about = {"name": f"{name} (step)", "dims": {"length": model.length}}
        return read(miss.keep(as_contents(onnx, model), about, source.label, modules=modules))

    key = ["step", VERSION, length, window, bos, vocabulary, digests]
    return cached(key, make, read, fingerprinted=True)


def files_of(path: Path) -> tuple[Source, Mapping[str, Source]]:
    """Give the ONNX file at `path`, and the files of its external weights by name.

    This blocks. It raises `ModelError` if the file is anything but a plain ONNX model, such as one
    that is compiled already.
    """
    source = Source.of_file(path)
    if not (export := examine(source, None).plain_onnx):
        raise ModelError(f"{path} is not a plain ONNX model. Give the folder as it was exported.")
    return source, export.weights


def _has_tokenizers() -> bool:
    return importlib.util.find_spec("tokenizers") is not None


def as_contents(onnx: bytes, model: StepModel) -> Contents:
    """Pack a language model that was edited for the NPU into the contents of a cache entry.

    `onnx` is the edited model's bytes. `model` gives what is stored beside them: the names of its
    KV cache's tensors, its context length and dtypes, its sample prompt, and the inputs that depend
    only on positions. Nothing is written yet.
    """
    arrays = {**model.prompt.past, **{name: one.values for name, one in model.tables.items()}}
    saved = {}
    for name, array in arrays.items():
        np.save(file := io.BytesIO(), array)
        saved[name] = Source.of(file.getvalue())
    notes = {
        "version": VERSION,
        "cache": model.cache,
        "axes": {name: one.axis for name, one in model.tables.items() if isinstance(one, Table)},
        "ranks": {
            name: one.rank for name, one in model.tables.items() if isinstance(one, CausalMask)
        },
        "length": model.length,
        "dtypes": model.dtypes,
        "ids": model.prompt.ids,
    }
    return Contents(Source.of(onnx), (), saved, {"step": notes})


def from_contents(contents: Contents, member: Member) -> StepModel:
    """Rebuild a language model with a KV cache of fixed size from a cache entry's `contents`.

    The entry holds no weights. `member` gives the model's file name, and the user's own files from
    which it reads them.
    """

    def array(name: str) -> Array:
        return np.asarray(np.load(io.BytesIO(b"".join((contents.files or {})[name].chunks()))))

    notes = contents.notes["step"]
    tensors = [CacheTensor(*one) for one in notes["cache"]]
    return StepModel(
        Source.of(b"".join(contents.main.chunks()))._replace(member=member),
        tensors,
        {
            **{name: Table(array(name), axis) for name, axis in notes["axes"].items()},
            **{name: CausalMask(array(name), rank) for name, rank in notes["ranks"].items()},
        },
        notes["length"],
        notes["dtypes"],
        Prompt(notes["ids"], {one.past: array(one.past) for one in tensors}),
    )
