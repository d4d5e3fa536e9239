"""Runs a whole plain ONNX model on the CPU, as the reference for checks and as the fallback."""

import logging
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import anyio

from .._dispatch.call import Call
from .._model.arrays import Tensors
from .._model.parts import HostPart
from .._model.source import Source
from .._subprocess.interruptions import says_out_of_memory
from .._tasks.wakeup import NEVER
from .._tasks.workers import offload, spawn
from ..errors import ModelError, UnsupportedError
from . import machine
from .background import Background, Task
from .engine import Engine
from .host import HostSession, host_semaphores

#: The seconds for which the session stays open after a comparison, and after answering a call.
AFTER_COMPARING, AFTER_ANSWERING = 2.0, 30.0
#: Parsing more bytes than this would hold the GIL for milliseconds.
_LONG_TO_PARSE = 4 << 20

_logger = logging.getLogger("aioqnn")


class UnusableError(ModelError):
    """A model cannot be opened on the CPU, and trying again would not help.

    ONNX Runtime is not installed or cannot load the model, or the model's file is lost.
    """


class LostFileError(UnusableError):
    """A model cannot be opened on the CPU, because its file has been written over or removed.

    A call that needs the CPU then fails, rather than going on without its check.
    """


def _free(sessions: list[Any]) -> None:
    sessions.clear()  # which joins their threads
    machine.return_free_memory()


