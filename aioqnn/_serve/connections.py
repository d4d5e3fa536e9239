"""Accepting connections up to a limit, and closing those of slow or silent clients.

uvicorn accepts until the process has no file descriptor left, and waits for headers for ever. Its
``limit_concurrency`` answers 503 but closes no silent connection. So the server accepts for itself,
and hands each socket to uvicorn's HTTP protocol. At the limit, a new connection takes the place of
the one that has been idle longest, so silent clients cannot keep a health check out.
"""

import asyncio
import socket
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, cast

from starlette.types import ASGIApp, Receive, Scope, Send

from .limits import Limits
from .models import log

#: Seconds for which an idle connection keeps its place, so that a new one's request can arrive.
_GRACE = 0.1
_KEY = "aioqnn.connection"  # in a request's ``scope["state"]``


class Connection(asyncio.Protocol):
    """One client's connection, which wraps uvicorn's HTTP protocol in order to time the client.

    It passes asyncio's events on to the protocol that `make_http` makes, and notes since when the
    client has been idle, sending headers, or not reading its response. While it is open, it keeps
    itself in `open_connections`, the server's set of them.
    """

    def __init__(self, make_http: "MakeHttp", open_connections: set["Connection"]) -> None:
        self._http, self._open = make_http({_KEY: self}), open_connections
        self._requests = 0  # that the app is working on
        self.idle_since = monotonic()
        self._headers_since: float | None = self.idle_since
        self._unread_since: float | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._open.add(self)
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open.discard(self)
        self._http.connection_lost(exc)
        del self._http  # break a reference cycle that would keep the buffers

    def data_received(self, data: bytes) -> None:
        if not self._requests and self._headers_since is None:
            self._headers_since = monotonic()
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._unread_since = monotonic()
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._unread_since = None
        self._http.resume_writing()

    def request_began(self) -> None:
        self._requests += 1
        self._headers_since = None

    def request_ended(self) -> None:
        self._requests -= 1
        self.idle_since = monotonic()

    def is_overdue(self, now: float, limits: Limits) -> bool:
        """Whether the client has taken longer than `limits` allow to send headers or to read.

        `now` is the current time by `time.monotonic`.
        """
        headers, unread = self._headers_since, self._unread_since
        return (headers is not None and now - headers > limits.header_seconds) or (
            unread is not None and now - unread > limits.seconds
        )

    def is_closable(self, now: float, limits: Limits) -> bool:
        """Whether this connection has been idle long enough to be closed in favour of a new one.

        It never is while a request is in progress. Otherwise it may be idle for `limits.seconds` if
        it still has data to send, and for 0.1 seconds if not. `now` is the current time by
        `time.monotonic`.
        """
        if self._requests:
            return False
        is_sending = self._transport.get_write_buffer_size() > 0
        return now - self.idle_since > (limits.seconds if is_sending else _GRACE)

    def abort(self) -> None:
        self._transport.abort()


#: Makes a connection's HTTP protocol, from the state that its requests will carry.
MakeHttp = Callable[[dict[str, Any]], asyncio.Protocol]


def counting_requests(app: ASGIApp) -> ASGIApp:
    """Wrap `app` so that each `Connection` is told when its requests begin and end.

    A connection with a request in progress is then never taken for an idle one.
    """

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"][_KEY]
        connection.request_began()
        try:
            await app(scope, receive, send)
        finally:
            connection.request_ended()

    return counted


class Acceptor:
    """Accepts the server's connections up to a limit, and closes those of slow clients.

    `limits` says how many may be open, and how slow a client may be. `make_http` makes uvicorn's
    HTTP protocol for each new connection.
    """

    def __init__(self, make_http: MakeHttp, limits: Limits) -> None:
        self._make_http, self._limits = make_http, limits
        self._most = _most_connections(limits.connections)
        self._open: set[Connection] = set()

    async def accept(self, listener: socket.socket) -> None:
        """Accept connections on the socket `listener`, and start serving each, until cancelled."""
        loop, has_warned = asyncio.get_running_loop(), False
        listener.setblocking(False)
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
                await self._take(accepted)
            except ConnectionError:  # the client left first
                await asyncio.sleep(0)
            except OSError as error:  # something else has used the descriptors up
                if not has_warned:
                    log.warning("cannot accept a connection, and will keep trying: %s", error)
                has_warned = True
                self._close_longest_idle()
                await asyncio.sleep(_GRACE)

    async def close_overdue(self) -> None:
        """Keep closing the connections of clients that are too slow, until cancelled.

        It looks over all connections at intervals, which costs less than a timer for each.
        """
        while True:
            await asyncio.sleep(self._limits.header_seconds / 10)
            now = monotonic()
            for connection in [one for one in self._open if one.is_overdue(now, self._limits)]:
                connection.abort()

    async def _take(self, accepted: socket.socket) -> None:
        """Start serving HTTP on the `accepted` socket.

        At the limit of connections, this first closes the one that has been idle longest, and waits
        if none is idle.
        """
        try:
            while len(self._open) >= self._most and not self._close_longest_idle():
                await asyncio.sleep(_GRACE / 4)
        except BaseException:
            accepted.close()
            raise
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: Connection(self._make_http, self._open), accepted
        )

    def _close_longest_idle(self) -> bool:
        """Close the connection that has been idle longest, and return whether there was one.

        One with a request in progress is never closed, nor one that has only just become idle.
        """
        now = monotonic()
        idle = [one for one in self._open if one.is_closable(now, self._limits)]
        if idle:
            min(idle, key=lambda one: one.idle_since).abort()
        return bool(idle)


def _most_connections(wanted: int) -> int:
    """The limit on open connections: `wanted`, or half the file descriptors if that is less.

    Models and telemetry exporters need the process's other descriptors.
    """
    if sys.platform == "win32":
        return wanted
    import resource

    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if descriptors == resource.RLIM_INFINITY else min(wanted, descriptors // 2)
