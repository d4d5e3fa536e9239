"""Runs the slow parts of a call on a worker thread, so that they do not block the loop."""

from collections.abc import Callable
from typing import Any, TypeVar

from .._dispatch.call import Call
from .._tasks.snapshot import snapshot
from .._tasks.workers import compute, compute_to_end
from .binding import Binder, Bound
from .prebound import PreboundInputs

T = TypeVar("T")


async def off_loop(call: Call, function: Callable[..., T], *args: Any, to_end: bool = False) -> T:
    """Call ``function(*args)`` on a worker thread at the priority of `call`, and return its result.

    Normally a cancelled call stops waiting at once. With `to_end`, it waits for the function to
    end. Use that for work that writes to the caller's memory.
    """
    if to_end:
        return await compute_to_end(function, *args, priority=call.priority)
    with call.interruptible():
        return await compute(function, *args, priority=call.priority)


async def bind(call: Call, binder: Binder, inputs: Any, raw: bool, out: Any) -> Bound:
    """Have `binder` check and convert a call's `inputs`, and add buffers for its outputs.

    Returns the arrays, ready for the device. `raw` says that the inputs are in the device's own
    types, and `out` has any output arrays that the caller gave. The work goes to a worker thread if
    it would block the loop for long.

    Inputs of the class `PreboundInputs`, which a language model passes again at each step, reuse
    the arrays from their first call, unless an input had to be copied. `out` is ignored for them.
    """
    if type(inputs) is PreboundInputs:
        return inputs.bound or inputs.keep(
            binder.borrow({**inputs}, raw) or await bind(call, binder, {**inputs}, raw, None),
            len(binder.outputs),
        )
    if not binder.is_slow_to_bind(inputs, out):
        return binder.bind(inputs, raw, out)
    return await off_loop(call, binder.bind, snapshot(inputs), raw, snapshot(out))