class CpuCopy(HostSession):
    """An ONNX Runtime session that runs a whole model on the CPU, as reference and fallback.

    `part` is the ONNX model with all its nodes, and `name` names it in messages. `weights` has its
    files of external weights, by the names that the model uses for them.

    The session is opened when it is needed, in a task of `background`, and freed when it has been
    idle for a while. Use this object on the event loop of `engine`.
    """

    def __init__(
        self,
        engine: Engine,
        background: Background,
        name: str,
        part: HostPart,
        weights: Mapping[str, Source],
    ) -> None:
        super().__init__(name, part)
        self._loop, self._background, self._weights = engine.loop, background, weights
        self.nodes, self.ops = part.nodes, part.ops
        #: Why it cannot be opened, once that is known.
        self.unusable: UnusableError | None = None
        #: Whether it has answered every call so far, while the first compile is still going on.
        self.awaits_first_compile = False
        self._opening: Task[None] | None = None
        self._path: str | None = None
        # The contents of its weights' files, while it is being opened.
        self._views: dict[str, memoryview] = {}
        self._users = 0
        self._keep_until = 0.0
        self._timer: anyio.CancelScope | None = None
        self._turns = host_semaphores()

    @property
    def is_lost(self) -> bool:
        return isinstance(self.unusable, LostFileError)

    async def ensure_open(self, call: Call) -> None:
        """Open the ONNX Runtime session if need be, waiting for as long as `call` allows.

        If `call` times out, the session goes on opening in the background. It raises
        `UnusableError` if the CPU cannot run the model.
        """
        while self.session is None:
            if self.unusable:
                raise type(self.unusable)(*self.unusable.args)
            await self.start_opening().result(call)
            call.check()

    def start_opening(self) -> Task[None]:
        """Start to open the ONNX Runtime session in the background, and return that task.

        If it is being opened already, this returns the running task.
        """
        if self._opening is None or self._opening.done:
            self._opening = self._background.start("open_on_cpu", self._open_off_loop)
        return self._opening

    async def _open_off_loop(self, *_: object) -> None:
        await offload(self._open_now)
        self.keep_for(AFTER_COMPARING)

    def _check_files(self) -> None:
        for file in (self._part.onnx, *self._weights.values()):
            if file.has_changed():
                self.unusable = LostFileError(
                    f"{file.path} has been written over or removed since the load. Load it again, "
                    "and keep the file for as long as the model is open, or load its bytes. To "
                    "run it without a check, load it with verify=False."
                )
                raise LostFileError(*self.unusable.args)

    def _open_now(self) -> None:
        self._check_files()
        with ExitStack() as stack:
            self._views = {k: stack.enter_context(one.open()) for k, one in self._weights.items()}
            try:
                if path := self._unchanged_path():
                    self._path = path
                    self.open(parallel=True)
                if not path or path != self._unchanged_path():  # or it was replaced just now
                    self.session, self._path = None, self._temporary_path(stack)
                    self.open(parallel=True)
            except (ModelError, UnsupportedError) as error:
                if says_out_of_memory(str(error)):
                    raise
                self._check_files()
                self.unusable = UnusableError(error.args[0])
                raise UnusableError(error.args[0]) from None
            finally:
                self._views = {}

    def _unchanged_path(self) -> str | None:
        """The model's path, if ONNX Runtime can load it from there, or else None.

        The model must be one whole file, with no external weights, that has not changed since the
        load.
        """
        source = self._part.onnx
        if source.path is None or source.member or self._weights:
            return None
        try:
            source._replace(descriptor=None).check_unchanged()
            return str(source.path).encode().decode()
        except (ModelError, UnicodeError):
            return None

    def _temporary_path(self, stack: ExitStack) -> str | None:
        """Write a large model to a file that lasts as long as `stack`, and return its path.

        Returns None if the model is small, has external weights or cannot be written. ONNX Runtime
        is then given its bytes.
        """
        if self._part.onnx.size > _LONG_TO_PARSE and not self._weights:
            with suppress(OSError, UnicodeError):
                folder = tempfile.TemporaryDirectory(prefix="aioqnn-", ignore_cleanup_errors=True)
                with (path := Path(stack.enter_context(folder), "model.onnx")).open("wb") as file:
                    file.writelines(self._part.onnx.chunks())
                return str(path).encode().decode()
        return None

    def _model(self) -> bytes | str:
        # ONNX Runtime holds the GIL while it parses bytes, and then keeps them. Given a path, it
        # does neither.
        return self._path or super()._model()

    def _configure(self, options: Any) -> None:
        options.enable_mem_pattern = False  # it would keep a plan for every shape that it has seen
        # Its fused 8-bit kernels saturate on some CPUs.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.load_model_format", "ONNX")
        if views := self._views:  # so that links, archives and removed files all work alike
            options.add_external_initializers_from_files_in_memory(
                [*views], [*views.values()], [len(view) for view in views.values()]
            )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the ONNX Runtime session from being freed as idle, for the length of the block."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1

    async def answer(self, call: Call, inputs: Tensors, keep: float) -> tuple[Tensors, int, int]:
        """Run the model on the CPU with `inputs`, under the priority and timeout of `call`.

        Returns the outputs by name, and the start and end of the run as `perf_counter_ns` gives
        them. The ONNX Runtime session then stays open for at least `keep` seconds.
        """
        try:
            with self.in_use():
                await self.ensure_open(call)
                with call.interruptible():
                    async with self._turns[call.priority]:
                        outputs, start, end = await offload(self.run, inputs)
        finally:
            self.keep_for(keep)
        return dict(zip(self._part.outputs, outputs, strict=True)), start, end

    def keep_for(self, seconds: float, *, at_most: bool = False) -> None:
        """Keep the ONNX Runtime session open for at least `seconds`, and then free it if idle.

        With `at_most`, this also cuts short any longer time that was asked for before.
        """
        until = time.monotonic() + seconds
        if until < self._keep_until and not at_most:
            return
        if until < self._keep_until:
            self._stop_timer()
        self._keep_until = until
        if self._timer is None and not self._closed:
            self._timer = timer = anyio.CancelScope()
            self._loop.start_task(lambda: self._drop_when_idle(timer), "aioqnn idle timer")

    async def _drop_when_idle(self, timer: anyio.CancelScope) -> None:
        with timer:
            while (left := self._keep_until - time.monotonic()) > 0 or self._users or self._runs:
                await anyio.sleep(max(left, 0.1))
            self._timer = None
            dropped, self.session = [self.session], None
            spawn(_free, dropped)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def close(self, deadline: int = NEVER) -> bool:
        if self.awaits_first_compile:
            self.awaits_first_compile = False
            _logger.warning(
                "%s was closed before it had been compiled, so the host's CPU answered all its "
                "calls. Let the compile end once, as `await graph.ready()` does, and later runs "
                "will start on the backend.",
                self._name,
            )
        ended = super().close(deadline)
        if self._timer is not None:
            self._loop.call_soon_threadsafe(self._stop_timer)
        return ended

    def _nodes(self) -> str:
        return self._name
