"""Steers one copy of the conformance backend, through ctypes so as to share nothing with aioqnn.

A *point* is where a test can hold, delay or fail calls. It is the name of a provider or power
function, or one of the three that both kinds of execution pass: "execute:start" (a trigger
finds the signal idle), "execute" (running) and "execute:end" (computed, not yet reported).
"""

import ctypes
import inspect
import os
import time
from ctypes import c_double, c_int64
from dataclasses import dataclass
from pathlib import Path

import anyio

from . import journal
from .events import Event, NativeEvent

FOREVER = -1
RESTART, RESTART_FAILED = 1007, 1011  # failing a call with one of these restarts the NPU
CRASH = -1  # and with this aborts the process
PATIENCE = 30  # seconds; only a failing test waits this long

MODES = ("blocking", "blocking-signals", "async", "async-signals")

# In the order of src/conformance.h, which explains them.
_SETTINGS = (
    *("execute_async", "abort_signals", "timeout_signals", "refuse_signals"),
    *("depth", "width", "early", "sweep", "memory", "sections", "op_packages", "journaling"),
    *("hollow", "soc", "architecture"),
)
_GAUGES = (
    *("calls", "most_calls", "executions", "most_executions"),
    *("queued", "blocked", "triggering", "restarts"),
)
_KINDS = (
    "",
    "log",
    "backend",
    "device",
    "context",
    "graph",
    "profile",
    "signal",
    "memory",
    "power",
)
_CLAIMED_WITH = {"memory": (502, 1101, 1102, 1103, 1104), "sections": (213,), "op_packages": (105,)}


@dataclass(frozen=True)
class Held:
    """A call that waits at a point. An execution's `tag` is its first input's first value."""

    library: ctypes.CDLL
    id: int
    tag: float

    def release(self, status=0):
        """Let it go on, or make it fail with `status`."""
        self.library.conformance_release(c_int64(self.id), c_int64(status))


