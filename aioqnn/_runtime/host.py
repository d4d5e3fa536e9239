"""Runs a part of a model on the host, in ONNX Runtime."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any

import anyio

from .._dispatch.core import PRIORITIES
from .._model.parts import HostPart
from .._onnxruntime import ON_HOST, import_onnxruntime, message_of
from .._tasks.threads import COMPUTE_LIMIT
from .._tasks.wakeup import NEVER, seconds_until
from .._tasks.workers import when_given_up
from .._words import IS_CLOSED
from ..errors import ClosedError, ExecutionError, ModelError, UnsupportedError

_FATAL_ONLY = 4  # ONNX Runtime's errors reach the caller as exceptions, so it need not log them

_opened: "weakref.WeakSet[HostSession]" = weakref.WeakSet()


class HostSession:
    """The ONNX Runtime session of one host `part` of the model called `name`.

    The session is not created until `open`. All the methods block.
    """

    def __init__(self, name: str, part: HostPart) -> None:
        self._name, self._part = name, part
        self.session: Any = None
        self._closed = False
        self._changed = threading.Condition()
        # A function that stops each run or load in progress.
        self._runs: list[Callable[[], object]] = []

    def open(self, *, parallel: bool) -> None:
        """Load the part into a new ONNX Runtime session, or raise `ModelError` if it cannot be.

        With `parallel` the session has its own pool of threads, which sleep between calls.
        Otherwise it computes on the thread that calls it. If ONNX Runtime cannot be imported, this
        raises `UnsupportedError`.
        """
        # Closing waits for the import and for the load, since a thread that is inside ONNX Runtime
        # as Python exits aborts the process.
        with self._stoppable(lambda: None):
            self._runtime = runtime = _onnxruntime(self._name)
        options = runtime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = 0 if parallel else 1
        options.enable_cpu_mem_arena = False  # each part's arena would keep its peak for good
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._configure(options)
        model = self._model()
        with self._stoppable(lambda: options.set_load_cancellation_flag(True)):
            self._load(model, options)

    def _model(self) -> bytes | str:
        with self._part.onnx.open() as view:
            return bytes(view)

    def _load(self, model: bytes | str, options: Any) -> None:
        try:
            session = self._runtime.InferenceSession(
                model, options, ["CPUExecutionProvider"], enable_fallback=False, **ON_HOST
            )
        except Exception as error:  # its errors have no base class of their own
            self._check_open()
            raise ModelError(
                f"ONNX Runtime cannot load {self._nodes()}, for the host: {_reason(error)}\n"
                "Run `pip install -U onnxruntime`, or export the model without that op."
            ) from None
        with self._changed:
            if not self._closed:
                self.session = session
                _opened.add(self)

    def _configure(self, options: Any) -> None:
        if (folder := self._part.weights_folder) is not None:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(folder))

    def run(self, inputs: Mapping[str, Any]) -> tuple[list[Any], int, int]:
        """Run the part on `inputs`, and return its outputs, its start time and its end time.

        The outputs are in the part's order, and the times are from `perf_counter_ns`. If the caller
        is cancelled, the run stops before its next node.
        """
        options = self._runtime.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        stop = functools.partial(setattr, options, "terminate", True)
        with self._stoppable(stop):
            try:
                with when_given_up(stop):
                    start = perf_counter_ns()
                    outputs = self.session.run(list(self._part.outputs), inputs, options)
                    return outputs, start, perf_counter_ns()
            except Exception as error:
                raise ExecutionError(
                    f"ONNX Runtime failed to run {self._nodes()}, on the host: {_reason(error)}\n"
                    "Check that the inputs hold values that the model expects."
                ) from None

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"{self._name} {IS_CLOSED}")

    @contextmanager
    def _stoppable(self, stop: Callable[[], object]) -> Iterator[None]:
        """Register the block as work inside ONNX Runtime, so that closing the session can end it.

        `close` calls `stop` to cut the work short, and then waits for the block to end.
        """
        with self._changed:
            self._check_open()
            self._runs.append(stop)
        try:
            yield
        finally:
            with self._changed:
                self._runs.remove(stop)
                self._changed.notify_all()

    def close(self, deadline: int = NEVER) -> bool:
        """Stop the session's runs, wait for them to end, and free the session.

        Returns True once it is freed, or False if `deadline` (in nanoseconds of `perf_counter_ns`)
        came first.
        """
        with self._changed:
            self._closed = True
            for stop in self._runs:
                stop()
            if ended := self._changed.wait_for(lambda: not self._runs, seconds_until(deadline)):
                self.session = None
        return ended

    @property
    def is_running(self) -> bool:
        return bool(self._runs)

    def _nodes(self) -> str:
        """A phrase that names the session's nodes in an error message."""
        first, *rest = self._part.nodes or ("",)
        return f'node "{first}"{f" and the {len(rest)} after it" if rest else ""} of {self._name}'


def host_semaphores() -> list[anyio.Semaphore]:
    """A semaphore for each priority, which limits how many of a model's host runs go on at once.

    Each priority has its own, so that no call waits for one of a lower priority.
    """
    return [anyio.Semaphore(COMPUTE_LIMIT, fast_acquire=True) for _ in range(PRIORITIES)]


def _onnxruntime(name: str) -> Any:
    try:
        return import_onnxruntime()
    except ImportError as error:
        raise UnsupportedError(
            f"{name} has nodes that run on the host, in ONNX Runtime, which cannot be imported: "
            f"{error}. Run `pip install onnxruntime` (it is in aioqnn's qnn extra)."
        ) from None


def _reason(error: Exception) -> str:
    return f"{message_of(error) or type(error).__name__}."


def _keep_for_good() -> None:
    """Leak every ONNX Runtime session, in a forked child.

    Freeing one would wait for ever for its threads, which exist only in the parent.
    """
    for host in _opened:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(host.session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_good)
