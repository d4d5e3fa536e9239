"""The native contexts behind one `Context`, which end as a whole."""

from ..errors import ClosedError
from ..profile import Profile
from .choices import Priority, rank_of
from .host import HostSession
from .native_context import NativeContext


class NativeModel:
    """The owner of its graphs' calls. It holds no object of the user's."""

    def __init__(self, name: str, priority: Priority) -> None:
        self.name, self.priority, self.priority_number = name, priority, rank_of(priority)
        self.contexts: list[NativeContext] = []
        self.hosts: list[HostSession] = []
        self.is_one_binary = True  # so that it can be saved as one
        self.closed = False
        #: Of the load, or of the last finalize.
        self.profile: Profile | None = None

    def check(self) -> None:
        if self.closed:
            raise ClosedError(f"{self.name} is closed. Load it again, or close it later.")
        for context in self.contexts:
            if context.closed or context.lost is not None:
                context.check()

    def mark_closed(self) -> None:
        self.closed = True
        for context in self.contexts:
            context.closed = True
