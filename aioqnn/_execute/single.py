"""The `Runner` of an ordinary model: one graph, and one native call."""

import functools
from typing import Any

from .._dispatch.call import Call
from .._model.interface import GraphInterface
from .._model.parts import parts_of
from .._runtime.engine import Engine
from .._runtime.native_context import NativeGraph
from . import attempts
from .binding import Binder
from .off_loop import bind, off_loop
from .runner import RunResult, profiler
from .slicing import why_not_sliced


class SingleRunner:
    """Runs a model that is one QNN graph: binds the arrays, submits a job, unpacks the outputs.

    `graph` is loaded on `engine`, and `interface` describes its inputs, outputs and ops.
    """

    def __init__(self, engine: Engine, graph: NativeGraph, interface: GraphInterface) -> None:
        self._engine, self._graph = engine, graph
        driver, context = engine.driver, graph.context
        self._binder = Binder(
            context.name,
            interface.inputs,
            interface.outputs,
            narrow=driver.library.narrows_int64,
            batches=driver.capabilities().batch_multiples and context.settings.batch_multiples,
            defers=engine.dispatcher.converter is not None,
            why_not_sliced=why_not_sliced(interface.rows, context.settings.batch_multiples),
        )
        self.inputs, self.outputs = self._binder.inputs, self._binder.outputs
        self.inputs_as_given, self.outputs_as_returned = self.inputs, self.outputs
        self.parts = parts_of(interface, engine.info.name)
        self._profile = profiler(engine, context.name, interface.name, interface.ops)

    async def run(self, call: Call, inputs: Any, *, raw: bool, out: Any, level: int) -> RunResult:
        engine, binder = self._engine, self._binder
        bound = binder.fast_paths[raw](inputs, out) or await bind(call, binder, inputs, raw, out)
        started = attempts.start(engine, call, self._graph, bound, level)
        # The result is put together while the device works, if its arrays need no unpacking.
        result = RunResult({}, None, self.parts)
        places = binder.written_as_given if out is None or bound.writes_out else None
        for index, name in places or ():
            result.arrays[name] = bound.arrays[index]
        ended = await attempts.run(engine, call, self._graph, bound, level, started)
        if places is None and binder.is_slow_to_unpack(bound, raw):
            result.arrays = await off_loop(call, binder.unpack, bound, raw, to_end=bool(bound.out))
        elif places is None:
            result.arrays = binder.unpack(bound, raw)
        if level:
            events = functools.partial(engine.dispatcher.core.events, ended[4])
            result.profile = self._profile(events)
        return result
