"""The routes, and who may use them."""

import dataclasses
import hmac
import os
from collections.abc import Callable, Iterable

from opentelemetry import trace
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

import aioqnn

from .inference import Inference
from .models import Catalog, Served
from .protocol import Limits, Refusal
from .responses import FAILED, error_response, json_response

_EXTENSIONS = ["binary_tensor_data", "model_configuration", "schedule_policy", "statistics"]
_MODEL = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
_LIVE, _READY = "/v2/health/live", "/v2/health/ready"


def create_app(
    backend: aioqnn.Backend,
    catalog: Catalog,
    limits: Limits,
    *,
    token: str = "",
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
        get(_LIVE, lambda: {"live": True}),
        get(_READY, lambda: _ready(catalog)),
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
    usual = {f"/v2/models/{model.name}/infer": model for model in catalog}

    async def inference_first(scope: Scope, receive: Receive, send: Send) -> None:
        """Routing would cost the usual request as much as parsing it."""
        if scope["method"] == "POST" and (model := usual.get(scope["path"])):
            await infer.answer(model, scope, receive, send)
        else:
            await app(scope, receive, send)

    return _guarded(inference_first, token) if token else inference_first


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


def _guarded(app: ASGIApp, token: str) -> ASGIApp:
    """All but the two routes that a supervisor probes need the token."""
    expected = os.fsencode(token)

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), expected)
        if (is_right and scheme.lower() == "bearer") or scope["path"] in (_LIVE, _READY):
            await app(scope, receive, send)
        else:
            refusal = Refusal('send the server\'s token as "Authorization: Bearer TOKEN".', 401)
            await error_response(refusal)(scope, receive, send)

    return guard
