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
        result = await attempts.run(engine, call, self._graph, bound, level)
        if (out is None or bound.writes_out) and binder.written_as_given is not None:
            arrays = {}
            for index, name in binder.written_as_given:
                arrays[name] = bound.arrays[index]
        elif binder.is_slow_to_unpack(bound, raw):
            arrays = await off_loop(call, binder.unpack, bound, raw, to_end=bool(bound.out))
        else:
            arrays = binder.unpack(bound, raw)
        if not level:
            return RunResult(arrays, None, self.parts)
        profile = self._profile(functools.partial(engine.dispatcher.core.events, result[4]))
        return RunResult(arrays, profile, self.parts)
