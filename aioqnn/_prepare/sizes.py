"""Prepares each size of a model as an ordinary model, and finds what padding does to it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._cache import fingerprint, store
from .._cache import folder as cache
from .._cache.entry import Contents
from .._formats.onnx.lists import checked_lists, lists_in
from .._model.evidence import NOT_CHECKED, Evidence
from .._model.model import Model, Stages, Target
from .._model.options import ModelOptions, Verify
from .._model.parts import SplitModel
from .._model.report import AccuracyReport, combined
from .._model.sizes import Array, Size, SizedModel, Sizes, why_not_padded
from .._model.source import ModelSource, Source
from .._subprocess import run as child
from .._subprocess.limit import Later, in_turn
from .._subprocess.messages.axes import Seen
from .._subprocess.messages.findings import VERSION, Findings
from .._subprocess.messages.record import cast_for
from .._tasks.workers import offload
from ..errors import InputError, UnsupportedError
from .compile import Recipe
from .load import examine, prepare
from .locate import model_in

_FINGERPRINT = "fingerprint"


class _Plan(NamedTuple):
    recipe: Recipe
    sizes: Sizes
    largest: dict[str, int]  # all of its dims
    given: Sequence[dict[str, Array]]  # the user's inputs to verify with


async def prepare_sizes(
    source: ModelSource,
    target: Target,
    name: str,
    dims: Mapping[str, Any],
    pad: object,
    sha256: str | None,
    options: ModelOptions,
    rebuild: bool,
) -> SizedModel:
    plan = await offload(_plan, source, target, name, dims, pad, sha256, options.verify)
    sizes, models, stages = plan.sizes, {}, Stages()
    for size in reversed(sizes.each()):  # the largest is the likeliest to be refused
        verify = await offload(_verify_at, plan, size) if plan.given else options.verify
        models[size] = model = await prepare(
            source,
            target,
            dims=plan.largest | dict(zip(sizes.lists, size, strict=True)),
            options=options._replace(verify=verify),
            rebuild=rebuild,
        )
        stages += model.stages
    found = Findings.for_all(sizes, NOT_CHECKED)
    if options.verify is not False:
        with stages.timing("padding"):
            seen = {size: _output_shapes(model) for size, model in models.items()}
            found = await in_turn(await offload(_findings, plan, seen))
    await offload(plan.recipe.source.check_unchanged)  # or the sizes might be of two models
    return SizedModel(
        sizes,
        dict(sorted(models.items())),
        found.cuts,
        found.padding,
        "hit" if all(model.cache == "hit" for model in models.values()) else "miss",
        tuple(stages),
        _report(list(models.values()), sizes, found),
    )


def _plan(
    source: ModelSource,
    target: Target,
    name: str,
    dims: Mapping[str, Any],
    pad: object,
    sha256: str | None,
    verify: Verify,
) -> _Plan:
    lists_in(dims)  # too many are refused before a large file is read
    file, _ = model_in(source, sha256, Stages())
    found = examine(file, target.soc_name)
    if found.recipe is None or found.format != "ONNX":
        raise InputError(
            f"lists in dims are for ONNX models that are yet to be compiled, and the shapes of "
            f"{file.label} are fixed. Load the model that it was compiled from."
        )
    sizes, largest = checked_lists(file.label, name, found.recipe.inputs, dims, pad)
    values = {value.name: value for value in found.recipe.inputs}
    several = [verify] if isinstance(verify, Mapping) else verify
    given = [
        {
            key: cast_for(one, values[key], file.label) if key in values else one
            for key, one in inputs.items()
        }
        for inputs in (several if isinstance(several, Sequence) else ())
    ]
    return _Plan(found.recipe, sizes, largest, given)


def _verify_at(plan: _Plan, size: Size) -> Verify:
    """The user's inputs that this size would run, padded. With none, it is checked on samples."""
    sizes = plan.sizes
    its = [one for one in plan.given if sizes.fitting(sizes.measure(one)) == size]
    return [sizes.pad(one, size) for one in its] or True


def _output_shapes(model: Model | SplitModel) -> dict[str, tuple[Any, ...]]:
    ports = model.outputs if isinstance(model, SplitModel) else model.graphs[0].outputs
    return {port.info.name: port.info.shape for port in ports}


def _findings(plan: _Plan, seen: Seen) -> Findings | Later[Findings]:
    recipe, sizes = plan.recipe, plan.sizes
    path = cache.path_of(_key(plan, seen))

    def kept() -> Findings | None:
        entry = store.find(path, Stages())
        if entry is None or not fingerprint.holds(entry.notes.get(_FINGERPRINT)):
            return None
        return Findings.from_bytes(b"".join(entry.main.chunks()))

    def run() -> Findings:
        label = recipe.source.label
        with child.scratch_folder() as scratch:
            arguments = recipe.source.on_disk(scratch), label, sizes, plan.largest, seen, plan.given
            doing = f"pad {sizes.label} on the CPU"
            try:
                found, modules = child.run(scratch, doing, _probe, *arguments)
            except (child.CrashError, UnsupportedError) as error:  # the next load tries again
                cause = f"the check of that failed ({error.args[0].rstrip('.')})"
                return Findings.for_all(sizes, Evidence(None, cause))
        about = {"name": f"{recipe.source.name} (padding)", "dims": plan.largest}
        notes = {_FINGERPRINT: fingerprint.taken(modules)}
        contents = Contents(Source.of(found.to_bytes()), notes=notes)
        store.keep(path, contents, about, label, cache.limit())
        return found

    return kept() or Later(path, lambda: kept() or run())  # another load may be probing it now


def _probe(*arguments: Any) -> tuple[Findings, list[str]]:
    from .._compiler.padding.probe import probe  # only the child imports onnx

    return probe(*arguments), fingerprint.modules_in_use()


def _key(plan: _Plan, seen: Seen) -> str:
    def digests(arrays: Mapping[str, Array]) -> dict[str, object]:
        return {k: (v.shape, hashlib.sha256(v.tobytes()).hexdigest()) for k, v in arrays.items()}

    files = [cache.sha256_of(file) for file in (plan.recipe.source, *plan.recipe.weights.values())]
    arrays = [digests(one) for one in (plan.sizes.fills, *plan.given)]
    parts = ["padding", VERSION, files, plan.largest, plan.sizes.lists, [*seen.items()], arrays]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _report(models: Sequence[Model | SplitModel], sizes: Sizes, found: Findings) -> AccuracyReport:
    """Padding that is not shown to be harmless is never used, so it is a note and no fault."""
    reports = [model.accuracy for model in models if model.accuracy]
    report = combined(reports)
    if unchecked := [one for one in reports if one.inputs and not one.checked]:
        # The sizes that were compared do not vouch for one that was not.
        report = replace(report, outputs={}, host_only=False, notes=unchecked[0].notes)
    notes = [
        f'Calls must fit a size of "{name}" exactly. {why_not_padded(evidence)}'
        for name, evidence in found.padding.items()
        if not evidence.harmless and sizes.lists[name][-1] > len(sizes.lists[name])
    ]
    return replace(report, notes=(*report.notes, *notes))
