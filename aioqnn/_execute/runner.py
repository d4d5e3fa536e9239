"""What `Graph.execute` hands a call to, once the call is admitted, and what it gets back."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from .._dispatch.call import Call
from .._dispatch.core import Result
from .._model.interface import Ops
from .._model.parts import Part
from .._runtime.engine import Engine
from ..profile import Profile
from ..profile._profile import profile_of_call
from ..tensor import TensorInfo
from .arrays import Array


class RunResult:
    """A call's outputs, in the model's order, and what ran to make them."""

    #: The core's result for each part that ran, with each slice of a batch running them all.
    #: A host part's is ``(0, 0, start, end, None)``. It is None if the call was one native call.
    ran: list[Result] | None = None
    #: For a model of several sizes: the one that it ran at, and the share that was padding.
    size: tuple[str, float] | None = None

    def __init__(
        self, arrays: dict[str, Array], profile: Profile | None, parts: tuple[Part, ...]
    ) -> None:
        self.arrays, self.profile, self.parts = arrays, profile, parts


def timing_of(call: Call, result: RunResult | None) -> tuple[int, int] | None:
    """When a call's first part started and its last ended, in ``perf_counter_ns``, if known."""
    if result is None or result.ran is None:
        return call.timing()
    return (result.ran[0][2], result.ran[-1][3]) if result.ran else None


class Runner(Protocol):
    """One way to get from a call's inputs to its outputs.

    The `Graph` above it has the deadline, the token, admission, the span and the counts.
    """

    @property
    def inputs(self) -> Mapping[str, TensorInfo]: ...

    @property
    def outputs(self) -> Mapping[str, TensorInfo]: ...

    @property
    def inputs_as_given(self) -> Mapping[str, TensorInfo]:
        """The inputs, with None for each axis that is padded, and so may be of any length."""

    @property
    def outputs_as_returned(self) -> Mapping[str, TensorInfo]:
        """The outputs, with None for each axis that is cut back to a call's own length."""

    @property
    def parts(self) -> tuple[Part, ...]: ...

    async def run(self, call: Call, inputs: Any, *, raw: bool, out: Any, level: int) -> RunResult:
        """Run the call. The result has a profile unless `level` is `OFF`.

        `inputs`, `raw` and `out` are as the user gave them to `execute`. A runner that reads
        them after it has waited for anything takes a `snapshot` first. One that fails after
        choosing a size or starting on its parts leaves what it has in `call.unfinished`.
        """


def storage_of(runner: Runner) -> list[object]:
    """How a runner stores its tensors. Two runners take the same raw codes if this is equal."""
    infos = *runner.inputs.values(), *runner.outputs.values()
    return [(info.storage_dtype, info.quantization) for info in infos]


def profiler(engine: Engine, model: str, graph: str, ops: Ops) -> Callable[..., Profile]:
    """A function that makes a call's `Profile` from the function that reads its events."""
    info = engine.info
    where: dict[str, Any] = {"backend": info.name, "soc": info.soc, "emulated": info.emulated}
    return functools.partial(profile_of_call, model=model, graph=graph, ops=ops, **where)
