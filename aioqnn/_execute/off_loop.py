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
    """Call `function` on a worker, at the call's priority.

    With `to_end`, a cancelled call waits for it. Use that for work that writes the caller's memory.
    """
    if to_end:
        return await compute_to_end(function, *args, priority=call.priority)
    with call.interruptible():
        return await compute(function, *args, priority=call.priority)


async def bind(call: Call, binder: Binder, inputs: Any, raw: bool, out: Any) -> Bound:
    """`Binder.bind`, off the loop if it is slow."""
    if type(inputs) is PreboundInputs:
        return inputs.bound or inputs.keep(
            binder.borrow({**inputs}, raw) or await bind(call, binder, {**inputs}, raw, None),
            len(binder.outputs),
        )
    if not binder.is_slow_to_bind(inputs, out):
        return binder.bind(inputs, raw, out)
    return await off_loop(call, binder.bind, snapshot(inputs), raw, snapshot(out))
