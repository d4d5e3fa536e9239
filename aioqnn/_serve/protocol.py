"""The protocol's words, the server's limits, and how it says no."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._runtime.choices import Priority

MIB = 1 << 20
#: Says how many of a body's bytes are JSON. The rest are tensors.
JSON_LENGTH = "inference-header-content-length"
LIVE, READY = "/v2/health/live", "/v2/health/ready"
VERSION = "1"  # of every model
#: Triton's priorities 1 to 4.
PRIORITIES: tuple[Priority, ...] = ("high", "normal_high", "normal", "low")
#: One call into C holds the GIL throughout, even on a thread. So none gets more values than this.
VALUES_AT_ONCE = 4096

_KINDS = {"f": "FP", "i": "INT", "u": "UINT"}


def datatype_of(dtype: np.dtype[Any]) -> str:
    return "BOOL" if dtype.kind == "b" else f"{_KINDS[dtype.kind]}{8 * dtype.itemsize}"


@dataclass(frozen=True)
class Limits:
    requests: int = 16  #: at once, for each model
    body: int = 64 * MIB  #: as sent, and again when decompressed
    json: int = 8 * MIB
    seconds: float = 30  #: to send a body, to take an answer, and to drain
    header_seconds: float = 10  #: to send a request's headers
    connections: int = 1024  #: at once, or half of the process's file descriptors if that is less


class Refusal(Exception):
    """An error for the client to read. Its message is written here, and never holds a path."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
