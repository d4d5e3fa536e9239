"""The routes. All of them are behind the guard."""

import dataclasses
from collections.abc import Callable, Iterable

from opentelemetry import trace
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

import aioqnn

from .access import Access
from .guard import Guard
from .inference import Inference
from .models import Catalog, Served
from .protocol import LIVE, READY, Limits, Refusal
from .responses import FAILED, error_response, json_response

_EXTENSIONS = ["binary_tensor_data", "model_configuration", "schedule_policy", "statistics"]
_MODEL = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"


def create_app(
    backend: aioqnn.Backend,
    catalog: Catalog,
    limits: Limits,
    access: Access,
    *,
    traced: bool = False,
) -> ASGIApp:
    def statistics(models: Iterable[Served]) -> object:
        return {
            "model_stats": [model.statistics() for model in models],
            "backend": dataclasses.asdict(backend.statistics()),
        }

    def get(path: str, describe: Callable[..., object]) -> Route:
        async def endpoint(request: Request) -> Response:
            named = [catalog.find(**request.path_params)] if request.path_params else []
            return json_response(describe(*named))

        return Route(path, endpoint)

    infer = Inference(catalog, limits, trace.get_tracer("aioqnn.serve") if traced else None)
    server = {"name": "aioqnn", "version": aioqnn.__version__, "extensions": _EXTENSIONS}
    routes = [
        *(Route(f"{path}/infer", infer, methods=["POST"]) for path in _MODEL),
        get("/v2", lambda: server),
        get(LIVE, lambda: {"live": True}),
        get(READY, lambda: _ready(catalog)),
        get("/v2/models/stats", lambda: statistics(catalog)),
    ]
    for path in _MODEL:
        routes += (
            get(path, Served.metadata),
            get(f"{path}/config", Served.config),
            get(f"{path}/ready", lambda model: {"name": model.name} | _ready([model])),
            get(f"{path}/stats", lambda model: statistics([model])),
        )
    handlers = dict.fromkeys((Refusal, HTTPException, Exception), _on_error)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False
    return Guard(app, access)


def _ready(models: Iterable[Served]) -> dict[str, object]:
    if not all(model.is_ready for model in models):
        # The protocol says false with a 4xx.
        raise Refusal("not ready: a model is still loading, or was lost with the NPU.")
    return {"ready": True}


async def _on_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail.lower()}. GET /v2 lists the extensions that are served."
        return json_response({"error": message}, error.status_code, error.headers)
    return error_response(error if isinstance(error, Refusal) else Refusal(FAILED, 500))
