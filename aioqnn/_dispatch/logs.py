"""Passes QNN's log lines to the ``aioqnn.qnn`` logger, and attaches them to related errors.

Lines arrive on any thread and wait in a buffer. `flush` hands them on after each native call.
"""

import collections
import ctypes
import functools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any

from .._qnn.abi import CData, address, ffi
from ..errors import QnnError
from . import extension

_ERROR, _WARN, _INFO, _VERBOSE = 1, 2, 3, 4
_LEVELS = {_ERROR: logging.ERROR, _WARN: logging.WARNING, _INFO: logging.INFO}
# What QAIRT says as a warning or error when all is well.
_HARMLESS = (
    "unexpected GraphHtpSettings option 66",
    "Performance Estimates unsupported on soc",
    "set by custom config is different from arch associated with SoC",
    "No op packages found for architecture",
    "m_CFBCallbackInfoObj is not initialized",
    "Sanitizing the value for hvx_threads",
    "No device handles found in current thread",
    "Failed to remove device handle",
    "Initializing HtpProvider",
)
_LINES_ON_AN_ERROR = 12

_logger = logging.getLogger("aioqnn.qnn")
_logger.addHandler(logging.NullHandler())  # errors carry their lines, so stderr need not

_Line = tuple[int, int, bytes]  # time, QNN's level, text
_from_python: collections.deque[_Line] = collections.deque(maxlen=8192)
_recent: collections.deque[tuple[int, int, str]] = collections.deque(maxlen=256)
_taking = threading.RLock()


def level() -> int:
    """The log level to give QNN when a backend opens, chosen from our Python logger's level.

    It is QNN's verbose level if the ``aioqnn.qnn`` logger is enabled for DEBUG, QNN's info level if
    INFO is set on that logger itself, and otherwise QNN's warning level.
    """
    if _logger.isEnabledFor(logging.DEBUG):
        return _VERBOSE
    # INFO on the root logger is common, and QNN's INFO is several lines for every call.
    return _INFO if _logger.level == logging.INFO else _WARN


def callback() -> CData:
    """The C function that receives QNN's log lines, to pass to QNN's ``logCreate``."""
    if extension.wanted():
        return ffi.cast("void *", extension.compiled().lib.aq_log_callback())
    return ffi.cast("void *", _python_callback())


@functools.cache
def _python_callback() -> CData:
    vsnprintf = ctypes.pythonapi["PyOS_vsnprintf"]
    vsnprintf.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p]

    def logged(template: CData, qnn_level: int, _timestamp: int, arguments: CData) -> None:
        if template:
            line = ctypes.create_string_buffer(1012)
            vsnprintf(line, len(line), address(template), address(arguments))
            _from_python.append((perf_counter_ns(), qnn_level, line.value))

    return ffi.callback("QnnLog_Callback_t", logged)


@functools.cache
def _core() -> tuple[Any, CData]:
    module = extension.compiled()
    return module, module and module.ffi.new("aq_log_line *")


def flush(ceiling: int = logging.ERROR) -> None:
    """Pass QNN's waiting log lines to Python's logger, lowering any level above `ceiling` to it.

    Lines that are known to be harmless are logged at debug level. Those that are still warnings or
    errors are also kept for a while, to be attached to errors.
    """
    module, line = _core()
    taken = []
    with _taking:
        while _from_python:
            taken.append(_remember(*_from_python.popleft(), ceiling))
        while module and module.lib.aq_log_take(line):
            taken.append(_remember(line.time, line.level, module.ffi.string(line.text), ceiling))
    for severity, text in taken:
        _logger.log(severity, "%s", text)


def _remember(time: int, qnn_level: int, raw: bytes, ceiling: int) -> tuple[int, str]:
    text = raw.decode("utf-8", "replace").strip()
    severity = min(_LEVELS.get(qnn_level, logging.DEBUG), ceiling)
    if any(words in text for words in _HARMLESS):
        severity = logging.DEBUG
    if severity >= logging.WARNING:
        _recent.append((time, severity, text))
    return severity, text


def explain(error: QnnError, start: int, end: int) -> QnnError:
    """Attach to `error` the lines that QNN logged between `start` and `end`, and return the error.

    The lines are QNN's errors, or its warnings if it logged no error. The first 12 different ones
    become `error.log`, unless that already has lines. Times are in `time.perf_counter_ns`.
    """
    flush()
    with _taking:
        lines = [(severity, text) for time, severity, text in _recent if start <= time <= end]
    worst = max((severity for severity, _ in lines), default=0)
    texts = list(dict.fromkeys(text for severity, text in lines if severity == worst))
    error.log = error.log or tuple(texts[:_LINES_ON_AN_ERROR])
    return error


@contextmanager
def probing() -> Iterator[None]:
    """Log QNN's lines at debug level inside the block, for code that tries what may be refused."""
    flush()
    try:
        yield
    finally:
        flush(logging.DEBUG)


@contextmanager
def attached() -> Iterator[None]:
    """If the block raises a `QnnError`, attach to it the lines that QNN logged meanwhile.

    However the block ends, QNN's waiting log lines are then passed to Python's logger.
    """
    start = perf_counter_ns()
    try:
        yield
    except QnnError as error:
        explain(error, start, perf_counter_ns())
        raise
    finally:
        flush()
