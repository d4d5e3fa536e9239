"""Implements `Graph.stream`, which runs several calls at once and gives their results in order."""

import asyncio
import contextvars
import math
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
)
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import anyio
import anyio.lowlevel

from ..errors import ClosedError, InputError, QnnError
from .loops import AsyncioLoop, current_loop
from .snapshot import snapshot

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

T = TypeVar("T")

#: A source that gives nothing for this many turns of the loop has no newer input ready.
_QUIET_TURNS = 6
#: Seconds. A source that never waits always has a newer input, and must not hold a call up.
_LONGEST_CATCH_UP = 0.02


class _Pending(Generic[T]):
    """A placeholder for the outcome of one of a stream's calls.

    Its `ready` event is set once it holds the call's result or error.
    """

    value: T

    def __init__(self) -> None:
        self.ready = anyio.Event()
        self.error: BaseException | None = None


class _Feeder:
    """The background task that reads a stream's inputs and starts a call for each.

    It is not in a task group of the task that reads the results. A task group would put a cancel
    scope around that task's ``async with`` block. If the block yields from a generator, the scope
    would then cancel whoever iterates over the generator.
    """

    def __init__(self) -> None:
        self.done = anyio.Event()
        #: The source runs in this, so that nothing but `interrupt` cancels it.
        self.scope = anyio.CancelScope(shield=True)
        self.interrupt: Callable[[], object] = self.scope.cancel

    def start(
        self, function: Callable[[], Coroutine[Any, Any, None]], after: Callable[[], None]
    ) -> None:
        """Run `function` in a new task, and call `after` when that task ends in any way.

        `after` is called even if the task is cancelled before it begins. With asyncio's eager
        tasks, `function` has begun before this returns.
        """

        def ended(*_: object) -> None:
            self.done.set()
            after()

        if isinstance(current_loop(), AsyncioLoop):
            task = asyncio.create_task(function(), name="aioqnn stream")
            task.add_done_callback(ended)
            self.interrupt = task.cancel  # a scope would cancel the awaits of its cleanup too
        else:
            from trio.lowlevel import spawn_system_task

            async def run() -> None:
                try:
                    await function()
                finally:
                    ended()

            spawn_system_task(run, name="aioqnn stream", context=contextvars.copy_context())


