"""The ways to call QNN for a job: through execute or executeAsync, and with which signal."""

from collections.abc import Iterable

from .core import ABORT, NO_SIGNAL, TIMEOUT

#: Whether to use executeAsync, and the kind of signal.
CallMode = tuple[bool, int]

PLAIN: CallMode = (False, NO_SIGNAL)

# The signals to try, best first, by whether the call has a deadline and whether it has a token.
# Only an abort signal can follow a token, and only a timeout signal works without the loop's help.
_SIGNALS = {
    (False, False): (ABORT, NO_SIGNAL),
    (False, True): (ABORT, NO_SIGNAL),
    (True, False): (TIMEOUT, ABORT, NO_SIGNAL),
    (True, True): (ABORT, TIMEOUT, NO_SIGNAL),
}


class CallModes:
    """The ways to call a backend: those that it has `claimed`, less those that it refuses.

    A way, or mode, is whether to use executeAsync and which kind of signal to pass. Refusals are
    only found by real calls, since no harmless probe shows whether execute takes a signal or
    executeAsync exists.
    """

    def __init__(self, claimed: Iterable[CallMode]) -> None:
        self._modes = {*claimed, PLAIN}
        self.forget(())

    def forget(self, refused: Iterable[CallMode]) -> None:
        """Stop trying the ways to call QNN that the backend has `refused`.

        Each is a pair: whether to use executeAsync, and which kind of signal to pass. A plain
        execute with no signal is never dropped.
        """
        self._modes -= {*refused} - {PLAIN}
        self.asynchronous = (True, NO_SIGNAL) in self._modes
        #: By (has a deadline, has a token): the modes to try, best first.
        self.to_try = {
            kind: [
                mode
                for asynchronous in ((True, False) if self.asynchronous else (False,))
                for mode in ((asynchronous, signal) for signal in signals)
                if mode in self._modes
            ]
            for kind, signals in _SIGNALS.items()
        }

    def offers(self, signal: int) -> bool:
        """Whether calls can have this kind of signal, which is `ABORT` or `TIMEOUT`."""
        return (self.asynchronous, signal) in self._modes
