"""Opening the listening socket, and running uvicorn until a signal asks it to shut down."""

import asyncio
import math
import socket
from collections.abc import Callable, Coroutine
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from ..errors import InputError
from .connections import Acceptor, counting_requests
from .limits import MIB, Limits


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # the second for a name that cannot be encoded
        raise InputError(
            f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None
    # Connections inherit it. Without it, a short answer waits 40 ms behind its own headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _keep_freed_memory() -> None:
    """Make glibc keep the memory of large requests for the next ones.

    By default it gives large blocks back to the system, and the page faults then double the cost of
    a request that holds an image. This allocates and frees 16 MiB once, after which glibc keeps any
    smaller block: see mallopt(3).
    """
    bytes(16 * MIB)


class Server(uvicorn.Server):
    """uvicorn's server for the ASGI `app`, with aioqnn's own handling of connections and signals.

    It keeps to the number of connections in `limits`, and closes those of slow clients. SIGINT or
    SIGTERM makes it return normally, so that the last spans can still be exported.
    """

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        _keep_freed_memory()
        super().__init__(
            uvicorn.Config(
                counting_requests(app),
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                timeout_keep_alive=75,  # longer than a gateway's, so that it is the one to close
                timeout_graceful_shutdown=math.ceil(limits.seconds),
            )
        )
        self._acceptor = Acceptor(self._make_http, limits)
        self._accepting: list[asyncio.Task[None]] = []

    def _make_http(self, state: dict[str, Any]) -> asyncio.Protocol:
        make: Callable[..., asyncio.Protocol] = AutoHTTPProtocol
        return make(config=self.config, server_state=self.server_state, app_state=state)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start uvicorn, and the tasks that accept connections on `sockets` and close slow ones.

        uvicorn itself gets no socket, since it would accept connections without a limit.
        """
        await super().startup([])
        work = [self._acceptor.close_overdue(), *map(self._acceptor.accept, sockets or ())]
        self._accepting = [asyncio.create_task(each) for each in work]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Handle SIGINT or SIGTERM by starting to shut down.

        The first signal lets open requests finish, and a second stops waiting for them. This
        replaces uvicorn's own handler, which would raise the signal again before the last spans are
        exported. uvicorn installs it with `signal.signal`, which Windows has too.
        """
        self.force_exit, self.should_exit = self.should_exit, True

    async def serve_during(
        self, listener: socket.socket, load: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        """Serve on `listener` until a signal arrives, while `load` loads the models in a task.

        If `load` fails, the server stops and its error is raised.
        """

        async def load_or_stop() -> None:
            try:
                await load()
            except Exception:
                self.should_exit = True
                raise

        loading = asyncio.create_task(load_or_stop())
        try:
            await self.serve([listener])
        finally:
            loading.cancel()
            await asyncio.wait([loading])
        if not loading.cancelled():
            loading.result()
