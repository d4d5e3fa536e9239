"""JSON responses, and error responses in the form that each protocol's clients expect."""

import json
from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Scope

from .refusal import Refusal

OPENAI = "/v1/"
FAILED = "the server failed, and its log says why."
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    # In ASCII: an error may quote a name that UTF-8 cannot hold.
    return Response(json.dumps(value), status, headers, "application/json")


def error_response(refusal: Refusal, scope: Scope) -> Response:
    return json_response(error_body(refusal, scope), refusal.status, _HEADERS.get(refusal.status))


def error_body(refusal: Refusal, scope: Scope) -> object:
    if not scope["path"].startswith(OPENAI):
        return {"error": str(refusal)}
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    error = {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}
    return {"error": error}
