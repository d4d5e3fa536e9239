"""Serve two models over HTTP from one NPU.

    pip install fastapi uvicorn
    python examples/server.py URGENT_MODEL [BULK_MODEL]

    GET  /models          each model's inputs
    POST /models/<name>   {"<input>": [[...]]} gives {"<output>": [[...]]}
    GET  /statistics      the backend's queue

The first model's calls go ahead of the second's. A client that hangs up cancels its call, and a
model that has too many requests answers 503. With OTEL_EXPORTER_OTLP_ENDPOINT set, a request's
trace runs from the client's `traceparent` header down to the ops.

It is for programs on this machine: a request from a web page, or for another host, gets 403.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import logging
import os
import re
import signal
from pathlib import Path

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from opentelemetry import propagate, trace
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect

import aioqnn

TIMEOUT_SECONDS = 30
HOSTS = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
STATUSES = {
    aioqnn.InputError: 422,
    aioqnn.AbortedError: 499,  # nobody is left to read it, but it shows in the trace
    ClientDisconnect: 499,
    aioqnn.TimedOutError: 504,
}

tracer = trace.get_tracer("server")


def refusing_web_pages(app):
    """Middleware that answers 403 to requests from web pages.

    Any page in a browser can send to 127.0.0.1, but its Origin or Host header gives it away.
    """

    async def guard(scope, receive, send):
        answer = app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            host = headers.get("host", "")
            own = f"http://{host}"  # the origin of FastAPI's /docs
            if not HOSTS.fullmatch(host) or headers.get("origin", own) != own:
                answer = JSONResponse({"detail": "this Host or Origin is not allowed"}, 403)
        await answer(scope, receive, send)

    return guard


def create_app(models, *, library="htp", max_requests=16):
    """Make the app. `models` maps each model's name to its file, with the most urgent first."""
    graphs = {}
    # Each model has its own places, so a flood of bulk work turns no urgent request away.
    places = {name: asyncio.Semaphore(max_requests) for name in models}

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with aioqnn.Backend(library, profile="sampled") as app.state.backend:
            for name, source in models.items():
                priority = "low" if graphs else "high"
                context = await app.state.backend.load(source, name=name, priority=priority)
                graphs[name] = context.graph()
            yield

    # `infer` makes the request's span, as older FastAPI makes none. Newer ones must not add theirs.
    # Nor may they export errors as logs: an error's text can quote an input.
    app = FastAPI(title="aioqnn", lifespan=lifespan, telemetry={"tracing": False, "logs": False})
    app.add_middleware(refusing_web_pages)

    @app.get("/models")
    async def describe():
        return {
            name: {each.name: [str(each.dtype), each.shape] for each in graph.inputs.values()}
            for name, graph in graphs.items()
        }

    @app.get("/statistics")
    async def statistics():
        return dataclasses.asdict(app.state.backend.statistics())

    @app.post("/models/{name}")
    async def infer(name: str, request: Request):
        if name not in graphs:
            raise HTTPException(404, f"the models are {', '.join(graphs)}")
        client = propagate.extract(request.headers)
        with tracer.start_as_current_span(
            f"POST /models/{name}",
            client,
            trace.SpanKind.SERVER,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            if places[name].locked():
                response = JSONResponse({"detail": "overloaded"}, 503, {"Retry-After": "1"})
            else:
                async with places[name]:
                    response = await answer(graphs[name], request)
            span.set_attribute("http.response.status_code", response.status_code)
            if response.status_code >= 500:
                span.set_status(trace.StatusCode.ERROR)
            return response

    return app


async def answer(graph, request):
    try:
        inputs = await read_inputs(request)
        async with cancelled_on_disconnect(request) as token:
            outputs = await graph.execute(inputs, cancel=token, timeout=TIMEOUT_SECONDS)
    except (aioqnn.QnnError, ClientDisconnect) as error:
        if type(error) not in STATUSES:  # the backend's own errors may name files
            logging.getLogger("server").error("a call failed: %s", error)
            return JSONResponse({"detail": "the server failed, and its log says why"}, 500)
        detail = str(error).encode(errors="replace").decode()  # it may quote the client
        return JSONResponse({"detail": detail}, STATUSES[type(error)])
    try:
        return JSONResponse({name: array.tolist() for name, array in outputs.items()})
    except ValueError:
        return JSONResponse({"detail": "the result holds NaN or infinity, which JSON cannot"}, 422)


async def read_inputs(request):
    try:
        return await request.json()
    except (ValueError, RecursionError) as error:
        raise aioqnn.InputError(f"the body is not JSON: {error}") from None


@contextlib.asynccontextmanager
async def cancelled_on_disconnect(request):
    """Give a token that is cancelled if the client hangs up.

    Use it after reading the request's body: the next message can then only be the hang-up.
    """
    token = aioqnn.CancelToken()

    async def watch():
        await request.receive()
        token.cancel("the client disconnected")

    watcher = asyncio.create_task(watch())
    try:
        yield token
    finally:
        watcher.cancel()


def export_traces():
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    os.environ.setdefault("OTEL_SERVICE_NAME", "aioqnn-server")
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


def main():
    parser = argparse.ArgumentParser(description="Serve two models over HTTP from one NPU.")
    parser.add_argument("models", nargs="+", type=Path, help="the urgent one first")
    parser.add_argument("--backend", default="htp")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-requests", type=int, default=16, help="at once, for each model")
    arguments = parser.parse_args()
    models = {path.stem: path for path in arguments.models}
    if len(models) < len(arguments.models):
        parser.error("a model is served under its file's stem, so these must differ")
    if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
        export_traces()
    app = create_app(models, library=arguments.backend, max_requests=arguments.max_requests)
    # SIGTERM then ends the process as Ctrl-C does, and the last spans are still exported.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    uvicorn.run(app, host="127.0.0.1", port=arguments.port, access_log=False)


if __name__ == "__main__":
    main()
