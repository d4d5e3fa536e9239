"""What every route that runs a model shares: admission, time limits, errors, traces and counts."""

import json
from time import perf_counter_ns
from typing import Any, NamedTuple, TypeVar

from opentelemetry import propagate, trace
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from .._telemetry.failures import current_span
from ..backend import Backend
from ..errors import AbortedError, DeviceLostError, InputError, QnnError, TimedOutError
from . import bodies
from .limits import Limits
from .models import Catalog, Served, log
from .refusal import Refusal
from .responses import FAILED, error_body, error_response
from .watch import Watch

T = TypeVar("T")

_HUNG_UP = 499  # nobody is left to read this status, but it shows in the trace
_OUTCOMES = {200: "success", _HUNG_UP: "cancel", 504: "timeout"}
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Site(NamedTuple):
    """What all routes of one server share.

    That is the `backend`, the `catalog` of served models, the `limits` on clients, and the `tracer`
    for requests' spans, which is None if they are not traced.
    """

    backend: Backend
    catalog: Catalog
    limits: Limits
    tracer: trace.Tracer | None


class Exchange:
    """One HTTP request in progress. A route reads the body and sends its response through this.

    It is made from ASGI's `scope`, `receive` and `send`, and the server's `limits`. Its `cancel` is
    a token that is cancelled when the client hangs up. Its `model` is the served model that the
    request is for, once the route has named that to `admit`.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, limits: Limits) -> None:
        self.scope, self._receive, self._send, self._limits = scope, receive, send, limits
        self.watch = Watch(receive, limits.seconds)
        self.cancel = self.watch.token  #: which is cancelled when the client hangs up
        self.model: Served[Any] | None = None
        self.is_admitted = self.is_read = self._streams = False

    def admit(self, model: Served[T]) -> T:
        """Count this request against `model`'s limit on concurrent requests, until it ends.

        Returns the loaded object that runs the model, such as a `Graph`. The request is refused
        with status 503 if the model is at its limit or is not ready.
        """
        self.model = model
        if model.in_flight >= self._limits.requests:
            raise Refusal(f"{model.name} is overloaded. Try again in a moment.", 503)
        model.in_flight += 1
        self.is_admitted = True
        return model.get()

    async def read(self, limits: Limits | None = None) -> bodies.Body:
        """Receive the request's whole body, within `limits`, which default to the server's."""
        body = bodies.Body(self.scope["headers"], limits or self._limits)
        await body.read(self._receive)
        self.is_read = True
        self.watch.working()
        return body

    async def answer(self, answer: bodies.Answer, encoding: str | None = None) -> None:
        self.watch.sending()
        await bodies.write(self._send, answer, encoding)

    async def send_event(self, data: str, *, is_last: bool = False) -> None:
        """Send `data` as a server-sent event. The first call starts the response.

        `is_last` ends the response. No time limit applies here, because `connections.py` closes the
        connection of a client that stops reading.
        """
        if not self._streams:
            self._streams = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
        body = f"data: {data}\n\n".encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def refuse(self, refusal: Refusal) -> None:
        if self._streams:  # the status has gone out, so the error is the last event
            await self.send_event(json.dumps(error_body(refusal, self.scope)), is_last=True)
        else:
            await error_response(refusal, self.scope)(self.scope, self._receive, self._send)


class Endpoint:
    """The base class of routes that run a model. A subclass defines `serve`.

    `site` holds the server's backend, models, limits and tracer. This class adds the time limits,
    error responses, span and statistics. It is an ASGI app rather than a Starlette function, so
    that a request counts against its model's limit until the last byte of its response has been
    sent.
    """

    def __init__(self, site: Site) -> None:
        self.site = site

    async def serve(self, exchange: Exchange) -> None:
        """Handle the request `exchange`: read its body, run its model and send the response.

        Subclasses implement this, and must call `exchange.admit` to count the request against its
        model's limit. An exception that it raises is sent as an error response.
        """
        raise NotImplementedError

    def route(self, scope: Scope) -> str:
        """The URL path that names the span of the request with this ASGI `scope`.

        It is also the span's ``http.route`` attribute. By default it is the request's own path.
        """
        return str(scope["path"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.site.tracer is None:
            await self._respond(scope, receive, send)
            return
        route = self.route(scope)
        with current_span(
            self.site.tracer,
            f"POST {route}",
            context=propagate.extract(Headers(scope=scope)),
            kind=trace.SpanKind.SERVER,
            attributes={
                "http.request.method": "POST",
                "http.route": route,
                "url.path": scope["path"],
                "url.scheme": scope["scheme"],
            },
        ) as span:
            status = await self._respond(scope, receive, send)
            span.set_attribute("http.response.status_code", status)
            if status >= 500:
                span.set_status(trace.StatusCode.ERROR)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> int:
        """Handle one ASGI request, and return the HTTP status with which it ended.

        A failure is sent to the client as an error response. If the client hung up, nothing is sent
        and the status is 499. The outcome is added to the model's statistics, unless the request
        failed before its model was known.
        """
        start, refusal = perf_counter_ns(), None
        exchange = Exchange(scope, receive, send, self.site.limits)
        try:
            await self._serve_in_time(exchange)
        except Exception as error:
            refusal = await self.explain(error, exchange)
        finally:
            if exchange.model and exchange.is_admitted:
                exchange.model.in_flight -= 1
        status = refusal.status if refusal else 200
        if exchange.model:
            outcome = _OUTCOMES.get(status, "fail") if exchange.is_admitted else "overload"
            exchange.model.count(outcome, perf_counter_ns() - start)
        if refusal and status != _HUNG_UP:
            await exchange.refuse(refusal)
        return status

    async def _serve_in_time(self, exchange: Exchange) -> None:
        """Run the route's `serve` on the request `exchange`, within the limits on a slow client.

        A body that arrives too slowly raises a `Refusal` with status 408. A response that is read
        too slowly raises `ClientDisconnect`. The model's own time does not count.
        """
        watch, seconds = exchange.watch, self.site.limits.seconds
        try:
            async with watch.timeout:
                await self.serve(exchange)
        except TimeoutError:
            if not watch.timeout.expired():  # it was the model call's own timeout
                raise
            if not exchange.is_read:
                raise Refusal(f"the body did not arrive within {seconds:g} seconds.", 408) from None
            raise ClientDisconnect from None  # it has stopped reading, and uvicorn closes it
        finally:
            watch.close()

    async def explain(self, error: Exception, exchange: Exchange) -> Refusal:
        """Return the HTTP error to send for an `error` from handling the request `exchange`.

        A `Refusal` keeps its message and status. Bad input gives 400, a client that hung up 499, a
        lost NPU 503 and a timeout 504. Any other error may name files, so it is only logged, with
        the name of the request's model, and the client gets a plain 500. After a lost NPU, this
        also waits to see which of the served models came back.
        """
        match error:
            case Refusal():
                return error.bare()
            case InputError():
                return Refusal(error.args[0])
            case AbortedError() | ClientDisconnect():
                return Refusal("the client hung up.", _HUNG_UP)
            case TimedOutError():
                return Refusal(
                    f"the timeout, which is in microseconds, ran out: {error.args[0]}", 504
                )
            case DeviceLostError():
                for each in self.site.catalog:
                    await each.notice_loss()
                return Refusal("the NPU was lost during the call.", 503)
        unforeseen = None if isinstance(error, QnnError) else error
        name = exchange.model.name if exchange.model else "the server"
        log.error("a call to %s failed: %s", name, error, exc_info=unforeseen)
        return Refusal(FAILED, 500)
