"""Exact replacements for the ONNX patterns that the HTP refuses or gets wrong."""

from typing import NamedTuple

ON_THE_HOST = 'let it run on the host with fallback="cpu"'


class Hazard(NamedTuple):
    """A node that the backend gets wrong on values that sample inputs may never reach.

    `node` is its name after the rewrites, and `cause` and `remedy` are text for the user.
    `companions` names other nodes that must run on the host with it, such as those that compute its
    input. They all run on the host, or the model is refused if the load allows no fallback.
    """

    node: str
    cause: str
    remedy: str
    companions: tuple[str, ...] = ()
