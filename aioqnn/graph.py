"""`Graph`, and the `Outputs` of running one."""

import functools
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from types import MappingProxyType
from typing import Any

from ._dispatch.call import Call
from ._execute import attempts
from ._execute.arrays import Array
from ._execute.binding import Binder, Bound
from ._runtime.choices import (
    DETAILED,
    OFF,
    SAMPLED,
    Priority,
    ProfileLevel,
    count_of,
    level_of,
    rank_of,
)
from ._runtime.native_context import NativeGraph
from ._tasks import streaming
from ._tasks.workers import finish, offload
from ._telemetry.records import CallRecord
from .errors import UnsupportedError
from .formats import GraphInterface
from .profile import Profile
from .signal import CancelToken
from .tensor import TensorInfo


class Outputs(Mapping[str, Array]):
    """One call's arrays by name, in the model's order. They are the caller's to keep.

    `profile` is the call's `Profile`, or None if it was not profiled.
    """

    __slots__ = ("_arrays", "profile")

    def __init__(self, arrays: dict[str, Array], profile: Profile | None = None) -> None:
        self._arrays = arrays
        self.profile = profile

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


class Graph:
    """A model that is ready to run. It comes from a `Context`, and keeps that context open."""

    def __init__(
        self, context: object, program: NativeGraph, interface: GraphInterface, level: int
    ) -> None:
        self._context, self._program, self._level = context, program, level
        self._resident = resident = program.resident
        self._engine = engine = resident.engine
        self._name, self._what = interface.name, f"the call to {resident.name}"
        self._binder = Binder(
            resident.name,
            interface.inputs,
            interface.outputs,
            narrow=engine.driver.library.narrows_int64,
            batches=engine.driver.capabilities().batch_multiples
            and resident.settings.batch_multiples,
        )
        self._recorder = engine.recorder.graph(resident.name, interface.name)
        self._profile = functools.partial(
            Profile._from_native,
            model=resident.name,
            graph=interface.name,
            backend=engine.info.name,
            soc=engine.info.soc,
            emulated=engine.info.emulated,
            ops=interface.ops,
        )

    @property
    def name(self) -> str:
        return self._name

    @property
    def inputs(self) -> Mapping[str, TensorInfo]:
        return MappingProxyType(self._binder.inputs)

    @property
    def outputs(self) -> Mapping[str, TensorInfo]:
        return MappingProxyType(self._binder.outputs)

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
        """Run the graph.

            outputs = await graph.execute({"image": image}, timeout=0.05)

        `inputs` maps names to arrays, or is one array for a graph with one input. A contiguous
        array of the right dtype is borrowed: do not change it before the call returns.

        `timeout` (seconds, queue time included) raises `TimedOutError`, and `cancel` raises
        `AbortedError`. `priority` and `profile` override the context's and the backend's.
        With `raw`, quantized tensors are stored codes in both directions. `out` holds arrays to
        write some or all outputs into; a cancelled call with `out` resumes only once the device
        has let go of them.
        """
        engine, resident, dispatcher = self._engine, self._resident, self._engine.dispatcher
        engine.check()
        await engine.checkpoint_if_cancelled()
        resident.check()
        rank = resident.rank if priority is None else rank_of(priority)
        level = self._level if profile is None else level_of(profile)
        call = dispatcher.begin(self._what, resident, rank, timeout, cancel)
        record = self._recorder.start(priority or resident.priority)
        try:
            level = level and self._native_level(level, record)
            if not dispatcher.admission.enter(call):
                while not call.admitted:
                    await call.pause()

            bound = self._binder.borrow(inputs, bool(raw)) if out is None else None
            bound = bound or await self._bind(call, inputs, raw, out)
            _, _, start, end, events = await attempts.run(call, self._program, bound, level)

            if self._binder.is_slow_to_unpack(bound, raw):
                arrays = await (offload if out is None else finish)(self._binder.unpack, bound, raw)
            else:
                arrays = self._binder.unpack(bound, raw)
            outputs = Outputs(arrays)
            if level:
                outputs.profile = self._profile(functools.partial(dispatcher.core.events, events))
        except BaseException as error:
            call.abandon()
            dispatcher.count_failure(error)
            if record is not None:
                record.finish(error, call.timing(), None)
            if out is not None and not isinstance(error, GeneratorExit):
                await call.released()
            raise
        finally:
            dispatcher.end(call)
        dispatcher.completed += 1
        if record is not None:
            record.finish(None, (start, end), outputs.profile)
        return outputs

    def _native_level(self, level: int, record: CallRecord | None) -> int:
        driver = self._engine.driver
        if level == SAMPLED:
            wanted = record is not None and driver.profiles_at(DETAILED) and record.wants_detail()
            return DETAILED if wanted else OFF
        if not driver.profiles_at(level):
            raise UnsupportedError(
                f'{driver.library.who} cannot profile at this level. Pass profile="off".'
            )
        return level

    async def _bind(self, call: Call, inputs: Any, raw: bool, out: Any) -> Bound:
        if not self._binder.is_slow_to_bind(inputs):
            return self._binder.bind(inputs, raw, out)
        with call.interruptible():
            return await offload(self._binder.bind, inputs, raw, out)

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
    ) -> AbstractAsyncContextManager[AsyncIterator[Outputs]]:
        """Run the graph on each of `inputs`, up to `depth` calls ahead of the reader.

            async with graph.stream(frames()) as results:
                async for outputs in results:
                    ...

        Results, and errors, come in the order of the inputs. Leaving the block cancels the calls
        that are left and closes an async generator. The options are those of `execute`, for each
        call. Inputs are borrowed, so the source must not refill an array that is still in flight.
        """
        execute = functools.partial(
            self.execute,
            timeout=timeout,
            cancel=cancel,
            priority=priority,
            profile=profile,
            raw=raw,
        )
        watch = functools.partial(self._raise_when_over, cancel)
        return streaming.stream(execute, inputs, count_of("depth", depth, 4, 1_000_000), watch)

    async def _raise_when_over(self, cancel: CancelToken | None) -> None:
        """Wait like a call that never runs, for its token or for a close."""
        self._engine.check()
        self._resident.check()
        call = self._engine.dispatcher.begin("the stream", self._resident, 0, None, cancel)
        try:
            while True:
                await call.pause()
        finally:
            self._engine.dispatcher.end(call)
