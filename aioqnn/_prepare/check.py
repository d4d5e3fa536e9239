"""Checks a model on demand, whatever its format, without loading it in this process."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._formats.onnx.dims import checked_dims, dimension_names, suggested, with_dims
from .._formats.onnx.reader import Value
from .._model.model import Model, Stages, Target
from .._model.options import ModelOptions, Verify, calls_in
from .._model.parts import SplitModel
from .._model.report import AccuracyReport, combined
from .._model.sizes import Dims
from .._model.source import ModelSource, Source, name_of
from .._subprocess import run as child
from .._subprocess.journal import Journal
from .._subprocess.limit import Later, in_turn
from .._subprocess.messages.portable import portable
from .._subprocess.messages.record import checked_inputs
from .._subprocess.messages.spec import CompileSpec
from .._tasks.workers import offload
from .._words import quoted
from ..errors import InputError
from .choice import prepare_any
from .given_dims import MOST_SIZES, by_lengths, dims_for
from .load import examine, identify, prepare
from .locate import model_in


async def check_model(
    source: ModelSource,
    reference: "ModelSource | None",
    target: Target,
    dims: Dims | None,
    pad: Mapping[str, object] | None,
    options: ModelOptions,
) -> AccuracyReport:
    """Compare the results of the model `source` on `target` with the CPU's, and return the report.

    The CPU runs the ONNX model `reference`, such as the float model that a quantized one was made
    from, or `source` itself if that is None. It raises `InputError` unless the one that the CPU is
    to run is plain ONNX. `options.verify` holds the inputs to check with, or is True for generated
    samples.

    `dims` gives lengths to open dimensions. With no reference, one that it leaves open is checked
    at the lengths that it has in the inputs, or at a usual length if there are none. With a
    reference, it gets its length from the first call's inputs. `pad` gives inputs the values to pad
    them with, and is unused with a reference.
    """
    if reference is None:
        if (inputs := await offload(_inputs_of, source, target)) is None:
            raise InputError(
                f"{(await offload(_model, source)).label} is not plain ONNX, so the CPU cannot "
                "run it. Give the ONNX model that it was made from as reference=."
            )
        found, name = await offload(identify, source, target, None, options), name_of(source)
        reports = []
        sizes, notes = await offload(_sizes_to_check, name, inputs, dims, options.verify)
        for its_dims, verify in sizes:
            its_options = options._replace(verify=verify)
            prepared = await prepare_any(
                found, target, name=name, dims=its_dims, pad=pad, options=its_options
            )
            assert prepared.accuracy
            reports.append(prepared.accuracy)
        report = combined(reports)
        if unchecked := [one for one in reports if not one.checked]:
            report = replace(unchecked[0], culprits=report.culprits)  # no other size vouches for it
        return replace(report, notes=(*report.notes, *notes))
    if (inputs := await offload(_inputs_of, reference, target)) is None:
        raise InputError(
            f"{(await offload(_model, reference)).label} cannot be the reference: the CPU runs "
            "only plain ONNX. Give the float model as it was exported."
        )
    own_inputs = await offload(_inputs_of, source, target)
    own_dims = None
    if own_inputs is not None:
        own_dims = _own_dims(dims, own_inputs, inputs)
        own_dims = dims_for(name_of(source), own_inputs, own_dims, calls_in(options.verify)[:1])
    verify = own_inputs is not None and options.verify
    first = options._replace(verify=verify, layers=False)
    model = await prepare(source, target, dims=own_dims, options=first)

    def work() -> AccuracyReport:
        float_model, plain = _model(reference), _model(source)
        sizes = _sizes_like(model, float_model.label, inputs)
        given = checked_inputs(options.verify, model.name, [with_dims(v, sizes) for v in inputs])
        with child.scratch_folder() as scratch:
            as_written = ModelOptions(fallback=None, rewrite=False)
            spec = CompileSpec(
                float_model.on_disk(scratch), float_model.label, sizes, target, as_written
            )
            quantized = None
            if options.layers and own_inputs is not None:
                (scratch / "own").mkdir()
                own = plain.on_disk(scratch / "own")
                quantized = CompileSpec(own, plain.label, own_dims or {}, target, as_written)
            arguments = portable(model, scratch), spec, given, quantized
            report: AccuracyReport = Journal(scratch, options.progress, is_private=bool(given)).run(
                f"check {plain.label}", "aioqnn._compiler.tasks:compare_with_reference", *arguments
            )
            return report

    report = replace(await in_turn(Later(object(), work)), model=model.name)
    if own := model.accuracy:
        # A node at fault comes first, since it may be the cause of the loss.
        return replace(report, moved=own.moved, culprits=(*own.culprits, *report.culprits))
    return report


def _sizes_to_check(
    name: str, inputs: list[Value], dims: Dims | None, verify: Verify
) -> tuple[list[tuple[Dims | None, Verify]], list[str]]:
    """Choose the sizes at which to check the model `name`, whose inputs are `inputs`.

    A dimension that `dims` leaves open gets the lengths that it has in the user's inputs
    (`verify`), or a usual length if there are none. If the inputs make over eight sizes, eight are
    chosen, evenly from the smallest to the largest, and the other inputs are left out.

    Returns a list of pairs, each the `dims` to compile at and the `verify` to check that with, and
    notes for the report on what was chosen.
    """
    if not isinstance(dims, Mapping | None):
        return [(dims, verify)], []  # for its error
    given = dict(dims or {})
    if not (usual := {key: size for key, size in suggested(inputs).items() if key not in given}):
        return [(dims, verify)], []
    if not (groups := by_lengths(name, inputs, given, calls_in(verify))):
        sizes = ", ".join(f"{key}={size}" for key, size in usual.items())
        note = f"Its open dimensions were checked at {sizes}. For others, give inputs or dims."
        return [(given | usual, verify)], [note]
    notes = []
    if len(groups) > MOST_SIZES:
        notes = [f"The inputs have {len(groups)} shapes, and {MOST_SIZES} of them were checked."]
        groups = [groups[at * (len(groups) - 1) // (MOST_SIZES - 1)] for at in range(MOST_SIZES)]
    return [(given | lengths, calls) for lengths, calls in reversed(groups)], notes


def _model(source: ModelSource) -> Source:
    return model_in(source, None, Stages())[0]


def _inputs_of(source: ModelSource, target: Target) -> list[Value] | None:
    """The inputs of the plain ONNX model in `source`, or None for a model of any other format.

    `target` only gives the chip's name to error messages.
    """
    onnx = examine(_model(source), target.soc_name).plain_onnx
    return list(onnx.inputs) if onnx else None


def _own_dims(dims: Dims | None, own: list[Value], others: list[Value]) -> dict[str, Any]:
    """Return `dims` without the dimensions that only the reference model has.

    `own` are the inputs of the model under check, and `others` are those of the reference.
    """
    ours, theirs = ({n for value in side for n in dimension_names(value)} for side in (own, others))
    return {name: size for name, size in (dims or {}).items() if name not in theirs - ours}


def _sizes_like(model: Model | SplitModel, label: str, inputs: list[Value]) -> dict[str, int]:
    """Find the lengths of a reference model's open dimensions that match the compiled `model`.

    The reference is the ONNX model that `model` is compared with, and `inputs` are its inputs.
    Returns a length for each dimension's name, such that both models take the same shapes. A
    dimension that only appears in inputs which `model` lacks gets 1. Raises `InputError` if there
    are no such lengths, or if `model` has several graphs. `label` names the reference in that
    error.
    """
    if isinstance(model, Model) and len(model.graphs) != 1:
        raise InputError(
            f"{model.name} has several graphs, and {label} one. Check each's own file."
        )
    ports = model.graphs[0].inputs if isinstance(model, Model) else model.inputs
    shapes = {port.info.name: port.info.shape for port in ports}
    sizes = {
        name: size
        for value in inputs
        for name, size in zip(dimension_names(value), shapes.get(value.name, ()), strict=False)
        if name
    }
    theirs = {value.name: with_dims(value, sizes).shape for value in inputs}
    theirs = {name: shape or (1,) for name, shape in theirs.items()}  # QNN has no scalars
    if unlike := [name for name, shape in shapes.items() if (shape or (1,)) != theirs.get(name)]:
        raise InputError(
            f"{label} has no inputs like {quoted(unlike)} of {model.name}, by name and shape. "
            "Give the model that it was made from. If its names have lost their punctuation, "
            "compile it to a file that ends in .onnx, and check that."
        )
    needed = {name for value in inputs for name in dimension_names(value) if name}
    return checked_dims(label, inputs, dict.fromkeys(needed, 1) | sizes)  # 1 for unused inputs
