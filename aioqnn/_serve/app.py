"""The server's ASGI application: every protocol's routes, behind the checks of access."""

from opentelemetry import trace
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from ..backend import Backend
from . import monitoring
from .access import Access
from .endpoint import Site
from .guard import Guard
from .limits import Limits
from .models import Catalog
from .oip import routes as oip
from .openai import routes as openai
from .refusal import Refusal
from .responses import FAILED, OPENAI, error_body, error_response, json_response


def create_app(
    backend: Backend, catalog: Catalog, limits: Limits, access: Access, *, traced: bool = False
) -> ASGIApp:
    """Build the ASGI application that serves the models in `catalog`, which run on `backend`.

    `limits` bounds the size, number and duration of requests. Every request must first pass the
    checks of token, host and origin in `access`. With `traced`, each request that runs a model gets
    a span.
    """
    site = Site(backend, catalog, limits, trace.get_tracer("aioqnn.serve") if traced else None)
    routes = [*oip.routes(site), *openai.routes(site), *monitoring.routes(site)]
    handlers = dict.fromkeys((Refusal, HTTPException, Exception), _on_error)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False
    return Guard(app, access)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail.lower()}. GET /v2 lists the extensions that are served."
        if request.scope["path"].startswith(OPENAI):
            paths = [one.path for one in request.app.routes if one.path.startswith(OPENAI)]
            message = f"{error.detail.lower()}. Of OpenAI's routes, there are {', '.join(paths)}."
        body = error_body(Refusal(message, error.status_code), request.scope)
        return json_response(body, error.status_code, error.headers)
    return error_response(
        error if isinstance(error, Refusal) else Refusal(FAILED, 500), request.scope
    )
