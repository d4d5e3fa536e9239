"""`Graph`, and the `Outputs` of running one."""

import functools
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ._dispatch.history import CallLog
from ._execute.disposable import DisposableOut
from ._execute.latest import LatestRunner
from ._execute.runner import Runner, RunResult, timing_of
from ._model.arrays import Array
from ._model.parts import Part
from ._opening import Closable
from ._runtime.choices import (
    DETAILED,
    OFF,
    SAMPLED,
    Priority,
    ProfileLevel,
    count_of,
    level_of,
    priority_of,
)
from ._runtime.closing import Lease
from ._tasks import streaming
from ._tasks.snapshot import snapshot
from ._telemetry.records import CallRecord
from .errors import UnsupportedError
from .profile import Profile
from .signal import CancelToken
from .tensor import TensorInfo

if TYPE_CHECKING:
    from ._runtime.jit import Jit

__all__ = ["Graph", "Outputs"]


class Outputs(Mapping[str, Array]):
    """One call's arrays by name, in the model's order. They are the caller's to keep.

    `profile` is the call's `Profile`, or None if it was not profiled. `parts` says what ran where
    for this call, in the order of running.
    """

    __slots__ = ("_arrays", "parts", "profile")

    def __init__(
        self, arrays: dict[str, Array], profile: Profile | None = None, parts: tuple[Part, ...] = ()
    ) -> None:
        self._arrays = arrays
        self.profile = profile
        self.parts = parts

    def __getitem__(self, name: str) -> Array:
        try:
            return self._arrays[name]
        except KeyError:
            raise KeyError(f"no output is named {name!r}; there are {list(self)}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        arrays = (f"{name}: {array.dtype}{list(array.shape)}" for name, array in self.items())
        return f"<Outputs {', '.join(arrays)}>"


class Graph(Closable):
    """A model that is ready to run: `execute` makes one call, and `stream` makes many.

    It comes from `open_graph` or from a `Context`, and keeps that context open.
    """

    def __init__(
        self, lease: Lease, name: str, runner: Runner, level: int, jit: "Jit | None" = None
    ) -> None:
        self._jit = jit
        self._lease, self._name, self._runner, self._level = lease, name, runner, level
        self._engine, self._model = lease.engine, lease.model
        self._what = f"the call to {lease.model.name}"
        self._log = lease.engine.dispatcher.history.model(lease.model.name)
        self._recorder = lease.engine.recorder.graph(lease.model.name, name)

    @property
    def name(self) -> str:
        return self._name

    @property
    def inputs(self) -> Mapping[str, TensorInfo]:
        return MappingProxyType(self._runner.inputs)

    @property
    def outputs(self) -> Mapping[str, TensorInfo]:
        return MappingProxyType(self._runner.outputs)

    @property
    def parts(self) -> tuple[Part, ...]:
        """The parts of the model in the order that they run, each on the backend or on the host.

        A model that runs wholly on the backend has one part. If it has several sizes, these are the
        parts of the largest that ``dims`` listed, or else of the one that was used or loaded last.
        Until a size is loaded, there is one part on the host.
        """
        return self._runner.parts

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    async def execute(
        self,
        inputs: Any,
        *,
        timeout: float | None = None,
        cancel: CancelToken | None = None,
        priority: Priority | None = None,
        profile: ProfileLevel | None = None,
        raw: bool = False,
        out: Mapping[str, Array] | Array | None = None,
    ) -> Outputs:
        """Run the graph once, and return its output arrays by name.

            outputs = await graph.execute({"image": image}, timeout=0.05)

        `inputs` maps names to arrays, or is one array for a graph with one input. A contiguous
        array of the right dtype is borrowed: do not change it before the call returns.

        `timeout` (seconds, queue time included) raises `TimedOutError`, and the token `cancel`
        raises `AbortedError`. `priority` overrides the context's. `profile` overrides the backend's
        profile level, and the profile comes back as ``outputs.profile``.

        With `raw`, quantized tensors are given and returned as the integers that the device stores.
        `out` maps some or all outputs' names to arrays to write them into, or is one array for a
        graph with one output. A cancelled call with `out` resumes only once the device has let go
        of those arrays.
        """
        engine, model, dispatcher = self._engine, self._model, self._engine.dispatcher
        engine.check()
        await engine.checkpoint_if_cancelled()
        model.check()
        number = model.priority_number if priority is None else priority_of(priority)
        level = self._level if profile is None else level_of(profile)
        record, waits_for_out = None, out is not None
        if waits_for_out and type(out) is DisposableOut:
            out, waits_for_out = dict(out), False
        log = CallLog(self._log, number)
        call = dispatcher.begin(self._what, model, number, timeout, cancel)
        try:
            call.log = log
            dispatcher.history.calls.append(log)
            record = self._recorder.start(priority or model.priority, log)
            level = level and self._native_level(level, record)
            if not dispatcher.admission.enter(call):
                inputs, out = snapshot(inputs), snapshot(out)
                while not call.admitted:
                    await call.pause()
            result = await self._runner.run(call, inputs, raw=bool(raw), out=out, level=level)
            dispatcher.end(call)  # inside the try, so that Ctrl-C cannot leave it half done
        except BaseException as error:
            try:
                call.abandon()
                delay = dispatcher.note_failure(log, error)
                if record is not None:
                    profiled = _describe(record, call.unfinished)
                    record.finish(error, timing_of(call, call.unfinished), profiled, delay)
                if waits_for_out and not isinstance(error, GeneratorExit):
                    await call.released()
                dispatcher.end(call)
            finally:
                dispatcher.end(call)  # again, in case Ctrl-C came during the first
            raise
        log.succeeded()
        if result.profile is not None and (timing := timing_of(call, result)):
            result.profile.queued = max(timing[0] - log.queued, 0) / 1e9
        if record is not None:
            record.succeeded(timing_of(call, result), _describe(record, result), dispatcher.delay)
        return Outputs(result.arrays, result.profile, result.parts)

    async def ready(self) -> None:
        """Return once no compile, and no comparison with the CPU, is going on in the background.

            await graph.execute(tokens)  # the CPU answers a new shape
            await graph.ready()  # from now on the backend does

        It raises the error of the last compile, if that failed.
        """
        self._lease.check()
        await self._engine.checkpoint_if_cancelled()
        if self._jit is not None:
            dispatcher = self._engine.dispatcher
            call = dispatcher.begin(
                f"the compile of {self._model.name}", self._model, 0, None, None
            )
            try:
                await self._jit.ready(call)
            finally:
                dispatcher.end(call)

    async def aclose(self) -> None:
        """Close the context that the graph came from, which frees the model.

        If `open_graph` opened a `Backend` for this graph, the graph also gives up its share of
        that.
        """
        if self._resources is None:
            await self._lease.teardown.close_model(self._model)
        await super().aclose()

    def _native_level(self, level: int, record: CallRecord | None) -> int:
        """The profile level to give QNN for a call that asks for `level`.

        The level "sampled" becomes "detailed" if the call's telemetry `record` wants op spans, and
        "off" otherwise. Any other level that the backend lacks raises.
        """
        driver = self._engine.driver
        if level == SAMPLED:
            wanted = record is not None and driver.profiles_at(DETAILED) and record.wants_detail()
            return DETAILED if wanted else OFF
        if not driver.profiles_at(level):
            raise UnsupportedError(
                f'{driver.library.who} cannot profile at this level. Pass profile="off".'
            )
        return level

    def stream(
        self,
        inputs: Iterable[Any] | AsyncIterable[Any],
        depth: int = 4,
        *,
        timeout: float | None = None,
        cancel: CancelToken | None = None,
        priority: Priority | None = None,
        profile: ProfileLevel | None = None,
        raw: bool = False,
        latest: bool = False,
    ) -> AbstractAsyncContextManager[streaming.Stream[Outputs]]:
        """Run the graph on each of `inputs`, up to `depth` calls ahead of the reader.

            async with graph.stream(frames()) as results:
                async for outputs in results:
                    ...

        Results, and errors, come in the order of the inputs. Leaving the block cancels the calls
        that are left and closes an async generator. Arrays are borrowed, so the source must not
        refill one that is still in flight.

        `timeout` (seconds), `priority` and the `profile` level apply to each call, as in `execute`.
        With `raw`, quantized tensors are given and returned as the integers that the device stores.
        The token `cancel` ends the calls and the stream.

        `latest` is for a live source, such as a camera. The stream then reads the source all the
        time, and when the reader asks for a result it runs the newest item, whatever `depth` is.
        While that call waits for the device, each newer item takes its place in the queue.
        ``results.dropped`` counts the items that were passed over.
        """
        graph = self
        if latest:
            runner = LatestRunner(self._engine.dispatcher, self._runner)
            graph = Graph(self._lease, self._name, runner, self._level, self._jit)
        execute = functools.partial(
            graph.execute,
            timeout=timeout,
            cancel=cancel,
            priority=priority,
            profile=profile,
            raw=raw,
        )
        watch = functools.partial(self._raise_when_over, cancel)
        depth = count_of("depth", depth, 4, 1_000_000)
        return streaming.stream(execute, inputs, depth, watch, bool(latest))

    async def _raise_when_over(self, cancel: CancelToken | None) -> None:
        """Wait until `cancel` is cancelled or the model is closed, and raise as a call would.

        A stream runs this beside its calls, so that it also ends while it is waiting for an input.
        """
        self._lease.check()
        call = self._engine.dispatcher.begin("the stream", self._model, 0, None, cancel)
        try:
            while True:
                await call.pause()
        finally:
            self._engine.dispatcher.end(call)


def _describe(record: CallRecord, result: RunResult | None) -> Profile | None:
    """Note on a call's telemetry `record` which parts and which size ran, and return its profile.

    It returns None if the call was not profiled, or if it failed before it had any `result`.
    """
    if result is None:
        return None
    if result.ran is not None:
        record.had_parts(result.parts, result.ran)
    if result.size is not None:
        record.note_size(*result.size)
    return result.profile


def set_default_level(graph: Graph, level: int) -> None:
    """Set the default profile level of one graph's calls, in place of its backend's.

    `level` is the number of "off", "basic", "detailed" or "sampled", from 0 to 3.
    """
    graph._level = level


def use_made_up_inputs(graph: Graph) -> None:
    """Mark a graph's calls as having synthetic inputs, so that they are not compared with the CPU.

    A size that is compiled later is then checked on generated samples instead of on a call's
    inputs.
    """
    if graph._jit is not None:
        graph._jit.checks_calls = False


def inputs_as_given(graph: Graph) -> Mapping[str, TensorInfo]:
    """A graph's inputs, with None for each axis whose length may vary from call to call.

    That includes an axis that is padded to a compiled size.
    """
    return graph._runner.inputs_as_given


def outputs_as_returned(graph: Graph) -> Mapping[str, TensorInfo]:
    """A graph's outputs, with None for each axis whose length may vary from call to call.

    That includes an axis whose padding is cut off before the caller gets it.
    """
    return graph._runner.outputs_as_returned


async def wait_for_abandoned_calls(graph: Graph) -> None:
    """Wait until the device has finished a graph's calls whose callers were cancelled.

    It pauses the model's queue for a moment, so it waits for any other running call of it too.
    """
    for context in graph._model.contexts:
        await graph._engine.run(lambda: None, context=context)


def load_profile(graph: Graph) -> Profile | None:
    """The profile that QNN recorded while it loaded the graph's model, if it recorded one."""
    return graph._model.profile
