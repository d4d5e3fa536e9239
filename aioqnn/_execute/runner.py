"""Defines `Runner`, to which `Graph.execute` hands each call, and the result that it gets back."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from .._dispatch.call import Call
from .._dispatch.core import Result
from .._model.arrays import Array
from .._model.interface import Ops
from .._model.parts import Part
from .._runtime.engine import Engine
from ..profile import Profile
from ..profile._profile import profile_of_call
from ..tensor import TensorInfo


class RunResult:
    """What a runner returns: a call's output `arrays` by name, its `profile`, and its `parts`.

    `profile` is None unless the call was profiled, and `parts` says where the model's nodes ran.

    `ran` has the job number, status, start, end and profile events of each part that ran, with each
    slice of a batch running them all. A host part's entry is ``(0, 0, start, end, None)``. `ran` is
    None if the call was one native call. For a model of several sizes, `size` has the one that the
    call ran at, as text, and the share of it that was padding.
    """

    ran: list[Result] | None = None
    size: tuple[str, float] | None = None

    def __init__(
        self, arrays: dict[str, Array], profile: Profile | None, parts: tuple[Part, ...]
    ) -> None:
        self.arrays, self.profile, self.parts = arrays, profile, parts


def timing_of(call: Call, result: RunResult | None) -> tuple[int, int] | None:
    """When a call's first part started and its last part ended, as `perf_counter_ns` gives them.

    `result` is what the call's runner has produced, if anything. Returns None if the times are not
    known.
    """
    if result is None or result.ran is None:
        return call.timing()
    return (result.ran[0][2], result.ran[-1][3]) if result.ran else None


class Runner(Protocol):
    """The interface of an object that takes a call from its inputs to its outputs.

    A runner only computes. The `Graph` that calls it handles the deadline, the cancel token, the
    limit on pending calls, the span and the statistics.
    """

    @property
    def inputs(self) -> Mapping[str, TensorInfo]: ...

    @property
    def outputs(self) -> Mapping[str, TensorInfo]: ...

    @property
    def inputs_as_given(self) -> Mapping[str, TensorInfo]:
        """The inputs as a caller may give them: an axis that gets padded has the length None."""

    @property
    def outputs_as_returned(self) -> Mapping[str, TensorInfo]:
        """The outputs as a caller gets them: an axis that has padding cut off has length None."""

    @property
    def parts(self) -> tuple[Part, ...]: ...

    async def run(self, call: Call, inputs: Any, *, raw: bool, out: Any, level: int) -> RunResult:
        """Run one call, and return its outputs, with a profile unless the profile `level` is 0.

        `inputs` is what the caller gave: a dict by name, or one array. With `raw`, quantized
        tensors are given and returned as the integers that the device stores. `out` has the
        caller's arrays to write outputs into, or is None.

        The user may change those dicts later, so a runner that reads them after an ``await`` first
        copies them with `snapshot`. A runner that fails after it has chosen a size or started on
        its parts leaves its result so far in `call.unfinished`.
        """


def storage_of(runner: Runner) -> list[object]:
    """List the device's dtype and the quantization of each of a runner's inputs and outputs.

    If two runners give equal lists, they take and return the same arrays with ``raw=True``, which
    skips quantizing and dequantizing.
    """
    infos = *runner.inputs.values(), *runner.outputs.values()
    return [(info.storage_dtype, info.quantization) for info in infos]


def profiler(engine: Engine, model: str, graph: str, ops: Ops) -> Callable[..., Profile]:
    """Return a function that makes the `Profile` of one call to `graph` of `model`.

    Its argument is a function that reads the call's profile events. `model` and `graph` are names,
    which the profile shows with the backend and SoC of `engine`. `ops` gives each QNN node the name
    and op type to show.
    """
    info = engine.info
    where: dict[str, Any] = {"backend": info.name, "soc": info.soc, "emulated": info.emulated}
    return functools.partial(profile_of_call, model=model, graph=graph, ops=ops, **where)
