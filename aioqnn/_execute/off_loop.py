"""A call's work that is too long for the loop."""

from collections.abc import Callable
from typing import Any, TypeVar

from .._dispatch.call import Call
from .._tasks.snapshot import snapshot
from .._tasks.workers import compute, compute_to_end
from .binding import Binder, Bound
from .standing import Standing

T = TypeVar("T")


async def off_loop(call: Call, function: Callable[..., T], *args: Any, to_end: bool = False) -> T:
    """`to_end` is for work that writes the caller's memory, which must not outlast the call."""
    if to_end:
        return await compute_to_end(function, *args, rank=call.priority)
    with call.interruptible():
        return await compute(function, *args, rank=call.priority)


async def bind(call: Call, binder: Binder, inputs: Any, raw: bool, out: Any) -> Bound:
    """`Binder.bind`, off the loop if it is slow."""
    if type(inputs) is Standing:
        return inputs.bound or inputs.keep(
            binder.borrow({**inputs}, raw) or await bind(call, binder, {**inputs}, raw, None),
            len(binder.outputs),
        )
    if not binder.is_slow_to_bind(inputs, out):
        return binder.bind(inputs, raw, out)
    return await off_loop(call, binder.bind, snapshot(inputs), raw, snapshot(out))
