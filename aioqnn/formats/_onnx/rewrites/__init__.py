"""Exact replacements for the ONNX patterns that the HTP refuses or gets wrong."""

from typing import NamedTuple


class Hazard(NamedTuple):
    """A node that the backend gets wrong on values that sample inputs may never reach."""

    node: str
    op_type: str
    cause: str
    remedy: str
    host_mends: bool = True
