"""Compiles a model at each of a list of sizes, and finds whether padding changes its answers."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from .._cache import folder as cache
from .._cache.entry import Contents
from .._formats.onnx.dims import checked_dims
from .._model.arrays import Array
from .._model.evidence import NOT_CHECKED, Evidence
from .._model.floats import input_peak
from .._model.links import name_in_hub
from .._model.model import Model, Stages, Target
from .._model.options import ModelOptions, Verify
from .._model.parts import SplitModel
from .._model.report import AccuracyReport, combined
from .._model.sizes import SizedModel, Sizes, why_not_padded
from .._model.source import Source
from .._subprocess import run as child
from .._subprocess.limit import Later, in_turn
from .._subprocess.messages.axes import Seen
from .._subprocess.messages.findings import VERSION, Findings
from .._subprocess.messages.record import cast_inputs
from .._tasks.workers import offload
from ..errors import InputError, UnsupportedError
from .cached import Miss, cached
from .compile import CompileInput
from .load import Found, prepare
from .original import open_dims


class _SizedLoad(NamedTuple):
    """An ONNX model (`onnx`) to compile at several sizes, with the load's validated arguments.

    `sizes` says what the sizes are, and how inputs are padded to them. `largest` has every open
    dimension at its largest length. `given` has the user's inputs from ``verify=``, a dict of
    arrays for each call.
    """

    onnx: CompileInput
    sizes: Sizes
    largest: dict[str, int]
    given: Sequence[dict[str, Array]]


async def prepare_sizes(
    source: Found,
    target: Target,
    name: str,
    dims: Mapping[str, Any],
    pad: object,
    options: ModelOptions,
    rebuild: bool,
) -> SizedModel:
    """Compile the ONNX model `source` for `target`, at each combination of the lengths in `dims`.

    `options` say how each size is compiled and checked. Unless they turn checks off, this also
    finds on the CPU which dimensions may be padded. The result has that, with the compiled model of
    each size and one accuracy report on them all.

    `pad` gives inputs the values to pad them with, and `name` is what the errors of its calls will
    call the model. With `rebuild`, the cache's compiled models are ignored.
    """
    load = await offload(_sized_load, source, name, dims, pad, options.verify)
    sizes, models, stages = load.sizes, {}, Stages()
    for size in reversed(sizes.each()):  # the largest is the likeliest to be refused
        verify = options.verify
        if load.given:  # a size that none of them runs at is checked on samples
            verify = await offload(sizes.calls_at, load.given, size) or True
        fixed = load.largest | dict(zip(sizes.lists, size, strict=True))
        its = options._replace(verify=verify)
        model = await prepare(source, target, dims=fixed, options=its, rebuild=rebuild)
        models[size] = model
        stages += model.stages
    found = Findings.for_all(sizes, NOT_CHECKED)
    if options.policy.check != "never":
        with stages.timing("padding"):
            seen = {size: _output_shapes(model) for size, model in models.items()}
            found = await in_turn(await offload(_findings, load, seen))
    await offload(load.onnx.source.check_unchanged)  # or the sizes might be of two models
    return SizedModel(
        sizes,
        dict(sorted(models.items())),
        found.cuts,
        found.padding,
        "hit" if all(model.cache == "hit" for model in models.values()) else "miss",
        tuple(stages),
        _report(list(models.values()), sizes, found),
    )


def _sized_load(
    found: Found, name: str, dims: Mapping[str, Any], pad: object, verify: Verify
) -> _SizedLoad:
    """Validate a load's `dims`, `pad` and `verify` against the model in `found`. This blocks.

    Returns the model with the sizes to compile, and the user's inputs to check them with. `name` is
    what the errors of its calls will call the model.
    """
    label = found.source.label
    if not (onnx := found.plain_onnx):
        raise InputError(
            f"lists in dims are for ONNX models that are yet to be compiled, and the shapes of "
            f"{label} are fixed. Load the model that it was compiled from."
        )
    shapes = open_dims(onnx, name, dims, pad)
    tops = {key: its[-1] for key, its in shapes.lists.items()}
    largest = checked_dims(label, onnx.inputs, {**shapes.fixed, **tops}, shapes.lists)
    sizes = shapes.at(largest, shapes.lists)._replace(lists=shapes.lists)
    return _SizedLoad(onnx, sizes, largest, cast_inputs(verify, label, onnx.inputs))


def inputs_for_all_sizes(
    found: Found, name: str, dims: Mapping[str, Any], pad: object, verify: Verify
) -> list[dict[str, Array]]:
    """Extend the user's inputs in `verify`, so that each size is checked on their extreme values.

    `verify` must hold at least one call. Returns a dict of arrays for each call. First come the
    user's own calls. Then come those in which a float input has its largest peak, or its smallest
    other than zero, repeated or cut to each other size that the lists in `dims` give. `found` is
    the model, `name` names it in errors, and `pad` is only validated. This blocks.
    """
    load = _sized_load(found, name, dims, pad, verify)
    sizes, calls = load.sizes, [*load.given]
    own_sizes = [sizes.fitting(sizes.measure(one)) for one in calls]
    extremes: dict[int, str] = {}  # a call's index, and the input in which it stands out
    for key in (key for key, array in calls[0].items() if array.dtype.kind == "f"):
        peaks = {
            at: peak
            for at, one in enumerate(calls)
            if key in one and (peak := input_peak(one[key]))
        }
        for pick in (max, min) if peaks else ():
            extremes.setdefault(pick(peaks, key=peaks.__getitem__), key)
    return calls + [
        sizes.resized(calls[at], size, key)
        for size in sizes.each()
        for at, key in extremes.items()
        if own_sizes[at] != size
    ]


def _output_shapes(model: Model | SplitModel) -> dict[str, tuple[Any, ...]]:
    ports = model.outputs if isinstance(model, SplitModel) else model.graphs[0].outputs
    return {port.info.name: port.info.shape for port in ports}


def _findings(load: _SizedLoad, seen: Seen) -> Findings | Later[Findings]:
    """Find which of a model's dimensions are safe to pad, and how to cut padding off outputs.

    `load` holds the model, its sizes and the user's inputs, and `seen` has the outputs' shapes at
    each compiled size. Returns the findings if the cache has them. Otherwise it returns a `Later`,
    which is deferred work that finds them on the CPU in a child process. If that child crashes or
    cannot start, every dimension's verdict is unknown, and nothing is cached.
    """
    source, sizes = load.onnx.source, load.sizes

    def read(entry: Contents) -> Findings:
        return Findings.from_bytes(b"".join(entry.main.chunks()))

    def make(miss: Miss) -> Findings:
        with child.scratch_folder() as scratch:
            arguments = source.on_disk(scratch), source.label, sizes, load.largest, seen, load.given
            doing = f"pad {sizes.label} on the CPU"
            function = "aioqnn._compiler.tasks:probe_padding"
            try:
                found, modules = child.run(scratch, doing, function, *arguments)
            except (child.CrashError, UnsupportedError) as error:  # the next load tries again
                cause = f"the check of that failed ({error.args[0].rstrip('.')})"
                return Findings.for_all(sizes, Evidence(None, cause))
        about = {
            "name": f"{name_in_hub(source.label) or source.name} (padding)",
            "dims": load.largest,
        }
        miss.keep(Contents(Source.of(found.to_bytes())), about, source.label, modules=modules)
        return cast(Findings, found)

    return cached(_key(load, seen), make, read, fingerprinted=True)


def _key(load: _SizedLoad, seen: Seen) -> list[object]:
    def digests(arrays: Mapping[str, Array]) -> dict[str, object]:
        return {k: (v.shape, hashlib.sha256(v.tobytes()).hexdigest()) for k, v in arrays.items()}

    files = [cache.sha256_of(file) for file in load.onnx.files]
    arrays = [digests(one) for one in (load.sizes.fills, *load.given)]
    return ["padding", VERSION, files, load.largest, load.sizes.lists, [*seen.items()], arrays]


def _report(models: Sequence[Model | SplitModel], sizes: Sizes, found: Findings) -> AccuracyReport:
    """Merge the accuracy reports of `models`, which are one model compiled at each of its `sizes`.

    If the check could compare nothing at one size, the whole report is unchecked.

    `found` says which dimensions can be padded without changing the answers. For any other
    dimension, the report notes that calls must fit a size exactly, unless every length has a size.
    That is not reported as a fault, since calls are then never padded in that dimension.
    """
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
