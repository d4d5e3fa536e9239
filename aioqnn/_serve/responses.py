"""Answers that are all JSON. Clients expect every error as ``{"error": "text"}``."""

import json
from collections.abc import Mapping

from starlette.responses import Response

from .refusal import Refusal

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


def error_response(refusal: Refusal) -> Response:
    return json_response({"error": str(refusal)}, refusal.status, _HEADERS.get(refusal.status))
