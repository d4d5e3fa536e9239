"""Puts a prepared model on the device, and opens its host parts in ONNX Runtime."""

import functools
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, TypeAlias

from .._model.evidence import Evidence
from .._model.host_work import host_parts
from .._model.interface import GraphInterface
from .._model.model import Model
from .._model.parts import HostPart, NpuPart, SplitModel, binaries_of
from .._model.sizes import Cut, Size, SizedModel, Sizes
from .._tasks.workers import check_wanted, offload
from ..errors import (
    AbortedError,
    ClosedError,
    DeviceLostError,
    InputError,
    QnnError,
    TimedOutError,
)
from ..options._settings import Settings
from .engine import Engine
from .host import HostSession
from .native_context import NativeContext, NativeGraph
from .native_model import NativeModel

#: Each ONNX Runtime session needs its own thread pool, so only the largest this many get one.
_PARALLEL_PARTS = 8

_groups = itertools.count(1)

#: Calls a context's `load`, under the deadline, token and span of the load.
Load: TypeAlias = Callable[[NativeContext], Awaitable[None]]


class PlacedGraph(NamedTuple):
    """A graph on the device: its `interface` as users see it, and its `native` QNN graph."""

    interface: GraphInterface
    native: NativeGraph


class PlacedParts(NamedTuple):
    """A `model` of several parts that is loaded and ready to run.

    `parts` has a QNN graph or an ONNX Runtime session for each of its parts, in order.
    `batch_multiples` is the user's option of that name, which allows a larger batch to run in
    slices.
    """

    model: SplitModel
    parts: list[NativeGraph | HostSession]
    batch_multiples: bool | None = False


class PlacedSizes(NamedTuple):
    """A model that is loaded at several `sizes`, with the loaded graph or parts of `each` size.

    `padding` says for each dimension whether padding is known to leave the answer as it is. `cuts`
    has, by output name, the formulas by which padding is cut off again.
    """

    sizes: Sizes
    cuts: Mapping[str, tuple[Cut, ...]]
    padding: Mapping[str, Evidence]
    each: "Mapping[Size, Placed]"


Placed: TypeAlias = PlacedGraph | PlacedParts | PlacedSizes


async def place(
    engine: Engine,
    owner: NativeModel,
    model: Model | SplitModel | SizedModel,
    settings: Settings,
    load: Load,
) -> list[Placed]:
    """Put a compiled `model` on the device, and return an entry for each graph that the user gets.

    A model of several parts or several sizes counts as one graph, and its host parts are opened in
    ONNX Runtime. Its contexts are made on `engine` with `settings`, which may choose among a
    binary's graphs. ``load(context)`` is awaited to load each one. They are added to `owner` with
    any host sessions, so if this fails, the caller must free `owner`.
    """
    if isinstance(model, SizedModel):
        return [await _place_sizes(engine, owner, model, settings, load)]
    if isinstance(model, SplitModel):
        owner.is_one_binary = False
        _chosen(owner.name, [model.name], settings)
        return [await _place_parts(engine, owner, model, settings, load)]
    interfaces = {graph.name: graph for graph in model.graphs}
    chosen = [interfaces[name] for name in _chosen(owner.name, list(interfaces), settings)]
    context = engine.add_context(owner, settings)
    graphs = _native_graphs(context, model, chosen)
    del model  # or a traceback would keep its file open
    await load(context)
    return list(map(PlacedGraph, chosen, graphs))


async def _place_sizes(
    engine: Engine, owner: NativeModel, model: SizedModel, settings: Settings, load: Load
) -> PlacedSizes:
    owner.is_one_binary, each = False, {}
    for size, one in model.models.items():
        (each[size],) = await place(engine, owner, one, settings, load)
        logging.getLogger("aioqnn").info(
            "%s at %s holds its own %.1f MB for the backend, and %.1f MB for the host",
            owner.name,
            model.sizes.words(size),
            sum(binary.binary.size for binary in binaries_of(one)) / 1e6,
            sum(part.onnx.size for part in host_parts(one)) / 1e6,
        )
    return PlacedSizes(model.sizes, model.cuts, model.padding, each)


