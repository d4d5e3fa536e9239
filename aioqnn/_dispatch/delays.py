"""Why a call was late: where its time went, who held the device meanwhile, and what would help."""

from collections.abc import Mapping
from typing import NamedTuple

from ..errors import AbortedError, ClosedError, TimedOutError
from .core import PRIORITIES
from .history import CallLog, History, ModelLog

#: The remedy that a timeout's message ends with until `explain` knows a better one.
ALLOW_MORE_TIME = "Allow more time."

_NAMED = 3  # the most models that a message names


class Blocker(NamedTuple):
    """A `model` that held the device while a call waited, or that shared the device with that call.

    `held` is for how many nanoseconds, and `priority` is that of the model's own call.
    """

    model: ModelLog
    held: int
    priority: int


class Delay(NamedTuple):
    """Where one call's time went until `end`: waiting, running, and who held the device.

    `log` has the call's own times. `running_since` is when its job started if that is still on the
    device, and otherwise 0. `blockers` lists the models that held the device meanwhile, longest
    first. Its own model is among them if other calls to that did. `running` has the other calls
    that are on the device now, and when each started. All times are in `time.perf_counter_ns`.
    """

    log: CallLog
    end: int
    running_since: int
    blockers: list[Blocker]
    running: Mapping[CallLog, int]

    @property
    def blocked_by(self) -> tuple[str, ...]:
        return tuple(blocker.model.name for blocker in self.blockers)

    @property
    def on_device(self) -> int:
        return self.log.on_device + (self.running_since and self.end - self.running_since)

    @property
    def waited(self) -> int:
        return max(self.end - self.log.queued - self.on_device - self.log.on_host, 0)

    def traced_blockers(self, most: int) -> list[CallLog]:
        """The traced calls that held the device longest while this call lasted.

        It gives at most `most` of them, longest first, for this call's span to link to.
        """
        overlaps = {}
        for log in {*self.running, *(log for one in self.blockers for log in one.model.traced)}:
            since = self.running.get(log)
            start, end = log.started or since or self.end, self.end if since else log.ended
            overlap = min(end, self.end) - max(start, self.log.queued)
            if overlap > 0 and log.span is not None and log is not self.log:
                overlaps[log] = overlap
        return sorted(overlaps, key=overlaps.__getitem__, reverse=True)[:most]


def delay_of(log: CallLog, end: int, history: History, running: dict[CallLog, int]) -> Delay:
    """Work out where a call's time went, and which models held the device meanwhile.

    `log` has the call's own times, and `history` every model's time on the device. `running` has
    the start of each call that is on the device now, and this call is removed from it. The account
    runs until `end`, in `time.perf_counter_ns`.
    """
    running_since = min(running.pop(log, 0), end)
    blockers = {}
    for model in [*history.models.values()]:
        held = model.busy_between(log.queued, end)
        if model is log.model:
            held -= log.on_device - log.shared
        if held > 0:
            blockers[model] = Blocker(model, held, model.priority)
    for other, start in sorted(running.items(), key=lambda pair: -pair[1]):
        # The earliest of a model's running calls comes last, and covers the others.
        if (start := max(start, log.queued)) < end:
            model = other.model
            earlier = model.busy_between(log.queued, start)
            if model is log.model:
                earlier -= max(min(log.ended, start) - log.started, 0)
            blockers.pop(model, None)
            blockers[model] = Blocker(model, max(earlier, 0) + end - start, other.priority)
    # Of two that held it throughout, the one that came first is named first.
    longest_first = sorted(blockers.values(), key=lambda blocker: blocker.held)[::-1]
    return Delay(log, end, running_since, longest_first, running)


def explain(error: BaseException, delay: Delay, lanes: int) -> None:
    """Add to a late call's `error` how long it waited and ran, behind whom, and a remedy.

    `delay` has those times and models. A timeout gets this in its message, and its `blocked_by` is
    set. A cancelled or closed call gets it as a note, if other calls held the device. Any other
    error is left alone. `lanes` is how many calls the backend may run at once, which decides the
    remedy.
    """
    if isinstance(error, TimedOutError) and "blocked_by" not in vars(error):
        cause = str(error.args[0]).removesuffix(ALLOW_MORE_TIME).rstrip()
        error.args = (f"{cause} {_account(delay)} {_remedy(delay, lanes)}",)
        error.blocked_by = delay.blocked_by
    elif delay.blockers and (
        # `asyncio.timeout` shows the cancellation, and so this note, as the cause of its error.
        isinstance(error, AbortedError | ClosedError) or type(error).__name__ == "CancelledError"
    ):
        error.add_note(f"{_account(delay)} {_remedy(delay, lanes)}")


def _duration(nanoseconds: int) -> str:
    if nanoseconds >= 999_500_000:
        return f"{nanoseconds / 1e9:.1f} s"
    return f"{nanoseconds / 1e6:.{1 if nanoseconds < 9_950_000 else 0}f} ms"


def _account(delay: Delay) -> str:
    places = {"device": delay.on_device, "host": delay.log.on_host}
    ran = [f"{_duration(time)} on the {place}" for place, time in places.items() if time]
    text = f"It waited {_duration(delay.waited)} and "
    text += f"ran {' and '.join(ran)}." if ran else "never started."
    if not delay.blockers:
        return text
    holders = [
        f"{'other calls to ' * (model is delay.log.model)}{model.name} for {_duration(held)}"
        for model, held, _ in delay.blockers[:_NAMED]
    ]
    holders += [f"{len(delay.blockers) - _NAMED} more"] * (len(delay.blockers) > _NAMED)
    return f"{text} Meanwhile the device was held by {', '.join(holders)}."


def _remedy(delay: Delay, lanes: int) -> str:
    log, whole = delay.log, delay.end - delay.log.queued
    if log.on_host > max(delay.waited, delay.on_device):
        return "Allow more time, or see in `graph.parts` why so much of it runs on the host."
    if 4 * sum(blocker.held for blocker in delay.blockers) < whole:  # others hardly mattered
        if delay.on_device >= delay.waited:
            return "The model itself needs longer: allow more time, or a faster performance mode."
        if whole < 1_000_000:
            return ALLOW_MORE_TIME
        return "The device was mostly idle: allow more time, or look for a load or a blocked loop."
    if (usual := log.model.ran // max(log.model.completed, 1)) > whole:  # no priority helps
        return f"Even with no wait, a call to it takes about {_duration(usual)}: allow more time."
    model, _, priority = delay.blockers[0]
    if model is log.model and priority == log.priority:
        return "Calls come faster than they run: send fewer at once, or use stream(latest=True)."
    if log.priority > priority:
        if lanes == 1:
            return f"With lanes=1 it cannot start beside a running call to {model.name}: use 2."
        return (
            f"It already outranks {model.name}, but a running call is never interrupted: "
            f"make the calls to {model.name} shorter, or allow more time."
        )
    if priority == PRIORITIES - 1:
        return f"Give the calls to {model.name} a lower priority than this one, or allow more time."
    return f"Give it a higher priority than the calls to {model.name}, or allow more time."
