"""`Backend`: one QNN backend, and the queue that all its models share."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import DTypeLike

from ._runtime import process
from ._runtime.choices import Priority, ProfileLevel, count_of, level_of
from ._runtime.info import BackendInfo, Capabilities, Statistics
from ._runtime.request import BackendArguments, checked_packages, checked_tracing
from ._tasks.workers import import_loop_support, import_off_loop
from .errors import ClosedError, InputError
from .signal import CancelToken

if TYPE_CHECKING:
    from ._compose.scope import ContextScope
    from ._model.model import Target
    from ._model.options import Fallback, Verify
    from ._model.sizes import Dims
    from ._model.source import ModelSource
    from ._runtime.closing import Lease
    from ._runtime.engine import Engine
    from ._runtime.native_model import NativeModel
    from ._runtime.opening import Opened
    from ._runtime.timeline import Timeline
    from .context import Context
    from .device import Device
    from .memory import SharedArray
    from .options import OpPackage, Options
    from .profile import Tracing


__all__ = ["Backend"]

#: The modules that only an open Backend needs. They are most of the package, so they are imported
#: when it opens, off the loop. The imports inside its methods then cost nothing.
_ONCE_OPEN = [
    f"{__package__}.{name}"
    for name in ("_runtime.opening", "_runtime.loading", "context", "device", "memory")
]


class Backend:
    """A QNN backend, such as the NPU's, with the queue that all its models share.

        async with aioqnn.Backend("htp") as backend:
            graph = (await backend.load("model.onnx")).graph()

    It is open inside ``async with``, and must be used from the event loop that opened it. Where a
    block does not fit, ``backend = await aioqnn.Backend("htp")`` opens it until `aclose`.

    `library` is a backend's name or a library's path. `soc` is the name or number of the chip to
    emulate, by default Snapdragon X Elite. A real NPU uses its own chip, and warns if `soc` names
    another. `profile` is the default profile level of calls. If it is None, ``AIOQNN_PROFILE``
    gives the level, or else it is "off". `tracing` sets how spans are recorded. `options` are the
    backend's settings, from `aioqnn.options`, and `op_packages` are libraries of custom ops.

    `lanes` is how many calls run at once (default 2), and one more may run if its priority is above
    theirs. With 1, no two native calls ever overlap. Once `max_pending` calls (default 256) are
    under way, a further `execute` waits before it allocates anything.
    """

    def __init__(
        self,
        library: str | os.PathLike[str] = "htp",
        *,
        soc: int | str | None = None,
        profile: ProfileLevel | None = None,
        lanes: int | None = None,
        max_pending: int | None = None,
        options: Options | None = None,
        op_packages: Iterable[OpPackage] = (),
        tracing: Tracing | None = None,
    ) -> None:
        if not isinstance(library, str | os.PathLike):
            raise InputError(f'library is {library!r}. Give a name such as "htp", or a path.')
        self._level = level_of(profile)
        self._request = BackendArguments(
            library,
            soc,
            options,
            count_of("lanes", lanes, 2, 64),
            count_of("max_pending", max_pending, 256, 10_000_000),
            checked_packages(op_packages),
            checked_tracing(tracing),
        )
        self._opened: Opened | None = None
        self._entered = False

    async def __aenter__(self) -> Self:
        if self._entered:
            raise ClosedError("a Backend opens only once. Make a new one.")
        self._entered = True
        try:
            process.check_not_forked()
            await import_loop_support()
            await import_off_loop(_ONCE_OPEN)
            from ._runtime.opening import open_backend

            self._opened = await open_backend(self._request)
        finally:
            self._entered = self._opened is not None
        weakref.finalize(self, self._opened.teardown.dropped).atexit = False
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the backend and all its models. Unfinished calls fail with `ClosedError`.

        Everything is freed once the calls that are running on the device have ended. This waits up
        to 10 seconds for that, and then warns and returns.
        """
        if self._opened is not None:
            await self._opened.teardown.aclose()

    def _open(self) -> Opened:
        if self._opened is None:
            raise ClosedError("the Backend is not open. Use `async with Backend() as backend:`.")
        return self._opened

    @property
    def _engine(self) -> Engine:
        return self._open().engine

    def _lease(self, model: NativeModel) -> Lease:
        from ._runtime.closing import Lease

        return Lease(self, self._engine, self._open().teardown, model)

    @property
    def info(self) -> BackendInfo:
        return self._engine.info

    @property
    def capabilities(self) -> Capabilities:
        return self._engine.driver.capabilities()

    @property
    def device(self) -> Device:
        from .device import Device

        return Device(self, self._engine, self._open().power)

    def statistics(self) -> Statistics:
        """Count the calls that wait or run now, and those that have ended since the opening.

        The result's ``models`` has those counts for each model.
        """
        return self._engine.statistics()

    def timeline(self) -> Timeline:
        """The last 4,096 calls: which model, with what outcome, and when each waited and ran."""
        return self._engine.timeline()

    async def load(
        self,
        source: ModelSource,
        *,
        name: str | None = None,
        priority: Priority = "normal",
        dims: Dims | None = None,
        fallback: Fallback = "cpu",
        pad: Mapping[str, object] | None = None,
        verify: Verify = None,
        rewrite: bool = True,
        sha256: str | None = None,
        options: Options | None = None,
        progress: Callable[[str], object] | None = None,
        timeout: float | None = None,
        cancel: CancelToken | None = None,
    ) -> Context:
        """Load a model from a path, bytes or ``hf://OWNER/NAME/PATH``, compiling it if need be.

        `name` labels its spans and errors, and defaults to the file's stem. `priority` is the
        default for its calls, and `options` are the backend's settings for this model. With
        `sha256`, a file with any other content is refused. `progress` is called with a phrase as
        each step of a compile starts, now or in the background. `timeout`, in seconds, and `cancel`
        end the load early.

        An ONNX model's open dimensions get their sizes from its calls: the CPU answers a new shape
        while that is compiled, or with ``fallback=None`` the call waits. `dims` gives them sizes to
        compile now instead. Given lists of sizes, each call is padded to the smallest that fits,
        with the values in `pad`.

        An ONNX model is compared with the CPU when it is compiled, and on real calls whose values
        are unlike those before. What the backend refuses or gets wrong runs on the host, or with
        ``fallback=None`` raises `ModelError`. `verify` can hold inputs to compare on. A check that
        cannot run gives a warning by default, and raises an error if `verify` is True or holds
        inputs. With False, nothing is checked. ``rewrite=False`` leaves in place the patterns that
        would be replaced by equal ones that the backend gets right.
        """
        from ._execute.runners import runner_with_jit
        from ._model.options import ModelOptions
        from ._runtime import loading
        from .context import Context

        model, graphs, accuracy, onnx = await loading.load(
            self._engine,
            source,
            name=name,
            priority=priority,
            dims=dims,
            pad=pad,
            model_options=ModelOptions(fallback, verify, rewrite).checked(),
            sha256=sha256,
            options=options,
            op_packages=self._request.op_packages,
            level=self._level,
            progress=progress,
            timeout=timeout,
            cancel=cancel,
            make_runner=runner_with_jit,
        )
        context = Context(self._lease(model), self._level, graphs, accuracy=accuracy, onnx=onnx)
        loading.warn_of_priority(self._engine, model)
        return context

    async def create_context(
        self,
        *,
        name: str | None = None,
        priority: Priority = "normal",
        options: Options | None = None,
    ) -> Context:
        """Create an empty context, in which to compose graphs from QNN's ops.

        `name` labels its spans and errors, `priority` is the default for its calls, and `options`
        are the backend's settings for it.
        """
        from ._runtime import loading
        from ._runtime.native_model import NativeModel
        from .context import Context
        from .options._settings import Settings

        engine, driver = self._engine, self._engine.driver
        engine.check()
        settings = Settings.resolve(driver.library.name, options, driver.settings)
        settings = settings.for_composing(driver.settings)
        model = NativeModel("context" if name is None else str(name), priority)
        native = engine.add_context(model, settings)

        def create() -> ContextScope:
            from ._compose.scope import ContextScope  # on first use, and off the loop

            scope = ContextScope(driver.library, driver.backend)
            native.create()
            return scope

        scope = await engine.run(create, discard=lambda _: engine.free(model))
        context = Context(self._lease(model), self._level, scope=scope)
        loading.warn_of_priority(engine, model)
        return context

    async def operations(self) -> Mapping[str, tuple[str, ...]]:
        """The op types that the backend lists, by package. QNN's own are in ``"qti.aisw"``."""
        from ._qnn import packages

        driver = self._engine.driver
        return await self._engine.run(
            lambda: packages.list_operations(driver.library, driver.backend)
        )

    async def shared_array(
        self,
        shape: int | Iterable[int],
        dtype: DTypeLike,
        *,
        fd: int | None = None,
        offset: int = 0,
    ) -> SharedArray:
        """Make an array that the device reads and writes in place, for inputs and ``out=``.

        It is new and zeroed, unless `fd` is given. Then it is the memory behind that file
        descriptor, from byte `offset` on, and the caller still has to close the descriptor. If the
        backend has no shared memory, the array works as an ordinary one, and its ``shared`` is
        False.
        """
        from .memory import shared_array

        return await shared_array(self._engine, shape, dtype, fd, offset)

    def __repr__(self) -> str:
        state = "not open"
        if self._opened is not None:
            state = "closed" if self._engine.closed else "open"
        return f"<Backend {os.fspath(self._request.library)!r}, {state}>"


def engine_of(backend: Backend) -> Engine:
    """The engine of an open `Backend`, for the parts of aioqnn that are built on one."""
    return backend._engine


async def target_of(backend: Backend, options: Options | None) -> Target:
    """The backend, SoC and settings that a load on an open `backend` would compile for.

    `options` are that load's settings, which are laid over the backend's own.
    """
    from ._runtime import loading
    from .options._settings import Settings

    engine = backend._engine
    engine.check()
    settings = Settings.resolve(engine.driver.library.name, options, engine.driver.settings)
    return await loading.target_of(engine, settings, backend._request.op_packages)
