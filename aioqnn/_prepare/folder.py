"""Loads the folder that ``aioqnn compile`` wrote as one model, with no compiler."""

from .._formats.manifest import Manifest, damaged, file_of
from .._model.model import Model, Stages, Target
from .._model.options import ModelOptions
from .._model.parts import SplitModel
from .._model.sizes import Size, SizedModel
from .._model.source import Source
from .._tasks.workers import offload
from .load import Found, examine, prepare


async def prepare_folder(
    found: Found, target: Target, name: str, options: ModelOptions
) -> Model | SplitModel | SizedModel:
    """Make a folder from ``aioqnn compile`` ready to load on `target`, with no compiler.

    `found` holds the folder's manifest, which lists a compiled file for each size. The result is a
    `SizedModel` if the model was compiled with lists of sizes, and otherwise its one compiled
    model. `name` is what the errors of a `SizedModel`'s calls will call it. `options` say whether
    parts may run on the host, and whether inputs are held to the limits of float16.
    """
    assert found.manifest
    source, manifest = found.manifest

    def identified(file: str) -> Found:
        its = examine(file_of(source, file), target.soc_name, is_compiled=True)
        its.is_vouched = found.is_vouched
        if options.policy.check != "never":
            its.check_finished()
        return its

    models, stages = {}, Stages(found.stages)
    for size, file in manifest.models.items():
        model = await prepare(await offload(identified, file), target, options=options)
        _check_is_of_size(model, size, manifest, source)
        models[size] = _named(model, manifest.name)
    await offload(source.check_unchanged)  # or the sizes might be of two models
    if not manifest.sizes.lists:
        return models[()]._replace(stages=tuple(stages))
    sizes, report = manifest.sizes._replace(label=name), manifest.report
    return SizedModel(sizes, models, manifest.cuts, manifest.padding, None, tuple(stages), report)


def _named(model: Model | SplitModel, name: str) -> Model | SplitModel:
    if isinstance(model, SplitModel):
        return model._replace(name=name)
    return model._replace(name=name, graphs=tuple(one._replace(name=name) for one in model.graphs))


def _check_is_of_size(
    model: Model | SplitModel, size: Size, manifest: Manifest, source: Source
) -> None:
    """Raise `ModelError` unless `model`'s inputs have the shapes of `size` in `manifest`.

    `source` is the manifest's file, which the error names.
    """
    graph = model if isinstance(model, SplitModel) else model.graphs[0]
    shapes = {port.info.name: port.info.shape for port in graph.inputs}
    lengths = dict(zip(manifest.sizes.lists, size, strict=True))
    for name, axes in manifest.sizes.shapes.items():
        wanted = tuple(lengths[one] if isinstance(one, str) else one for one in axes)
        if shapes.get(name) != wanted:
            cause = f'{manifest.models[size]} has no input "{name}" of shape {wanted}'
            raise damaged(source, cause)
