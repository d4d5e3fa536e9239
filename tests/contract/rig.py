"""A Backend on the conformance backend, and calls that a test can start, cancel and check."""

import asyncio
import itertools
import sys
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import NamedTuple

import anyio
import numpy as np

import aioqnn
from tests.conformance import until
from tests.conformance.controller import PATIENCE
from tests.support import graphs


def inputs(tag):
    """Different for each tag, which is also the first value, so the backend can report it."""
    x = np.random.default_rng(tag).integers(-4, 5, (8, 8)).astype(np.float32)
    x[0, 0] = tag % 128  # small enough that float16 holds every result exactly
    return x


def check(tag, outputs, w):
    error = np.abs(outputs["y"] - inputs(tag) @ w).max()  # results are multiples of an eighth
    assert error < 0.01, f"wrong result for call {tag}"


class Source(NamedTuple):
    """The context binary of ``y = x @ w``."""

    binary: bytes
    w: np.ndarray


async def compose_sources():
    """Three models, so that a call that reaches the wrong one gives a wrong result."""
    weights = (np.random.default_rng(0).integers(-8, 9, (3, 8, 8)) / 8).astype(np.float32)
    async with aioqnn.Backend() as backend:
        return [
            Source(await graphs.binary(backend, partial(graphs.matmul, weights=w)), w)
            for w in weights
        ]


def on_asyncio():
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def ways_to_cancel():
    """Those that a test can set off at a moment of its choosing."""
    return ("scope", "token", *(("task", "asyncio.timeout") if on_asyncio() else ()))


async def settle(turns=8):
    """Let every task that is ready run on to its next real wait."""
    for _ in range(turns):
        await anyio.lowlevel.checkpoint()


@contextmanager
def at_line(number, action):
    """Act as a signal handler might, just before aioqnn runs that many lines on this thread."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(aioqnn.__path__[0]):
            return None
        if event == "line" and next(lines) == number:
            action()
        return trace

    lines, previous = itertools.count(), sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


class Model:
    """A loaded `Source`."""

    def __init__(self, context, source):
        self.context, self.graph, self.w = context, context.graph(), source.w

    def check(self, tag, outputs):
        check(tag, outputs, self.w)

    async def works(self, tag=99, **options):
        outputs = await self.graph.execute(inputs(tag), **options)
        self.check(tag, outputs)
        return outputs


class Call:
    """One `execute` in a task of its own. `cancel()` cancels it in the way named by `how`."""

    def __init__(self, model, tag, how, options):
        self.model, self.tag, self.how, self.options = model, tag, how, options
        self.outcome = None
        self.started, self.ended = anyio.Event(), anyio.Event()

    async def _execute(self, cancel):
        self.cancel = cancel
        self.started.set()
        return await self.model.graph.execute(inputs(self.tag), **self.options)

    async def _cancellable(self):
        if self.how == "token":
            token = self.options["cancel"] = aioqnn.CancelToken()
            return await self._execute(token.cancel)
        if self.how == "task":
            try:
                return await self._execute(asyncio.current_task().cancel)
            except asyncio.CancelledError:
                return "cancelled"
        if self.how == "asyncio.timeout":
            async with asyncio.timeout(None) as limit:
                return await self._execute(lambda: limit.expired() or limit.reschedule(0))
        with anyio.CancelScope() as scope:
            return await self._execute(scope.cancel)
        return "cancelled"

    async def run(self):
        try:
            self.outcome = await self._cancellable()
        except (aioqnn.QnnError, TimeoutError) as error:
            self.outcome = error
        self.ended.set()

    @property
    def done(self):
        return self.ended.is_set()

    async def _end(self):
        with anyio.move_on_after(PATIENCE):
            await self.ended.wait()
        assert self.done, f"call {self.tag} ({self.how}) never ended"
        return self.outcome

    async def succeeds(self):
        outputs = await self._end()
        assert isinstance(outputs, aioqnn.Outputs), f"call {self.tag} gave {outputs!r}"
        self.model.check(self.tag, outputs)
        return outputs

    async def raises(self, kind):
        error = await self._end()
        assert type(error) is kind, f"call {self.tag} ({self.how}) gave {error!r}"
        return error

    async def is_cancelled(self):
        if kind := {"token": aioqnn.AbortedError, "asyncio.timeout": TimeoutError}.get(self.how):
            await self.raises(kind)
        else:
            assert await self._end() == "cancelled", f"{self.how} gave {self.outcome!r}"


class Rig:
    def __init__(self, qnn, mode, sources):
        qnn.mode(mode)
        self.qnn, self.sources = qnn, sources
        self.asynchronous, self.aborts = mode.startswith("async"), mode.endswith("signals")

    @asynccontextmanager
    async def open(self, models=1, **options):
        """Sets `backend`, `models` (each with other weights) and `model`, the first of them."""
        async with (
            anyio.create_task_group() as self.tasks,
            aioqnn.Backend(self.qnn.path, **options) as self.backend,
        ):
            self.models = [await self.load(index) for index in range(models)]
            self.model = self.models[0] if models else None
            try:
                yield self.backend
            finally:
                self.qnn.resume()

    async def load(self, index=0, **options):
        source = self.sources[index % len(self.sources)]
        return Model(await self.backend.load(source.binary, **options), source)

    async def start(self, tag, model=0, *, how="scope", **options):
        """Start a call on a model, or on the one with that index, and let it join the queue."""
        call = Call(self.models[model] if isinstance(model, int) else model, tag, how, options)
        self.tasks.start_soon(call.run)
        await call.started.wait()
        await settle()
        return call

    async def running(self, tag, model=0, *, at="execute", hang=False, **options):
        """Start a call and hold it at a point in the backend, until `call.release()`."""
        (self.qnn.hang if hang else self.qnn.hold)(at, 1)
        call = await self.start(tag, model, **options)
        call.release = (await self.arrival(tag, at)).release
        return call

    async def arrival(self, tag, at="execute"):
        def found():
            return [held for held in self.qnn.holding(at) if held.tag == tag]

        await until(found, f"call {tag} to be held at {at}")
        return found()[0]

    async def idle(self):
        """Wait until the backend has let go of every call, and aioqnn knows."""
        await until(lambda: not self.backend.statistics().running, "no call to be running")
        await until(lambda: not self.qnn.gauge("executions") + self.qnn.gauge("triggering"))
        await settle()

    def statuses(self, tag):
        """How each execution of that call ended in the backend."""
        return [entry.status for entry in self.qnn.journal("execute") if entry.tag == tag]
