"""Stops an ONNX `Loop` node that does not end on the inputs that the accuracy check gives it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

#: How long one run of a model with a `Loop` may take.
SECONDS = 20.0
# Once a run has been stopped, each later run of the model gets only this share of the time.
_SHARE_AFTER_A_STOP = 0.05
_OP_TYPE = b"\x22\x04Loop"  # as a serialized node holds it, in any subgraph or function


def has_loop(model: bytes) -> bool:
    """Whether a serialized ONNX model has a `Loop` node anywhere."""
    return _OP_TYPE in model


class LoopLimit:
    """A limit of 20 seconds on each run of a model that has a `Loop`, on ONNX Runtime's CPU.

    The limit must pass both in wall time and in CPU time, so a busy machine does not trigger it.
    Once a run has been stopped, later runs get only one second.
    """

    def __init__(self) -> None:
        self._seconds = SECONDS

    @property
    def reason(self) -> str:
        return f"the check stopped a Loop that had not ended after {SECONDS:g} seconds"

    @contextmanager
    def watching(self, run_options: Any) -> Iterator[None]:
        """Stop the ONNX Runtime run inside the `with` block if it passes the time limit.

        `run_options` is that run's `RunOptions`, whose `terminate` flag a watching thread sets.
        """
        done, start = threading.Event(), time.process_time()

        def watch() -> None:
            left = self._seconds
            while not done.wait(left):
                if (left := self._seconds - (time.process_time() - start)) <= 0:
                    self._seconds = SECONDS * _SHARE_AFTER_A_STOP
                    run_options.terminate = True
                    return

        threading.Thread(target=watch, name="aioqnn-loop-limit", daemon=True).start()
        try:
            yield
        finally:
            done.set()
