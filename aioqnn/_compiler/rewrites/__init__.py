"""Exact replacements for the ONNX patterns that the HTP refuses or gets wrong."""

from typing import NamedTuple

ON_THE_HOST = 'let it run on the host with fallback="cpu"'


class Hazard(NamedTuple):
    """A node that the backend gets wrong on values that sample inputs may never reach.

    It holds the node's name, and the cause and the remedy to tell the user. The node runs on the
    host, or the model is refused if the load allows no fallback.
    """

    node: str
    cause: str
    remedy: str
    #: Other nodes that must run on the host with it, by their names in the prepared model.
    companions: tuple[str, ...] = ()
