"""Compiles a model ahead of time, so that it can be shipped.

The calls of a compiled model are never compared with the CPU, so this refuses some models that a
load would accept.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from .._formats.onnx.dims import with_dims
from .._model.floats import MASKED
from .._model.host_work import NO_FLOATS, QUIET_SHARE, host_parts, host_share, nodes_on_host
from .._model.interface import InputLimits
from .._model.model import Model, Target
from .._model.options import ModelOptions, Verify, calls_in
from .._model.parts import SplitModel, binaries_of
from .._model.sizes import Size, SizedModel, is_list
from .._model.source import ModelSource, name_of
from .._subprocess import run as child
from .._subprocess.journal import Failure, Journal
from .._subprocess.limit import Later, in_turn
from .._subprocess.messages.record import checked_inputs
from .._subprocess.messages.spec import CompileSpec
from .._tasks.workers import offload
from ..errors import InputError, ModelError
from .choice import prepare_any
from .compile import CompileInput
from .given_dims import Call, dims_for
from .limits import limited, uses_float16
from .load import identify
from .policy import announce
from .sizes import inputs_for_all_sizes

Compiled: TypeAlias = Model | SplitModel | SizedModel


async def compile_ahead(
    source: ModelSource,
    target: Target,
    dims: Mapping[str, Any] | None,
    pad: Mapping[str, object] | None,
    options: ModelOptions,
    *,
    measures_limits: bool = True,
) -> Compiled:
    """Compile and check the model in `source` for `target`, and return it ready to be saved.

    `dims` gives each open dimension a length or a list of lengths, and `pad` gives inputs the
    values to pad them with. A dimension that `dims` leaves open gets its lengths from the inputs in
    `options.verify`. With `measures_limits`, a checked model also records how large and how small
    each float input may be before float16 spoils the answer.

    The calls of a shipped model are never checked. So this raises `ModelError` for a fault that
    remains or that only real inputs could rule out, unless `options` turn the check off. It also
    does for a float model on a chip that has only integers.

    Only plain ONNX is checked, measured or refused in these ways. Any other model is returned once
    it is compiled.
    """
    found = await offload(identify, source, target, None, options)
    calls, onnx = calls_in(options.verify), found.plain_onnx
    if onnx:
        dims = dims_for(found.source.label, onnx.inputs, dims or {}, calls) or None
    name = name_of(source)

    async def checked_on(verify: Verify) -> Compiled:
        its = options._replace(verify=verify)
        return await prepare_any(found, target, name=name, dims=dims, pad=pad, options=its)

    model = None
    if onnx and calls and dims and any(map(is_list, dims.values())):
        verify = await offload(inputs_for_all_sizes, found, name, dims, pad, options.verify)
        with suppress(InputError):  # a resized call may not be valid, as when it holds a length
            model, options = await checked_on(verify), options._replace(verify=verify)
    if model is None:
        model = await checked_on(options.verify)
    if not onnx:
        return model
    for one in each_size(model).values():
        _refuse_floats(one, found.source.label, target)
    if announce(model.accuracy, options.policy) is None:
        return model
    _refuse_waiting(model, has_inputs=bool(calls))
    if not measures_limits:
        return model

    def work() -> Compiled:
        return _with_limits(
            model, onnx, CompileSpec(onnx.source, onnx.source.label, dims or {}, target, options)
        )

    return await in_turn(Later(object(), work))


def each_size(model: Compiled) -> Mapping[Size, Model | SplitModel]:
    """The compiled model of each size. A model with no lists of sizes is under the key ``()``."""
    return model.models if isinstance(model, SizedModel) else {(): model}


def _refuse_floats(model: Model | SplitModel, label: str, target: Target) -> None:
    """Raise `ModelError` if the host would do much of a model's work, as the chip lacks floats.

    That is over a tenth of the multiplications. A quantized model may leave a few float nodes to
    the host, but a float model would be of no use on such a `target`. `label` names the model in
    the error.
    """
    has_floats = any(NO_FLOATS in part.reason for part in host_parts(model))
    if has_floats and host_share(model) > QUIET_SHARE:
        raise ModelError(
            f"{label} computes in floats, and {target.describe()} has only integers, so the host "
            "would do its work. Quantize it with `aioqnn quantize`, and compile the result."
        )


def _refuse_waiting(model: Compiled, *, has_inputs: bool) -> None:
    """Raise `ModelError` if the check found nodes whose rounding spoilt the results on samples.

    Only real inputs can show whether such a fault matters. A load of the ONNX model would find out
    from its first calls, but the calls of a compiled model are never checked. `has_inputs` says
    whether the user gave any inputs, and only changes the error's wording.
    """
    if model.accuracy and (waiting := model.accuracy.waiting):
        first = str(waiting[0]).removesuffix(f" {waiting[0].remedy}.")
        which = "real inputs of each size" if has_inputs else "real inputs"
        raise ModelError(
            f"{model.accuracy.model} gives wrong results on sample inputs. {first} Only real "
            "inputs can show whether that matters, and no call of a compiled model is checked. "
            f"Give {which} after the model's name."
        )


def _with_limits(model: Compiled, onnx: CompileInput, spec: CompileSpec) -> Compiled:
    """Return `model` with the largest and smallest magnitude that float16 allows each input.

    A child process measures them at each size, by running the original model (`onnx`) on the CPU.
    `spec` holds the dims, target and options that `model` was compiled with. A model that does not
    run in float16 is returned as it is. If the limits of a size cannot be measured, this raises
    `ModelError` if that size was checked, and otherwise leaves it without limits.
    """
    models, calls = dict(each_size(model)), calls_in(spec.options.verify)
    wanted = {size: float16_inputs(one) for size, one in models.items() if _may_overflow(one)}
    if not wanted:
        return model
    with child.scratch_folder() as scratch:
        spec = spec._replace(
            source=spec.source.on_disk(scratch), options=spec.options._replace(verify=None)
        )
        arguments = []
        for size, inputs in wanted.items():
            dims, fitting = _at_size(model, size, spec.dims, calls)
            given = checked_inputs(fitting, spec.label, [with_dims(v, dims) for v in onnx.inputs])
            arguments.append((spec._replace(dims=dims), given, inputs, nodes_on_host(models[size])))
        found = Journal(scratch, spec.options.progress).run(
            f"find the largest and smallest inputs of {spec.label}",
            "aioqnn._compiler.tasks:measure_limits",
            arguments,
        )
    # A call is padded before its limits are tested, so they must allow the values of `pad`.
    fills = model.sizes.fills if isinstance(model, SizedModel) else {}
    padded_as_masks = {name for name, fill in fills.items() if float(fill) <= MASKED}
    for size, limits in zip(wanted, found, strict=True):
        if not isinstance(limits, Failure):
            not_masks = set(limits.not_masks) - padded_as_masks
            models[size] = limited(models[size], limits._replace(not_masks=not_masks))
        elif (report := models[size].accuracy) and report.checked:  # or the user has been warned
            why = f"it {limits.text}" if limits.kind == "crash" else limits.text
            raise ModelError(
                f"{spec.label} cannot be shipped safely. A compiled model must refuse the inputs "
                "that are too large or too small for the NPU's float16, and the search for those "
                f"on the CPU failed: {why}. Ship the ONNX model itself, whose calls are checked. "
                "Or pass --no-verify, to write it with no check and no such limits.",
                log=limits.log,
            )
    return model._replace(models=models) if isinstance(model, SizedModel) else models[()]


def _may_overflow(model: Model | SplitModel) -> bool:
    """Whether a model's NPU uses float16, and the model has an input that could overflow it.

    An unquantized float input counts, and so does any integer input, since it may be cast to
    floats.
    """
    ports = model.inputs if isinstance(model, SplitModel) else model.graphs[0].inputs
    has_integers = any(port.info.dtype.kind in "iu" for port in ports)
    in_float16 = any(uses_float16(one.info) for one in binaries_of(model))
    return in_float16 and (has_integers or bool(float16_inputs(model)))


def float16_inputs(model: Model | SplitModel) -> dict[str, bool]:
    """A model's unquantized float inputs, by name. Empty if its NPU does not use float16.

    An input's value is True if it goes straight to the NPU, and False if only the host reads it.
    """
    if not any(uses_float16(one.info) for one in binaries_of(model)):
        return {}
    model = limited(model, InputLimits())
    ports = model.inputs if isinstance(model, SplitModel) else model.graphs[0].inputs
    return {
        port.info.name: port.limit is not None
        for port in ports
        if port.native and port.info.storage_dtype.kind == "f" and not port.refuses_nan
    }


def _at_size(
    model: Compiled, size: Size, dims: Mapping[str, Any], calls: Sequence[Call]
) -> tuple[dict[str, int], Sequence[Call]]:
    """Return the dimensions of one compiled `size` of `model`, and the calls that run on it.

    The dimensions are the user's `dims`, with each list of lengths replaced by its length in
    `size`. Each of `calls` is a dict of input arrays. Those for which `size` is the smallest that
    fits are returned, padded to it. A model that has no lists of sizes gets `dims` and `calls` as
    they are.
    """
    if not isinstance(model, SizedModel):
        return dict(dims), calls
    sizes = model.sizes
    return {**dims, **dict(zip(sizes.lists, size, strict=True))}, sizes.calls_at(calls, size)
