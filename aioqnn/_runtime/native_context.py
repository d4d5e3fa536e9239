"""The QNN handles of a context and its graphs, and how they are created, loaded and freed."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from .._dispatch.core import Plan
from .._qnn import diagnosis, handles, memory, properties
from .._qnn.abi import CData, address
from .._qnn.config import Config
from .._qnn.system import open_system
from .._qnn.tensors import NativeTensor
from .._words import IS_CLOSED
from ..errors import (
    AbortedError,
    ClosedError,
    DeviceLostError,
    ModelError,
    QnnError,
    TimedOutError,
    UnsupportedError,
)
from ..options._settings import Settings
from .choices import QNN_PRIORITIES, Priority, priority_of
from .driver import Driver

T = TypeVar("T")

#: A function that opens a context binary. It may be called more than once.
Opener = Callable[[], AbstractContextManager[bytes | memoryview]]

_PLANS_KEPT = 16


class NativeGraph:
    """One graph on the device: its QNN `handle`, and its input and output tensors.

    It adds itself to the graphs of `context`, where QNN knows it by `name`. `handle` is None until
    the context is loaded. The tensors are in the order in which a call passes its arrays, and one
    with dynamic dimensions raises `UnsupportedError`.
    """

    def __init__(
        self,
        context: "NativeContext",
        name: str,
        inputs: Sequence[NativeTensor],
        outputs: Sequence[NativeTensor],
        handle: CData | None = None,
    ) -> None:
        if dynamic := [tensor.name for tensor in (*inputs, *outputs) if tensor.dynamic]:
            raise UnsupportedError(
                f'tensor "{dynamic[0]}" of {context.name} has dynamic dimensions, which QNN runs '
                "wrongly or not at all. Build the model with fixed ones."
            )
        self.context, self.name, self.inputs, self.outputs = context, name, inputs, outputs
        #: Applies its binary section again, if it has one.
        self.reapply: Callable[[], object] | None = None
        self.attach(handle)
        context.graphs.append(self)

    def attach(self, handle: CData | None) -> None:
        """Give the graph a new QNN `handle`, and forget the plans that were made for the old one.

        `handle` is None while the graph's context has yet to be loaded.
        """
        # One assignment, since the loop's thread makes plans while a worker reloads.
        self._attached: tuple[CData, int, dict[int, Plan]] = handle, self.context.epoch, {}

    @property
    def handle(self) -> CData:
        return self._attached[0]

    def plan(self, multiple: int) -> Plan:
        """The handle and tensor structs for a call with `multiple` times the graph's batch size."""
        handle, epoch, plans = self._attached
        if multiple not in plans:
            if len(plans) >= _PLANS_KEPT:
                plans.clear()
            tensors = _batched(self.inputs, multiple), _batched(self.outputs, multiple)
            plans[multiple] = Plan(handle, self.context.context_queue, epoch, *tensors)
        return plans[multiple]


def _batched(tensors: Sequence[NativeTensor], multiple: int) -> Sequence[NativeTensor]:
    if multiple == 1:
        return tensors
    return [
        dataclasses.replace(tensor, shape=(tensor.shape[0] * multiple, *tensor.shape[1:]))
        for tensor in tensors
    ]


class ContextTable:
    """The contexts of one backend that hold a QNN handle now, and its count of NPU `restarts`.

    `live` has the contexts, oldest first. `epoch` is the epoch of their handles, which is behind
    the core's from a restart until the reload.
    """

    def __init__(self) -> None:
        self.live: dict[NativeContext, None] = {}
        self.epoch = 0
        self.restarts = 0