class Stream(Generic[T]):
    """An async iterator over the results of `Graph.stream`, in the order of the inputs.

    A call that failed raises its error when its turn comes, and later results can still be read.

    `Graph.stream` makes it. It runs `execute` on each item of `source` in the background, up to
    `depth` calls ahead of the reader. `watch` is awaited meanwhile, and ends the stream by raising,
    as when the model is closed.
    """

    #: With ``latest=True``, how many inputs were passed over because a newer one had come.
    dropped = 0

    def __init__(
        self,
        execute: Callable[[Any], Awaitable[T]],
        source: AsyncIterator[Any],
        depth: int,
        watch: Callable[[], Awaitable[None]],
    ) -> None:
        self._execute, self._watch, self._source = execute, watch, source
        self._room = anyio.Semaphore(depth)
        self._send, self._receive = anyio.create_memory_object_stream[_Pending[T]](math.inf)
        self._next: _Pending[T] | None = None  # kept across a cancelled wait, so that none is lost
        self._turn = anyio.Lock(fast_acquire=True)
        self._in_source = self._ended = self._closed = False
        self._unfilled: set[_Pending[T]] = set()
        self._late_error: BaseException | None = None  # raised after the end, so closing raises it
        self._calls = anyio.CancelScope()
        self._feeder = _Feeder()
        self._feeder.start(self._run, self._fail_the_rest)

    async def _run(self) -> None:
        with self._calls:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._end_when_over)
                with self._feeder.scope:
                    await self._feed_to_end(tasks)

    def _fail_the_rest(self) -> None:
        self._end(_cut_short())
        for pending in self._unfilled:  # a close, Ctrl-C or an outside cancel ended them
            pending.error = _cut_short()
            pending.ready.set()
        self._unfilled.clear()
        del self._execute, self._watch  # they hold the graph, and this object is in a cycle

    async def _end_when_over(self) -> None:
        try:
            await _without_traceback(self._watch())
        except QnnError as error:
            self._end(error)
        finally:
            self._end(_cut_short())

    async def _feed_to_end(self, tasks: "TaskGroup") -> None:
        try:
            await self._feed(tasks)
            self._end()
        except BaseException as error:
            if self._ended and isinstance(error, Exception | KeyboardInterrupt | SystemExit):
                self._late_error = error
            self._end(_cut_short() if _is_our_cancellation(error) else error)
            self._send.close()  # in case the error came in the middle of an end

    async def _feed(self, tasks: "TaskGroup") -> None:
        try:
            await self._room.acquire()  # first, so that no input is taken and left waiting
            while not self._ended:
                self._in_source = True
                try:
                    item = snapshot(await anext(self._source))  # it may fill one dict again
                except StopAsyncIteration:
                    return
                finally:
                    self._in_source = False
                if not self._ended:
                    await self._accept(item, tasks)
        finally:
            # In this task, which entered its scopes. A channel or a camera stays its owner's.
            if isinstance(self._source, AsyncGenerator):
                await self._source.aclose()

    async def _accept(self, item: Any, tasks: "TaskGroup") -> None:
        """Start the call for the input `item` in the task group `tasks`.

        It then waits until the stream's limit on calls in flight allows one more.
        """
        pending = self._reserve()
        # `tasks.start` would wait for ever for a task cancelled before its first step.
        tasks.start_soon(self._fill, pending, item, begun := anyio.Event())
        await begun.wait()  # so that calls begin in order
        await self._room.acquire()

    def _reserve(self) -> _Pending[T]:
        """Append a placeholder to the queue of results, and return it for a call to fill in."""
        self._unfilled.add(pending := _Pending[T]())
        self._send.send_nowait(pending)
        return pending

    async def _wait_for(self, pending: _Pending[T]) -> None:
        await pending.ready.wait()

    async def _fill(self, pending: _Pending[T], item: Any, begun: anyio.Event) -> None:
        begun.set()
        try:
            pending.value = await _without_traceback(self._execute(item))
        except Exception as error:
            pending.error = error
        pending.ready.set()
        self._unfilled.discard(pending)
        del pending  # its error's traceback holds this frame

    def _end(self, error: BaseException | None = None) -> None:
        """Stop taking inputs. The results of the inputs that were already taken can still be read.

        If `error` is given, it is raised to the stream's reader after those results. If the stream
        has ended already, this does nothing.
        """
        if self._ended:
            return
        self._ended = True
        with self._send:
            if error is not None:
                pending = _Pending[T]()
                pending.error = error
                pending.ready.set()
                self._send.send_nowait(pending)
        self._room.release()
        if self._in_source:
            self._feeder.interrupt()

    def __aiter__(self) -> "Stream[T]":
        return self

    async def __anext__(self) -> T:
        async with self._turn:
            try:
                self._next = pending = self._next or await self._receive.receive()
            except (anyio.EndOfStream, anyio.ClosedResourceError):
                if not self._closed:
                    raise StopAsyncIteration from None
                raise ClosedError(
                    "the stream is closed. Read it inside its `async with` block."
                ) from None
            await self._wait_for(pending)
            self._next = None
        self._room.release()
        try:
            if pending.error is not None:
                raise pending.error
            return pending.value
        finally:
            pending.error = None  # its traceback holds this frame

    async def _close(self) -> None:
        self._closed = True
        self._end()
        self._calls.cancel()
        with suppress(anyio.EndOfStream):
            while True:
                self._receive.receive_nowait()  # unread results, and errors that hold the graph
        self._receive.close()
        pending, self._next = self._next, None
        if pending is not None and not pending.ready.is_set():  # another task waits on it
            pending.error = _cut_short()
            pending.ready.set()
        with anyio.CancelScope(shield=True):
            await self._feeder.done.wait()
        if self._late_error is not None:
            raise self._late_error


class Latest:
    """A holder for one input, `item`, of a stream with ``latest=True``.

    Until the input's call starts on the device, the stream may put a newer input in the holder, and
    the call then runs that one. The stream first calls `withdraw`, which takes the item back from
    its call and returns True unless it is too late. The call sets that function when it reads the
    item.
    """

    def __init__(self, item: Any) -> None:
        self.item = item
        self.withdraw: Callable[[], bool] = lambda: True


