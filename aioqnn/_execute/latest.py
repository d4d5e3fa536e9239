"""The runner of ``stream(latest=True)``, whose input is replaced for as long as its call waits."""

import functools
from typing import Any

from .._dispatch.call import Call, WithdrawnError
from .._dispatch.dispatcher import Dispatcher
from .._model.parts import Part
from .._tasks.streaming import Latest
from .runner import Runner, RunResult


class LatestRunner:
    """The runner of ``stream(latest=True)``, whose input a newer one can replace while it waits.

    Its input is a `Latest`, a box that holds the newest item. When that is replaced, `dispatcher`
    takes the waiting job out of the queue and the inner `runner` starts again with the new item.
    The call keeps its deadline and its place in the queue.
    """

    def __init__(self, dispatcher: Dispatcher, runner: Runner) -> None:
        self._dispatcher, self._runner = dispatcher, runner
        self.inputs, self.inputs_as_given = runner.inputs, runner.inputs_as_given
        self.outputs, self.outputs_as_returned = runner.outputs, runner.outputs_as_returned

    @property
    def parts(self) -> tuple[Part, ...]:
        return self._runner.parts

    async def run(
        self, call: Call, inputs: Latest, *, raw: bool, out: Any, level: int
    ) -> RunResult:
        inputs.withdraw = functools.partial(self._dispatcher.withdraw, call)
        while True:
            try:
                return await self._runner.run(call, inputs.item, raw=raw, out=out, level=level)
            except WithdrawnError:
                call.is_withdrawn, call.unfinished = False, None
