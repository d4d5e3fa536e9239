"""Who may use the server. `Guard` wraps the whole app, so every route is behind it.

A browser lets any web page send requests to a server on the user's machine. Such a request names
the page in ``Origin``. If the page's own domain has been pointed at this machine (DNS rebinding),
the request may have no ``Origin``, but it names that domain in ``Host``. So both are checked.
"""

import hmac
import os

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from .access import Access
from .oip.protocol import LIVE, READY
from .refusal import Refusal
from .responses import error_response


class Guard:
    """ASGI middleware that decides which requests reach `app`, by the rules in `access`.

    It first refuses a ``Host`` or ``Origin`` that is not allowed, then handles CORS, and then
    checks the bearer token.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        # Only allowed origins reach CORS. It comes before the token, which a preflight lacks.
        self._with_cors = CORSMiddleware(
            self._with_token,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origins = headers.getlist("origin")
        own_address = (scope.get("server") or [""])[0]
        answer: ASGIApp
        if not all(self._access.allows_host(host, own_address) for host in headers.getlist("host")):
            answer = _forbidden("Host", "--allow-host", scope)
        elif not all(map(self._access.allows_origin, origins)):
            answer = _forbidden("Origin", "--allow-origin", scope)
        else:
            answer = self._with_cors if origins else self._with_token
        await answer(scope, receive, send)

    async def _with_token(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on to the app, or answer 401 if it lacks the server's bearer token.

        No token is needed if the server has none, or for the liveness and readiness routes, which a
        supervisor polls.
        """
        token = self._access.token
        if not token or scope["path"] in (LIVE, READY) or _has_token(scope, token):
            await self._app(scope, receive, send)
        else:
            refusal = Refusal(
                'send the server\'s token as "Authorization: Bearer TOKEN".',
                401,
                code="invalid_api_key",
            )
            await error_response(refusal, scope)(scope, receive, send)


def _forbidden(header: str, option: str, scope: Scope) -> ASGIApp:
    message = f"the request's {header} is not allowed. To allow it, start the server with {option}."
    return error_response(Refusal(message, 403), scope)


def _has_token(scope: Scope, token: str) -> bool:
    scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
    is_right = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(token))
    return is_right and scheme.lower() == "bearer"
