"""A QNN backend for tests: it wraps the real HTP library and adds what x86 lacks.

    async def test_something(conformance):        # the fixture in tests.conformance.fixtures
        conformance.mode("async-signals")
        async with aioqnn.Backend(conformance.path) as backend:
            ...
            conformance.hold("execute")
            [call] = await conformance.held("execute")
            call.release()

HTP still computes every result. The C files in src/ follow the API's rules at their least
convenient and count each breach of them; `Conformance` steers them.
"""

from .controller import (
    CRASH,
    FOREVER,
    MODES,
    RESTART,
    RESTART_FAILED,
    Conformance,
    block_until,
    until,
)
from .events import Event

__all__ = [
    "CRASH",
    "FOREVER",
    "MODES",
    "RESTART",
    "RESTART_FAILED",
    "Conformance",
    "Event",
    "block_until",
    "until",
]
