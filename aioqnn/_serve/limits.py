"""The server's limits on what one client can ask of it."""

from dataclasses import dataclass

MIB = 1 << 20
#: The most values to pass to one call into C, which holds the GIL throughout, even on a thread.
VALUES_AT_ONCE = 4096


@dataclass(frozen=True)
class Limits:
    requests: int = 16  #: at once, for each model
    body: int = 64 * MIB  #: bytes of a body as it is sent, and again when it is decompressed
    json: int = 8 * MIB  #: bytes of the JSON in a body
    dim: int = 4096  #: the length of an axis that a model leaves open
    seconds: float = 30  #: for a client to send a body or read an answer, and for a shutdown
    header_seconds: float = 10  #: for a client to send a request's headers
    cache_memory: int = 1024 * MIB  #: for the KV caches of each language model's conversations
    connections: int = 1024  #: at once, or half of the process's file descriptors if that is less
