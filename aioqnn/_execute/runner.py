"""What `Graph.execute` hands a call to, once the call is admitted."""

from collections.abc import Mapping
from typing import Any, Protocol

from .._dispatch.call import Call
from .._model.parts import Part
from ..profile import Profile
from ..tensor import TensorInfo
from .arrays import Array


class Runner(Protocol):
    """One way to get from a call's inputs to its outputs.

    The `Graph` above it has the deadline, the token, admission, the span and the counts.
    """

    @property
    def inputs(self) -> Mapping[str, TensorInfo]: ...

    @property
    def outputs(self) -> Mapping[str, TensorInfo]: ...

    @property
    def parts(self) -> tuple[Part, ...]: ...

    async def run(
        self, call: Call, inputs: Any, *, raw: bool, out: Any, level: int
    ) -> tuple[dict[str, Array], Profile | None]:
        """The outputs in the model's order, and a profile unless `level` is `OFF`.

        `inputs`, `raw` and `out` are as the user gave them to `execute`. A runner that reads
        them after it has waited for anything takes a `snapshot` first.
        """