class NativeContext:
    """One QNN context: its handle, its graphs, and the binary to reload after an NPU restart.

    `driver` has the backend's own handles, and `table` lists the context for as long as it has a
    handle. `context_queue` is the core's queue for its jobs. `name` and `priority` are those of its
    model, and `settings` gives QNN's configs for it.

    It has no handle until `create` or `load`. Those and `release` call QNN and block, so run them
    through `Engine.run`.
    """

    def __init__(
        self,
        driver: Driver,
        table: ContextTable,
        context_queue: Any,
        name: str,
        priority: Priority,
        settings: Settings,
    ) -> None:
        self.driver, self._table, self.context_queue = driver, table, context_queue
        self.name, self.settings = name, settings
        self.shares_spill_fill = settings.spill_fill is not None
        self.priority, self.priority_number = priority, priority_of(priority)
        self.handle: CData | None = None
        self.epoch = -1
        self.graphs: list[NativeGraph] = []
        #: What to reload it from after an NPU restart. None if it was composed here.
        self.source: Opener | None = None
        self.only_its_graphs = False  # leave the binary's other graphs unloaded
        self.priority_refused = False
        self.closed = False
        self.lost: str | None = None  # why it did not come back from a restart
        #: For each shared memory that it has registered, the handles of the tensors in it.
        self.memory: dict[object, dict[object, CData | None]] = {}

    def check(self) -> None:
        if self.closed:
            raise ClosedError(f"{self.name} {IS_CLOSED}")
        if self.lost is not None:
            raise DeviceLostError(
                f"the NPU restarted and {self.name} was lost: {self.lost}\nThe Backend can still "
                "be used: close this context, and load or compose it again."
            )

    def create(self) -> None:
        driver = self.driver

        def create(configs: list[Config]) -> CData:
            return handles.create_context(driver.library, driver.backend, driver.device, configs)

        self._adopt(self._with_priority(create, self.settings.context_configs()))

    def load(self, profile: CData | None = None, signal: CData | None = None) -> None:
        driver, library = self.driver, self.driver.library
        assert self.source is not None
        configs = self.settings.load_configs(self._group_leader())
        if self.only_its_graphs and library.supports(properties.ENABLE_GRAPHS):
            configs.append(handles.only_graphs(tuple(graph.name for graph in self.graphs)))

        def load(configs: list[Config]) -> CData:
            arguments = library, driver.backend, driver.device, binary, configs
            return handles.context_from_binary(
                *arguments, name=self.name, profile=profile, signal=signal
            )

        with self.source() as binary:
            try:
                self._adopt(self._with_priority(load, configs))
            except ModelError as error:
                if driver.chip is None:
                    raise
                info = open_system(driver.find_system_library()).binary_info(binary)
                raise diagnosis.with_both_chips(error, info, driver.chip) from None
        try:
            found = [handles.retrieve_graph(library, self.handle, one.name) for one in self.graphs]
            if library.supports(properties.FINALIZE_AFTER_LOAD):
                for handle in found:
                    handles.finalize_graph(library, handle, self.name)
        except QnnError:
            self.release()
            raise
        for graph, handle in zip(self.graphs, found, strict=True):
            graph.attach(handle)

    def _group_leader(self) -> int:
        """The address of the first loaded context that shares this one's spill-fill buffer.

        It is 0 if there is none. That buffer is scratch memory of the NPU. QNN lets a context join
        a group that shares one by naming the group's first handle.
        """
        members = [other for other in self._table.live if other.context_queue is self.context_queue]
        return address(members[0].handle) if members else 0

    def _with_priority(self, make: Callable[[list[Config]], T], configs: list[Config]) -> T:
        """Return ``make(configs)``, with a config for this context's priority added to the list.

        Normal priority needs none. If the backend refuses the priority, `make` is called again
        without it, and later calls leave it out.
        """
        if self.priority == "normal" or self.priority_refused:
            return make(configs)
        try:
            return make([*configs, handles.context_priority(QNN_PRIORITIES[self.priority_number])])
        except (AbortedError, TimedOutError, DeviceLostError):
            raise
        except QnnError:  # platforms refuse a priority with various codes
            handle = make(configs)
            self.priority_refused = True
            return handle

    def _adopt(self, handle: CData) -> None:
        self.handle, self.epoch = handle, self._table.epoch
        self._table.live[self] = None

    @property
    def on_reload(self) -> list[Callable[[], object]]:
        """The functions to call after a reload, which apply each graph's LoRA adapter again.

        There is one for each graph that has such an update to its weights, which QNN calls a binary
        section.
        """
        return [graph.reapply for graph in self.graphs if graph.reapply]

    def forget_memory(self, held: object) -> None:
        for handle in self.memory.pop(held, {}).values():
            memory.deregister(self.driver.library, handle)

    def close(self) -> None:
        """Free the context's QNN handle for good, and let go of the files kept for reloading it."""
        self.source = None
        for graph in self.graphs:
            graph.reapply = None
        self.release()

    def release(self) -> None:
        """Free the context's QNN handle, if it has one. The context can still be loaded again."""
        if self not in self._table.live:
            return
        try:
            # Even after an NPU restart: it may have been loaded since, before we knew of that.
            for held in [*self.memory]:
                self.forget_memory(held)
        finally:
            self.memory = {}
            del self._table.live[self]
            handle, self.handle = self.handle, None
            handles.free(self.driver.library, "context", handle)
