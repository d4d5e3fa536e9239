"""The route that runs a graph: parse the body, execute, and write the answer."""

from collections.abc import Mapping
from time import perf_counter_ns

from starlette.types import Scope

from ..._model.arrays import Array
from ..._runtime.choices import priority_of
from ..._tasks.workers import compute
from .. import bodies
from ..endpoint import Endpoint, Exchange
from . import answers, parsing
from .models import ServedGraph, find

#: Writing fewer values than this as JSON takes less time than waking a thread to do it.
_QUICK_VALUES = 512


class Inference(Endpoint):
    def route(self, scope: Scope) -> str:
        return f"{find(self.site.catalog, ServedGraph, **scope['path_params']).route}/infer"

    async def serve(self, exchange: Exchange) -> None:
        model = find(self.site.catalog, ServedGraph, **exchange.scope["path_params"])
        graph = exchange.admit(model)
        body = await exchange.read()
        read = perf_counter_ns()
        if body.is_quick():
            call = _parse(body, model)
        else:
            call = await compute(_parse, body, model, priority=priority_of(model.priority))
        model.check_open_axes(call.inputs, self.site.limits.dim)
        parsed = perf_counter_ns()
        outputs = await graph.execute(
            call.inputs, cancel=exchange.cancel, priority=call.priority, timeout=call.timeout
        )
        executed = perf_counter_ns()
        model.parsing += parsed - read
        encoding = body.answer_encoding
        if encoding or answers.values_in_json(call, outputs) > _QUICK_VALUES:
            priority = priority_of(call.priority or model.priority)
            answer = await compute(_answer, call, model, outputs, encoding, priority=priority)
        else:
            answer = _answer(call, model, outputs, None)
        model.answering += perf_counter_ns() - executed
        del call  # a slow reader must not keep the inputs in memory
        await exchange.answer(answer, encoding)


def _parse(body: bodies.Body, model: ServedGraph) -> parsing.Parsed:
    return parsing.parse(body.take(), body.json_length, model.inputs, model.output_names)


def _answer(
    call: parsing.Parsed, model: ServedGraph, outputs: Mapping[str, Array], encoding: str | None
) -> bodies.Answer:
    answer = answers.answer_to(call, model.name, outputs)
    return bodies.compressed(answer, encoding) if encoding else answer
