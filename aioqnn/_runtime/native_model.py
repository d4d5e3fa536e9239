"""Groups the QNN contexts and host sessions behind one `Context`, which are closed together."""

from .._words import IS_CLOSED
from ..errors import ClosedError
from ..profile import Profile
from .choices import Priority, priority_of
from .host import HostSession
from .native_context import NativeContext


class NativeModel:
    """The QNN contexts and host sessions of one loaded model, with its `name` and `priority`.

    It starts empty, and the load adds to it. Each call of the model's graphs has this as its owner,
    so closing the model can end them all. It refers to no `Context` or `Graph`, so that those can
    be garbage collected.
    """

    def __init__(self, name: str, priority: Priority) -> None:
        self.name, self.priority, self.priority_number = name, priority, priority_of(priority)
        self.contexts: list[NativeContext] = []
        self.hosts: list[HostSession] = []
        self.is_one_binary = True  # whether the model can be saved as one context binary
        self.closed = False
        #: The profile of the load, or of the last finalize.
        self.profile: Profile | None = None

    def check(self) -> None:
        if self.closed:
            raise ClosedError(f"{self.name} {IS_CLOSED}")
        for context in self.contexts:
            if context.closed or context.lost is not None:
                context.check()

    def mark_closed(self) -> None:
        self.closed = True
        for context in self.contexts:
            context.closed = True