class Conformance:
    """Until it is told otherwise, the backend claims and does just what the emulator does."""

    def __init__(self, path, loader=ctypes.CDLL):
        self.path = str(path)
        self._library = loader(self.path)
        self._scripts = []

    def _call(self, name, *arguments):
        function = getattr(self._library, f"conformance_{name}")
        function.restype = c_int64
        convert = {int: c_int64, bool: c_int64, str: str.encode}
        return function(*(convert.get(type(each), lambda it: it)(each) for each in arguments))

    def _word(self, struct, index):
        return ctypes.byref(c_int64.in_dll(self._library, f"conformance_{struct}"), 8 * index)

    # What the backend is.

    def mode(self, name):
        """One of MODES, or "blocking-timeouts": timeout signals alone, as on Android."""
        style, _, signals = name.partition("-")
        assert style in ("blocking", "async") and signals in ("", "signals", "timeouts"), name
        overlaps, aborts, times_out = style == "async", signals == "signals", bool(signals)
        self.set(execute_async=overlaps, abort_signals=aborts, timeout_signals=times_out)
        self.claim(304, value=overlaps)
        self.claim(309, value=overlaps and times_out)
        self.claim(211, 303, 307, 308, 1201, 1203, value=times_out)
        self.claim(1202, value=aborts)

    def set(self, **settings):
        """Change the fields of `Settings` in src/conformance.h."""
        for name, value in settings.items():
            self._call("store", self._word("settings", _SETTINGS.index(name)), value)
            self.claim(*_CLAIMED_WITH.get(name, ()), value=bool(value))

    def device(self, soc, architecture):
        """Describe a real chip, by QNN's number and its Hexagon version, and so be no emulator."""
        self.set(soc=soc, architecture=architecture)

    def hollow(self, latency=0.0):
        """Be a device that costs no CPU: each execution sleeps `latency` seconds and computes
        nothing, so its outputs mean nothing. No journal is kept."""
        self.set(hollow=True, journaling=False)
        self.delay("execute", latency)

    def claim(self, *capabilities, value=True):
        """Advertise or deny capabilities, whatever the truth."""
        for capability in capabilities:
            self._call("claim", capability, 1 if value else -1)

    def script_profile(self, events):
        """Make every profile hold these events."""
        self._scripts.append(NativeEvent(Event("", 0, 0, children=events)))
        self._call("script", ctypes.byref(self._scripts[-1]))
        self.claim(1404)

    # What happens to calls.

    def hold(self, point="execute", count=FOREVER):
        """Stop the next `count` calls at `point`, until a release, their signal or a restart."""
        self._call("hold", point, count, False)

    def hang(self, point="execute", count=FOREVER):
        """As `hold`, but only a release moves them."""
        self._call("hold", point, count, True)

    def resume(self, point=None):
        """Release all that wait at `point`, or at any, and hold no more there."""
        self._call("resume", point)

    def delay(self, point, seconds, up_to=None):
        self._call("delay", point, round(seconds * 1e6), round((up_to or seconds) * 1e6))

    def fail(self, point, status, *, after=0, count=1):
        """Let `after` calls pass `point` and fail the next `count`. "*" is any function."""
        self._call("fail", point, status, after, count)

    def failures_left(self, point):
        return self._call("failures_left", point)

    def restart(self, *, fatal=False):
        """Restart the NPU: contexts, graphs, memory and power configs die."""
        self._call("restart", fatal)

    # What happened.

    def holding(self, point="execute"):
        """The calls that wait at `point` now, oldest first."""
        ids, tags = (c_int64 * 256)(), (c_double * 256)()
        count = self._call("held", point, ids, tags, len(ids))
        return [Held(self._library, ids[i], tags[i]) for i in range(count)]

    async def held(self, point="execute", count=1):
        """Wait until at least `count` calls are held at `point`, and give them all."""
        await until(lambda: len(self.holding(point)) >= count, f"{count} held at {point}")
        return self.holding(point)

    def gauge(self, name):
        """A field of `Gauges` in src/conformance.h."""
        return self._call("load", self._word("gauges", _GAUGES.index(name)))

    def _read(self, of_breaches):
        size = self._call("read", of_breaches, None, 0)
        buffer = ctypes.create_string_buffer(size)
        self._call("read", of_breaches, buffer, size)
        return buffer.raw.decode()

    def breaches(self):
        """Each broken rule so far, as "<rule> in <function>"."""
        return self._read(True).splitlines()

    def journal(self, *functions):
        """The calls so far in the order that they began, or those to `functions`."""
        entries = journal.parse(self._read(False))
        return [entry for entry in entries if not functions or entry.function in functions]

    def executed(self):
        """The tags of the executions that reached the backend, in order."""
        return [entry.tag for entry in self.journal("execute")]

    def handles(self):
        """For each kind of handle, how many were (created, freed). Graphs are never freed."""
        created, freed = (c_int64 * len(_KINDS))(), (c_int64 * len(_KINDS))()
        self._call("count", created, freed)
        counts = zip(_KINDS, created, freed, strict=True)
        return {kind: (made, gone) for kind, made, gone in counts if made and kind != "graph"}

    def live(self):
        """How many handles of each kind have yet to be freed."""
        return {kind: made - gone for kind, (made, gone) in self.handles().items() if made != gone}

    def environment(self, script):
        """Variables under which each new Python process first runs `script` on `conformance`."""
        folder = Path(self.path).parent
        (folder / "sitecustomize.py").write_text(
            f"from tests.conformance import *\nconformance = Conformance({self.path!r})\n{script}\n"
        )
        paths = (folder, Path(__file__).parents[2], os.environ.get("PYTHONPATH"))
        return {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}


def _source_of(condition):
    return inspect.getsource(condition).strip()


def _pauses(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what or _source_of(condition)}"
        yield 0.001


async def until(condition, what=None):
    """Let the loop run until `condition()` holds."""
    for pause in _pauses(condition, what):
        await anyio.sleep(pause)


def block_until(condition, what=None):
    """As `until`, without letting the loop run."""
    for pause in _pauses(condition, what):
        time.sleep(pause)
