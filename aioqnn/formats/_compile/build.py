"""Gives a model's context binary from the cache, or compiles it into the cache."""

import hashlib
import json
import logging
import os
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..._words import DOWNLOAD_AGAIN
from ...errors import InputError, ModelError
from .. import cache
from .._model.checks import describe, ends_in_zeros
from .._model.interface import GraphInterface, named, refusing_nan
from .._model.model import Model, Stages, Target
from .._model.recognise import Format, check_not_a_stand_in
from .._model.source import Source
from .._onnx.dims import checked_dims
from .._onnx.hazards import Hazard, compiled_in, hazards_in
from .._onnx.reader import OnnxModel, Value
from . import child, composer, provider
from . import entry as _entry
from .job import Job
from .locks import locked

_logger = logging.getLogger("aioqnn.cache")

_SUSPECT_ZEROS_IN_WEIGHTS = 1 << 16  # more than a bias of zeros takes

Compiled = tuple[Source, tuple[GraphInterface, ...]]


class Recipe(NamedTuple):
    """A model that has to be compiled, and the other files that are part of it."""

    source: Source
    format: Format
    inputs: Sequence[Value] = ()
    weights: Mapping[str, Source] = {}
    quantized_inputs: Collection[str] = ()
    hazards: Sequence[Hazard] = ()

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
        return cls(source, "ONNX", inputs, weights, quantized, hazards_in(model))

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
    job: Job,
    recipe: Recipe,
    target: Target,
    dims: Mapping[str, int] | None,
    digest: str | None,
    rebuild: bool,
    stages: Stages,
) -> Model:
    source, limit = recipe.source, cache.limit()
    if recipe.format == "model library" and source.path is None:
        raise InputError("a model library is loaded by its path, and this one was given as bytes.")
    dims = checked_dims(source.label, recipe.inputs, dims)
    with stages.timing("hash"):
        path = cache.path_of(_key(recipe, digest or source.sha256(), target, dims))
    found = None if rebuild else _cached(path, stages)
    hit = True
    if found is None:
        with suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # The lock only saves work, when several ask for one model at once: entries are sound
        # without it.
        with locked(path.with_suffix(".lock"), job):
            found = None if rebuild else _cached(path, stages)
            if found is None:
                hit, found = False, _build(job, recipe, target, dims, path, limit, stages)
    binary, graphs = found
    with binary.open() as view:
        info = describe(view, binary.label, target.system_library)
    graphs = named([refusing_nan(one, recipe.quantized_inputs) for one in graphs], source.name)
    for doubt in recipe.doubts(target, graphs[0]):
        warnings.warn(doubt, RuntimeWarning, stacklevel=1)
    origins = tuple(file.path for file in (source, *recipe.weights.values()) if file.path)
    return Model(
        source.name, binary, info, graphs, "hit" if hit else "miss", tuple(stages), origins
    )


def _key(recipe: Recipe, digest: str, target: Target, dims: Mapping[str, int]) -> str:
    def content(path: str | os.PathLike[str]) -> str:
        return Source.of(path).sha256() if os.path.isfile(path) else os.fspath(path)

    parts = [
        _entry.VERSION,
        digest,
        {name: file.sha256() for name, file in recipe.weights.items()},
        (target.backend_id, target.build_id or content(target.library), target.soc),
        target.settings.compile_key(),
        [(content(one.path), one.interface_provider, one.target) for one in target.op_packages],
        dims,
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _cached(path: Path, stages: Stages) -> Compiled | None:
    if not os.path.exists(path):
        return None
    try:
        with stages.timing("verify"):
            found = _entry.read(path)
    except ModelError as error:
        _logger.warning("%s It is being rebuilt.", error)
        with suppress(OSError):
            path.unlink()
        return None
    cache.mark_used(path)
    return found


def _build(
    job: Job,
    recipe: Recipe,
    target: Target,
    dims: Mapping[str, int],
    path: Path,
    limit: int,
    stages: Stages,
) -> Compiled:
    with child.scratch_folder() as scratch:
        with stages.timing("compile"):
            graphs = _run_compilers(job, recipe, target, dims, scratch, stages)
        for file in (recipe.source, *recipe.weights.values()):
            file.check_unchanged()  # or the entry would not be what its key says
        binary = Source.of_file(scratch / provider.BINARY)
        about = {
            "name": recipe.source.name,
            "backend": target.backend,
            "sdk": target.build_id,
            "soc": target.soc_name,
            "dims": dims,
        }
        try:
            with stages.timing("store"):
                cache.trim(max(limit - binary.size, 0))
                _entry.write(path, binary, graphs, about)
                cache.trim(limit, keep=path)
            return Source.of_file(path).part(0, binary.size), graphs
        except (OSError, ModelError) as error:
            warnings.warn(
                f"{recipe.source.label} was compiled but cannot be kept in {path.parent} "
                f"({getattr(error, 'strerror', error)}), so every load will compile it again. "
                "Make room there, or set AIOQNN_CACHE_DIR to a folder that can be written.",
                RuntimeWarning,
                stacklevel=1,
            )
            return Source.of((scratch / provider.BINARY).read_bytes()), graphs


def _run_compilers(
    job: Job, recipe: Recipe, target: Target, dims: Mapping[str, int], scratch: Path, stages: Stages
) -> tuple[GraphInterface, ...]:
    """Leave the binary in `scratch`, and give its graphs."""
    label, source = recipe.source.label, recipe.source.on_disk(scratch)
    path, doing = source.path, f"compile {label}"
    translation: provider.Translation | None = None
    try:
        if recipe.format == "ONNX":
            arguments = job, scratch, doing, provider.translate, source, label, dims, target
            try:
                result, parts = child.run(*arguments, scratch, False)
            except ModelError as error:
                if not any(provider.STALE_SHAPES in line for line in error.log):
                    raise
                result, parts = child.run(*arguments, scratch, True)
            stages += parts
            if isinstance(result, GraphInterface):
                return (result,)
            translation, path = result, result.dlc
        composing = (
            path,
            recipe.format != "model library",
            label,
            target,
            scratch / provider.BINARY,
        )
        graphs, parts = child.run(job, scratch, doing, composer.compose, *composing)
    except child.CrashError as error:
        remedy = "Check that the file is whole and was made for this SDK, or try another SDK."
        raise ModelError(f"{error.args[0]} {remedy}", log=error.log) from None
    except ModelError as error:
        if any("doesn't support FP16" in line for line in error.log):
            raise ModelError(
                f"{label} computes in floats, and {target.describe()} has only integers. Quantize "
                "it to a QDQ model, as with onnxruntime.quantization, or choose another soc=.",
                log=error.log,
            ) from None
        # ONNX Runtime answers a backend that does not start by leaving every node on the CPU.
        if not any("SetupBackend failed" in line for line in error.log):
            raise
        raise ModelError(
            f"{label} cannot be compiled, because {target.describe()} does not start. Check soc= "
            "and the options, and that this machine and SDK have that backend.",
            log=error.log,
        ) from None
    stages += parts
    if translation is None:
        return graphs
    with Source.of_file(scratch / provider.BINARY).open() as view:
        info = describe(view, label, target.system_library)
    return (translation.interface(label, info.graphs[0]),)
