"""Gives a model's context binary from the cache, or compiles it into the cache."""

import hashlib
import json
import os
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ..._words import DOWNLOAD_AGAIN
from ...errors import InputError, ModelError
from .. import cache
from .._model.checks import ends_in_zeros
from .._model.interface import GraphInterface, refusing_nan
from .._model.model import Model, Stages, Target
from .._model.options import ModelOptions
from .._model.parts import NpuPart, SplitModel
from .._model.recognise import Format, check_not_a_stand_in
from .._model.source import Source
from .._onnx.dims import checked_dims
from .._onnx.hazards import Hazard, compiled_in, hazards_in
from .._onnx.reader import OnnxModel, Value
from .._onnx.sizes import check_sizes, sized_tensors
from . import child, composer, entry, store
from .contents import contents_of, model_of
from .entry import Contents
from .job import BINARY, Job
from .onnx_job import compile_onnx
from .turns import Later

_SUSPECT_ZEROS_IN_WEIGHTS = 1 << 16  # more than a bias of zeros takes


class Recipe(NamedTuple):
    """A model that has to be compiled, and the other files that are part of it."""

    source: Source
    format: Format
    inputs: Sequence[Value] = ()
    weights: Mapping[str, Source] = {}
    quantized_inputs: Collection[str] = ()
    hazards: Sequence[Hazard] = ()
    tensors: Sequence[tuple[str, Value, int]] = ()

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
        return cls(source, "ONNX", inputs, weights, quantized, hazards_in(model), tensors)

    def doubts(self, target: Target, graph: GraphInterface) -> Iterator[str]:
        """Why the compiled model may give wrong results."""
        for file in self.weights.values():
            with file.open() as view:
                suspect = ends_in_zeros(view, _SUSPECT_ZEROS_IN_WEIGHTS)
            if suspect:
                yield (
                    f"{file.label} ends in a long run of zeros, as an unfinished download does. "
                    "If those are not the model's own weights, download it again."
                )
        found = [hazard.text for hazard in compiled_in(self.hazards, graph.ops)]
        if found and target.backend == "htp":
            more = f" There are {len(found) - 3} more." if len(found) > 3 else ""
            yield f"{self.source.label} may give wrong results. {' '.join(found[:3])}{more}"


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
    sizes = checked_dims(source.label, recipe.inputs, dims)
    check_sizes(source.label, recipe.tensors, sizes)
    with stages.timing("hash"):
        path = cache.path_of(_key(recipe, digest or source.sha256(), target, sizes, options))

    def cached() -> Model | SplitModel | None:
        found = None if rebuild else store.find(path, stages)
        return _model(recipe, target, found, "hit", stages) if found else None

    def build() -> Model | SplitModel:
        with store.locked(path):
            if model := cached():  # by another load, while this one waited
                return model
            built = _build(recipe, target, sizes, options, path, limit, stages)
        return _model(recipe, target, built, "miss", stages)

    return cached() or Later(path, build)


def _model(
    recipe: Recipe,
    target: Target,
    found: Contents,
    outcome: Literal["hit", "miss"],
    stages: Stages,
) -> Model | SplitModel:
    model, names = (
        model_of(found, recipe.source.name, target.system_library),
        recipe.quantized_inputs,
    )
    if isinstance(model, SplitModel):
        graphs = tuple(part.graph for part in model.parts if isinstance(part, NpuPart))
        model = model._replace(inputs=refusing_nan(model.inputs, names))
        if not graphs:
            warnings.warn(
                f"{recipe.source.label} runs wholly on the host: none of it can go to "
                f"{target.describe()}, or too little to pay for the trip. graph.parts says why.",
                RuntimeWarning,
                stacklevel=1,
            )
    else:
        graphs = tuple(one._replace(inputs=refusing_nan(one.inputs, names)) for one in model.graphs)
        model = model._replace(graphs=graphs)
    for doubt in recipe.doubts(target, graphs[0]) if graphs else ():
        warnings.warn(doubt, RuntimeWarning, stacklevel=1)
    origins = tuple(file.path for file in (recipe.source, *recipe.weights.values()) if file.path)
    return model._replace(cache=outcome, stages=tuple(stages), origins=origins)


def _key(
    recipe: Recipe, digest: str, target: Target, dims: Mapping[str, int], options: ModelOptions
) -> str:
    def content(path: str | os.PathLike[str]) -> str:
        return Source.of(path).sha256() if os.path.isfile(path) else os.fspath(path)

    parts = [
        entry.VERSION,
        digest,
        {name: file.sha256() for name, file in recipe.weights.items()},
        (target.backend_id, target.build_id or content(target.library), target.soc),
        target.settings.compile_key(),
        [(content(one.path), one.interface_provider, one.target) for one in target.op_packages],
        dims,
        *options.compile_key(),
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _build(
    recipe: Recipe,
    target: Target,
    dims: Mapping[str, int],
    options: ModelOptions,
    path: Path,
    limit: int,
    stages: Stages,
) -> Contents:
    with child.scratch_folder() as scratch:
        with stages.timing("compile"):
            contents = _run_compilers(recipe, target, dims, options, scratch, stages)
        for file in (recipe.source, *recipe.weights.values()):
            file.check_unchanged()  # or the entry would not be what its key says
        about = {
            "name": recipe.source.name,
            "backend": target.backend,
            "sdk": target.build_id,
            "soc": target.soc_name,
            "dims": dims,
        }
        with stages.timing("store"):
            return store.keep(path, contents, about, recipe.source.label, limit)


def _run_compilers(
    recipe: Recipe,
    target: Target,
    dims: Mapping[str, int],
    options: ModelOptions,
    scratch: Path,
    stages: Stages,
) -> Contents:
    """What an entry is to hold. Its files are in `scratch`."""
    label, source, binary = recipe.source.label, recipe.source.on_disk(scratch), scratch / BINARY
    try:
        if recipe.format == "ONNX":
            built = compile_onnx(Job(source, label, dims, target, options), scratch)
            stages += built.stages
            if built.graph is None:
                return contents_of(built.file, label, target.system_library)
            return Contents(Source.of_file(binary), (built.graph,))
        composing = source.path, recipe.format != "model library", label, target, binary
        graphs, parts = child.run(scratch, f"compile {label}", composer.compose, *composing)
    except child.CrashError as error:
        remedy = "Check that the file is whole and was made for this SDK, or try another SDK."
        raise ModelError(f"{error.args[0]} {remedy}", log=error.log) from None
    stages += parts
    return Contents(Source.of_file(binary), graphs)