def _chosen(label: str, names: list[str], settings: Settings) -> list[str]:
    chosen = list(dict.fromkeys(settings.graphs or names))
    if unknown := [name for name in chosen if name not in names]:
        raise InputError(f'{label} has no graph "{unknown[0]}". Choose among {names}.')
    return chosen


def _native_graphs(
    context: NativeContext, model: Model, chosen: list[GraphInterface]
) -> list[NativeGraph]:
    context.source = model.opener()
    context.only_its_graphs = len({one.native_name for one in chosen}) < len(model.info.graphs)
    described = {graph.name: graph for graph in model.info.graphs}
    graphs = []
    for interface in chosen:
        native = described[interface.native_name]
        by_name = [{tensor.name: tensor for tensor in side} for side in native[1:]]
        inputs = [by_name[0][port.native] for port in interface.inputs if port.native is not None]
        outputs = [by_name[1][port.native or ""] for port in interface.outputs]
        graphs.append(NativeGraph(context, native.name, inputs, outputs))
    return graphs


async def _place_parts(
    engine: Engine, owner: NativeModel, model: SplitModel, settings: Settings, load: Load
) -> PlacedParts:
    placed: dict[int, NativeGraph | HostSession] = {}
    hosts = {at: part for at, part in enumerate(model.parts) if isinstance(part, HostPart)}
    for size_rank, at in enumerate(sorted(hosts, key=lambda at: -hosts[at].onnx.size)):
        placed[at] = session = HostSession(owner.name, hosts[at])
        engine.add_host(owner, session)
        await offload(_open, session, size_rank < _PARALLEL_PARTS)

    binaries = functools.partial(_load_binaries, engine, owner, model, load)
    graphs, earlier = None, len(owner.contexts)
    if (grouped := _in_a_group(model, settings)) is not None:
        try:
            graphs = await binaries(grouped)
        except (AbortedError, TimedOutError, DeviceLostError, ClosedError):
            raise
        except QnnError:  # platforms refuse a group with various codes
            while len(owner.contexts) > earlier:
                await offload(engine.free_context, owner.contexts[-1])
                owner.contexts.pop()
    placed.update(graphs or await binaries(settings))
    return PlacedParts(
        model, [placed[at] for at in range(len(model.parts))], settings.batch_multiples
    )


def _open(session: HostSession, parallel: bool) -> None:
    check_wanted()
    session.open(parallel=parallel)


def _in_a_group(model: SplitModel, settings: Settings) -> Settings | None:
    """Return `settings`, changed so that a model's binaries share one spill-fill buffer.

    That buffer is scratch memory of the NPU. Returns None if the model has fewer than two binaries
    or needs no such buffer, if the backend is not the HTP, or if the user has chosen a group for
    that buffer already.
    """
    alone = len(model.binaries) < 2 or not model.spill_fill
    if alone or settings.backend != "htp" or settings.spill_fill:
        return None
    from ..options import HtpOptions, SpillFillGroup

    group = SpillFillGroup(f"aioqnn parts {next(_groups)}", model.spill_fill)
    return Settings.resolve(settings.backend, HtpOptions(spill_fill=group), settings)


async def _load_binaries(
    engine: Engine, owner: NativeModel, model: SplitModel, load: Load, settings: Settings
) -> dict[int, NativeGraph]:
    """Load the context binaries of a model of several parts on the device.

    Each binary that a part uses becomes a context that is made with `settings`, and `load` is
    awaited to load it. The contexts are added to `owner`, and are freed with it. Returns the loaded
    graph of each part that runs on the backend, by the part's index in `model.parts`.
    """
    graphs: dict[int, NativeGraph] = {}
    for index, binary in enumerate(model.binaries):
        its = {
            at: part.graph
            for at, part in enumerate(model.parts)
            if isinstance(part, NpuPart) and part.binary == index
        }
        if its:
            context = engine.add_context(owner, settings)
            graphs.update(zip(its, _native_graphs(context, binary, [*its.values()]), strict=True))
            await load(context)
    return graphs