class _LatestStream(Stream[T]):
    """The stream for ``latest=True``, which runs only the newest input.

    It takes inputs as fast as they come, and starts a call when its reader asks for a result.
    Running ahead of the reader would only make results that are old by the time they are read.
    """

    _called: Latest | None = None  # the input of the call that is under way
    _newest: Latest | None = None  # an input that has no call yet
    #: The place of the result for `_newest` until its call starts, and the reader's request for it.
    _unstarted: tuple[_Pending[T], anyio.Event] | None = None

    async def _feed(self, tasks: "TaskGroup") -> None:
        try:
            await super()._feed(tasks)
        finally:
            self._reserve_for_newest(tasks)

    async def _accept(self, item: Any, tasks: "TaskGroup") -> None:
        self.dropped += self._newest is not None
        if self._called is not None and self._called.withdraw():
            self._called.item, self._newest = item, None
            self.dropped += 1
        else:
            self._newest = Latest(item)
        if self._called is None:  # otherwise that call may yet take a newer input than `_newest`
            self._reserve_for_newest(tasks)
        await anyio.lowlevel.checkpoint()  # the source itself may never wait

    def _reserve_for_newest(self, tasks: "TaskGroup") -> None:
        if self._newest is not None and self._unstarted is None and not self._ended:
            self._unstarted = self._reserve(), anyio.Event()
            tasks.start_soon(self._fill_when_wanted, *self._unstarted, tasks)

    async def _wait_for(self, pending: _Pending[T]) -> None:
        if self._unstarted is not None and self._unstarted[0] is pending:
            self._unstarted[1].set()
        await pending.ready.wait()

    async def _fill_when_wanted(
        self, pending: _Pending[T], wanted: anyio.Event, tasks: "TaskGroup"
    ) -> None:
        await _without_traceback(wanted.wait())
        # Inputs pile up in the source while a reader blocks the loop. Let the feeder catch up.
        quiet, give_up = 0, anyio.current_time() + _LONGEST_CATCH_UP
        while quiet < _QUIET_TURNS and anyio.current_time() < give_up:
            dropped = self.dropped
            await _without_traceback(anyio.lowlevel.checkpoint())
            quiet = quiet + 1 if self.dropped == dropped else 0
        self._called, self._newest, self._unstarted = self._newest, None, None
        filling = self._fill(pending, self._called, wanted)
        del pending  # an error's traceback holds this frame
        try:
            await filling
        finally:
            self._called = None
        self._reserve_for_newest(tasks)


def _cut_short() -> ClosedError:
    return ClosedError("the stream was closed before this result came.")


def _is_our_cancellation(error: BaseException) -> bool:
    """Whether `error` is asyncio's `CancelledError` and the current task itself was cancelled.

    It is False for a `CancelledError` that came from awaiting some other task or future that was
    cancelled.
    """
    task = asyncio.current_task() if isinstance(error, asyncio.CancelledError) else None
    return task is not None and task.cancelling() > 0


async def _without_traceback(call: Awaitable[T]) -> T:
    """Await `call` and return its result, but strip the traceback from a cancellation.

    AnyIO keeps a task's cancellation in a reference cycle, where the traceback's frames would keep
    the `Graph` alive.
    """
    try:
        return await call
    except anyio.get_cancelled_exc_class() as cancelled:
        cancelled.__traceback__ = cancelled.__context__ = None
        raise


async def _each(inputs: Iterable[Any]) -> AsyncIterator[Any]:
    for item in inputs:
        yield item


@asynccontextmanager
async def stream(
    execute: Callable[[Any], Awaitable[T]],
    inputs: Iterable[Any] | AsyncIterable[Any],
    depth: int,
    watch: Callable[[], Awaitable[None]],
    latest: bool = False,
) -> AsyncIterator[Stream[T]]:
    """Run `execute` on each of `inputs`, and give an async iterator over the results, in order.

    This is an async context manager, and leaving it cancels the unfinished calls. Up to `depth`
    calls run ahead of the reader. `watch` is awaited in the background. It raises when the stream
    must end even though no input arrives, as when the model is closed.

    With `latest`, only the newest input is run each time that a result is asked for, and `depth`
    has no effect. `execute` then gets the input inside a `Latest`, a holder whose content a newer
    input may replace.

    Raises `InputError` if `inputs` is a mapping or is not iterable, or if `latest` is set and
    `inputs` is not an async iterable.
    """
    if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable | AsyncIterable):
        raise InputError(
            f"stream got a {type(inputs).__name__}. Give an iterable with one item for each call."
        )
    if latest and not isinstance(inputs, AsyncIterable):
        raise InputError(
            f"latest=True needs an async source, whose items come over time, and got a "
            f"{type(inputs).__name__}. Give an async generator, or leave latest out."
        )
    source = aiter(inputs) if isinstance(inputs, AsyncIterable) else _each(inputs)
    results = (_LatestStream if latest else Stream)(execute, source, depth, watch)
    try:
        yield results
    finally:
        await results._close()
