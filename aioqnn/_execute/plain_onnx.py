"""Builds the runners of a plain ONNX model, which is kept for the CPU and later compiles."""

from collections.abc import Callable, Mapping

from .._dispatch.call import Call
from .._model.sizes import Size
from .._runtime.jit import Jit, OneSize
from .._runtime.placing import Placed, PlacedSizes
from .._tasks.workers import compute, offload
from .checked import CheckedRunner
from .open_shapes import OpenShapesRunner
from .runner import Runner
from .shapes import ShapesRunner


async def runner_for_onnx(
    jit: Jit, placed: Placed | None, call: Call, make: Callable[[OneSize], Runner]
) -> Runner:
    """Build the runner of a plain ONNX model, which checks, pads and compiles new shapes as needed.

    `jit` holds the original model, its load's options and its session on the CPU. `placed` is what
    the load has compiled and put on the device, or None if a dimension is open. `call` is the load
    itself. `make` builds the plain runner, with no checks, of one compiled size.

    If the user gave inputs to check the model on (``verify=``), their peaks are recorded as
    checked. With an open dimension, this first compiles the sizes that they need, and waits for
    that.
    """
    dims, given = jit.original.dims, []
    if not isinstance(jit.original.options.verify, bool | None):
        given = await offload(jit.original.given_inputs)
    if placed is None:
        opened = OpenShapesRunner(jit, make)
        for inputs in given:
            await opened.compile_ahead(call, inputs)
        return opened
    if not isinstance(placed, PlacedSizes):
        checked = CheckedRunner(jit, dims.fixed, placed, make)
        for inputs in given:
            await compute(checked.note_checked, inputs)
        return checked
    sizes, each = placed.sizes, dict[Size, CheckedRunner]()
    for size, one in placed.each.items():
        assert not isinstance(one, PlacedSizes)
        its: Mapping[str, int] = {**dims.fixed, **dict(zip(sizes.lists, size, strict=True))}
        each[size] = CheckedRunner(jit, its, one, make)
    for inputs in given:
        await compute(each[sizes.fitting(sizes.measure(inputs))].note_checked, inputs)
    ahead = ShapesRunner(sizes, placed.cuts, placed.padding, each)
    if all(evidence.harmless for evidence in placed.padding.values()):
        return ahead
    return OpenShapesRunner(jit, make, ahead)
