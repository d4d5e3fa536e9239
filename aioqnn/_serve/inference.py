"""The path of one inference request: admit, read, parse, execute, answer."""

from collections.abc import Mapping
from time import perf_counter_ns

from opentelemetry import propagate, trace
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from .._execute.arrays import Array
from .._runtime.choices import rank_of
from .._tasks.workers import compute
from .._telemetry.failures import current_span
from ..errors import AbortedError, DeviceLostError, InputError, QnnError, TimedOutError
from ..graph import Graph
from ..signal import CancelToken
from . import answers, bodies, parsing
from .models import Catalog, Served, log
from .protocol import Limits, Refusal
from .responses import FAILED, error_response
from .watch import Watch

_HUNG_UP = 499  # nobody is left to read it, but it shows in the trace
_QUICK_VALUES = 512  # fewer are written as JSON sooner than a thread is woken
_OUTCOMES = {200: "success", _HUNG_UP: "cancel", 504: "timeout"}


class Inference:
    """An ASGI endpoint, so that a request keeps its place until its answer has been sent."""

    def __init__(self, catalog: Catalog, limits: Limits, tracer: trace.Tracer | None) -> None:
        self._catalog, self._limits, self._tracer = catalog, limits, tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        model = self._catalog.find(**scope["path_params"])
        if self._tracer is None:
            await self._admit(model, scope, receive, send)
            return
        route = f"/v2/models/{model.name}/infer"
        with current_span(
            self._tracer,
            f"POST {route}",
            context=propagate.extract(Headers(scope=scope)),
            kind=trace.SpanKind.SERVER,
            attributes={"http.request.method": "POST", "http.route": route},
        ) as span:
            status = await self._admit(model, scope, receive, send)
            span.set_attribute("http.response.status_code", status)
            if status >= 500:
                span.set_status(trace.StatusCode.ERROR)

    async def _admit(self, model: Served, scope: Scope, receive: Receive, send: Send) -> int:
        """Answer in one way or another, and give the status."""
        start, refusal = perf_counter_ns(), None
        is_full = model.in_flight >= self._limits.requests
        if is_full:
            refusal = Refusal(f"{model.name} is overloaded. Try again in a moment.", 503)
        else:
            model.in_flight += 1
            try:
                await self._serve(model, scope, receive, send)
            except Exception as error:
                refusal = await self._explain(error, model)
            finally:
                model.in_flight -= 1
        status = refusal.status if refusal else 200
        outcome = "overload" if is_full else _OUTCOMES.get(status, "fail")
        model.count(outcome, perf_counter_ns() - start)
        if refusal and status != _HUNG_UP:
            await error_response(refusal)(scope, receive, send)
        return status

    async def _serve(self, model: Served, scope: Scope, receive: Receive, send: Send) -> None:
        graph, seconds, is_read = model.graph(), self._limits.seconds, False
        body = bodies.Body(scope["headers"], self._limits)
        watch = Watch(receive, seconds)
        try:
            async with watch.timeout:
                await body.read(receive)
                is_read = True
                watch.working()
                answer = await _infer(body, model, graph, watch.token)
                watch.sending()
                await bodies.write(send, answer, body.answer_encoding)
        except TimeoutError:
            if not watch.timeout.expired():  # the call's own
                raise
            if not is_read:
                raise Refusal(f"the body did not arrive within {seconds:g} seconds.", 408) from None
            raise ClientDisconnect from None  # it has stopped reading, and uvicorn closes it
        finally:
            watch.close()

    async def _explain(self, error: Exception, model: Served) -> Refusal:
        """Only errors about the request are passed on. The backend's own may name files."""
        match error:
            case Refusal():
                return Refusal(str(error), error.status)  # without the frames that hold the body
            case InputError():
                return Refusal(error.args[0])
            case AbortedError() | ClientDisconnect():
                return Refusal("the client hung up.", _HUNG_UP)
            case TimedOutError():
                return Refusal("the request's timeout, which is in microseconds, ran out.", 504)
            case DeviceLostError():
                for each in self._catalog:
                    await each.notice_loss()
                return Refusal("the NPU was lost during the call.", 503)
        unforeseen = None if isinstance(error, QnnError) else error
        log.error("a call to %s failed: %s", model.name, error, exc_info=unforeseen)
        return Refusal(FAILED, 500)


async def _infer(
    body: bodies.Body, model: Served, graph: Graph, token: CancelToken
) -> answers.Answer:
    if body.is_quick():
        call = _parse(body, model)
    else:
        call = await compute(_parse, body, model, rank=rank_of(model.priority))
    outputs = await graph.execute(
        call.inputs, cancel=token, priority=call.priority, timeout=call.timeout
    )
    encoding = body.answer_encoding
    if encoding or answers.values_in_json(call, outputs) > _QUICK_VALUES:
        rank = rank_of(call.priority or model.priority)
        return await compute(_answer, call, model, outputs, encoding, rank=rank)
    return _answer(call, model, outputs, None)


def _parse(body: bodies.Body, model: Served) -> parsing.Parsed:
    content = body.content()
    body.chunks.clear()  # or a waiting request would hold its bytes twice
    return parsing.parse(content, body.json_length, model.inputs, model.output_names)


def _answer(
    call: parsing.Parsed, model: Served, outputs: Mapping[str, Array], encoding: str | None
) -> answers.Answer:
    answer = answers.answer_to(call, model.name, outputs)
    return bodies.compressed(answer, encoding) if encoding else answer
