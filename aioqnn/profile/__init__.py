"""Where a model's time goes: per-op profiles, their reports, and OpenTelemetry settings."""

from ._events import Event
from ._op import Op, OpStatistics
from ._profile import Profile
from ._tracing import Tracing

__all__ = ["Event", "Op", "OpStatistics", "Profile", "Tracing"]
