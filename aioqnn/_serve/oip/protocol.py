"""The Open Inference Protocol's names for versions, priorities and data types."""

from typing import Any

import numpy as np

from ..._runtime.choices import Priority

LIVE, READY = "/v2/health/live", "/v2/health/ready"
VERSION = "1"  # of every model
#: Triton's priorities 1 to 4.
PRIORITIES: tuple[Priority, ...] = ("high", "normal_high", "normal", "low")

_KINDS = {"f": "FP", "i": "INT", "u": "UINT"}


def datatype_of(dtype: np.dtype[Any]) -> str:
    return "BOOL" if dtype.kind == "b" else f"{_KINDS[dtype.kind]}{8 * dtype.itemsize}"
