"""Gives a model's context binary from the cache, or compiles it into the cache."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from .._cache import entry, store
from .._cache import folder as cache
from .._cache.contents import model_of
from .._cache.entry import Contents
from .._compiler import dlc as composer
from .._formats.onnx.dims import check_not_empty, checked_dims
from .._formats.onnx.interface import dtype_of
from .._formats.onnx.reader import OnnxModel, Value
from .._formats.onnx.sizes import check_sizes, sized_tensors
from .._formats.recognise import Format, check_not_a_stand_in
from .._model.interface import refusing_nan
from .._model.model import Model, Stages, Target
from .._model.options import ModelOptions
from .._model.parts import SplitModel
from .._model.source import Source
from .._subprocess import run as child
from .._subprocess.limit import Later
from .._subprocess.messages.job import BINARY, Job
from .._subprocess.messages.record import Record, Request
from .._words import DOWNLOAD_AGAIN
from ..errors import BackendNotFoundError, InputError, ModelError, UnsupportedError
from .compile_onnx import Checked, checked, record_in, report_of, unchecked
from .row_notes import rows_in


class Recipe(NamedTuple):
    """A model that has to be compiled, and the other files that are part of it."""

    source: Source
    format: Format
    inputs: Sequence[Value] = ()
    weights: Mapping[str, Source] = {}
    quantized_inputs: Collection[str] = ()
    tensors: Sequence[tuple[str, Value, int]] = ()
    not_numeric: Sequence[Value] = ()

    @classmethod
    def of_onnx(cls, source: Source, model: OnnxModel) -> "Recipe":
        weights = {}
        for name, size in model.weight_files().items():
            weights[name] = file = source.beside(name, "weights")
            if file.size < size:
                raise ModelError(
                    f"{file.label} has {file.size:,} bytes, and {source.label} needs {size:,} "
                    f"there: it is truncated, or a Git LFS pointer. {DOWNLOAD_AGAIN}"
                )
            with file.open() as view:
                check_not_a_stand_in(view, file.label)
        inputs, quantized = model.inputs, model.quantized_inputs()
        tensors = sized_tensors(model, model.inner_values())
        return cls(source, "ONNX", inputs, weights, quantized, tensors, model.not_numeric())


def compiled(
    recipe: Recipe,
    target: Target,
    dims: Mapping[str, int] | None,
    options: ModelOptions,
    digest: str | None,
    rebuild: bool,
    stages: Stages,
) -> Model | SplitModel | Later[Model | SplitModel]:
    source, limit = recipe.source, cache.limit()
    if recipe.format == "model library" and source.path is None:
        raise InputError("a model library is loaded by its path, and this one was given as bytes.")
    for value in recipe.not_numeric:  # before a compile, whose error would advise the fallback
        dtype_of(source.label, value)
    if not options.fallback:
        check_not_empty(source.label, recipe.inputs)
    sizes = checked_dims(source.label, recipe.inputs, dims)
    check_sizes(source.label, recipe.tensors, sizes)
    with stages.timing("hash"):
        path = cache.path_of(
            _key(recipe, digest or cache.sha256_of(source), target, sizes, options)
        )

    job = Job(source, source.label, sizes, target, options)
    request = Request.of(job, recipe.inputs) if recipe.format == "ONNX" else None

    def cached() -> Checked | None:
        """What the cache has, unless it has to be compiled again."""
        found = None if rebuild else store.find(path, stages)
        if found is None:
            return None
        record = record_in(found) if recipe.format == "ONNX" else Record()
        return Checked(found, record, False) if record else None

    def build() -> Model | SplitModel:
        with store.locked(path):
            built = cached()  # another load may have made it
            if not built or not built.record.answers(request):
                try:
                    found = built.contents if built else None
                    built = _build(recipe, job, request, found, path, limit, stages)
                except (BackendNotFoundError, UnsupportedError) as error:
                    if not (built and request and request.is_default):
                        raise
                    built = unchecked(job, request, built, error)
        return _model(recipe, target, request, built, stages)

    if (built := cached()) and built.record.answers(request):
        return _model(recipe, target, request, built, stages)
    return Later(path, build)


def _model(
    recipe: Recipe,
    target: Target,
    request: Request | None,
    built: Checked,
    stages: Stages,
) -> Model | SplitModel:
    model, names = (
        model_of(built.contents, recipe.source.name, target.system_library),
        recipe.quantized_inputs,
    )
    is_onnx = recipe.format == "ONNX"
    rows = rows_in(built.contents.notes, checked=request is not None) if is_onnx else None
    if isinstance(model, SplitModel):
        model = model._replace(inputs=refusing_nan(model.inputs, names), rows=rows)
    else:
        graphs = tuple(
            one._replace(inputs=refusing_nan(one.inputs, names), rows=rows) for one in model.graphs
        )
        model = model._replace(graphs=graphs)
    origins = tuple(file.path for file in (recipe.source, *recipe.weights.values()) if file.path)
    return model._replace(
        cache="miss" if built.compiled else "hit",
        stages=tuple(stages),
        origins=origins,
        accuracy=report_of(built.record, request, recipe.source, target) if is_onnx else None,
    )


def _key(
    recipe: Recipe, digest: str, target: Target, dims: Mapping[str, int], options: ModelOptions
) -> str:
    def content(path: str | os.PathLike[str]) -> str:
        return cache.sha256_of(Source.of(path)) if os.path.isfile(path) else os.fspath(path)

    parts = [
        entry.VERSION,
        digest,
        {name: cache.sha256_of(file) for name, file in recipe.weights.items()},
        (target.backend_id, target.build_id or content(target.library), target.soc),
        target.settings.compile_key(),
        [(content(one.path), one.interface_provider, one.target) for one in target.op_packages],
        dims,
        *options.compile_key(),
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _build(
    recipe: Recipe,
    job: Job,
    request: Request | None,
    found: Contents | None,
    path: Path,
    limit: int,
    stages: Stages,
) -> Checked:
    """Compile the model, or check what was `found` of it, and keep the result."""
    with child.scratch_folder() as scratch:
        with stages.timing("compile"):
            job = job._replace(source=job.source.on_disk(scratch))
            try:
                if recipe.format == "ONNX":
                    built = checked(job, request, found, scratch, stages)
                else:
                    built = Checked(_composed(recipe, job, scratch, stages), Record(), True)
            except child.CrashError as error:
                remedy = (
                    "Check that the file is whole and was made for this SDK, or try another SDK."
                )
                raise ModelError(f"{error.args[0]} {remedy}", log=error.log) from None
        for file in (recipe.source, *recipe.weights.values()):
            file.check_unchanged()  # or the entry would not be what its key says
        about = {
            "name": recipe.source.name,
            "backend": job.target.backend,
            "sdk": job.target.build_id,
            "soc": job.target.soc_name,
            "dims": job.dims,
        }
        done: Literal["compiled", "checked"] = "compiled" if built.compiled else "checked"
        if not built.compiled:
            stages[:] = [(re.sub("^compile", "check", one[0]), *one[1:]) for one in stages]
        with stages.timing("store"):
            kept = store.keep(path, built.contents, about, job.label, limit, done=done)
    if built.error:
        raise built.error
    return built._replace(contents=kept)


def _composed(recipe: Recipe, job: Job, scratch: Path, stages: Stages) -> Contents:
    is_dlc, binary = recipe.format != "model library", scratch / BINARY
    arguments = job.source.path, is_dlc, job.label, job.target, binary
    graphs, parts = child.run(scratch, f"compile {job.label}", composer.compose, *arguments)
    stages += parts
    return Contents(Source.of_file(binary), graphs)
