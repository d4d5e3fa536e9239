"""Imports ONNX Runtime without starting its telemetry, and reads its errors."""

import os
import re
import sys
import threading
from typing import Any

#: ONNX Runtime reads this once, as it is imported. Without it, that import stores a device id
#: in the user's home folder and queues an event for Microsoft.
NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"

# What comes before the cause in ONNX Runtime's errors: a status, our path, a C++ function.
_STATUS = r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?"
_PREAMBLE = rf"^{_STATUS}(\S+\.(h|cc):\d+ [^()]*\([^()]*\) (const )?)?"

#: Keyword arguments for aioqnn's own sessions, so that `patch_onnxruntime` leaves them alone.
#: ONNX Runtime ignores those that it does not know.
ON_HOST = {"aioqnn_host": True}

_lock = threading.Lock()


def message_of(error: Exception) -> str:
    """The cause that one of ONNX Runtime's errors gives, without its status and C++ location.

    It is cut to 2,000 characters, and has no final full stop.
    """
    return re.sub(_PREAMBLE, "", str(error).strip())[:2000].rstrip(".")


def import_onnxruntime() -> Any:
    """Import and return ``onnxruntime``, with its telemetry turned off. May raise `ImportError`.

    If the application has imported it already, its telemetry stays as the application left it. The
    environment variables are the same afterwards as before, so other programs inherit nothing.
    """
    with _lock:
        is_first, before = "onnxruntime" not in sys.modules, os.environ.get(NO_TELEMETRY)
        if is_first:
            os.environ[NO_TELEMETRY] = "1"
        try:
            import onnxruntime
        finally:
            if is_first and before is None:
                os.environ.pop(NO_TELEMETRY, None)
            elif is_first and before is not None:
                os.environ[NO_TELEMETRY] = before
        if is_first:  # builds that report through Windows' event tracing ignore the variable
            onnxruntime.disable_telemetry_events()
    return onnxruntime


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
