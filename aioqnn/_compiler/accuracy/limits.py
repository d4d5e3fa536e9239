"""Finds how large a model's inputs can get before its tensors leave float16's range.

A model that is shipped compiled refuses larger ones, since no call of it can be checked. It also
refuses those that are too small, which `floors` finds.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import NodeProto

from ..._formats.onnx.names import users_name
from ..._model.arrays import Tensors
from ..._model.floats import FLOAT16_LEAST, FLOAT16_MAX, MASKED, input_peak
from ..._model.interface import InputLimits
from ..._subprocess.journal import Failure, Journal
from ..._subprocess.messages.spec import CompileSpec
from ..graph.cpu import CpuError
from ..graph.model import ModelGraph
from ..graph.ops import MOVING, SHAPE_ONLY, is_cast_to_float
from ..graph.samples import Sampler
from ..partition.placing import prepared_for
from . import ranges
from .floors import MOST_ONE_BY_ONE, input_floors, scaled
from .layers import find_observable
from .masks import is_used_as_mask
from .reference import ReferenceModel

#: An input that only the host reads is tried up to this magnitude.
_LARGEST_ON_HOST = 2.0**29
#: How many doublings one session of the CPU tries.
_AT_ONCE = 5
_FINE_STEPS = [2**0.25, 2**0.5, 2**0.75]

Magnitudes = dict[str, float]


def input_limits(
    journal: Journal,
    spec: CompileSpec,
    given: Sequence[Tensors],
    inputs: Mapping[str, bool],
    on_host: Collection[str],
) -> InputLimits | Failure:
    """Find how large and how small a model's inputs may be before float16 fails.

    `spec` has the model's file, dimensions and target. The model runs on the CPU, with the `given`
    sets of inputs scaled up and down, or with samples if none are given. `inputs` maps each float
    input's name to True if the NPU reads it directly, and False if it passes through the host.
    `on_host` has the user's names of the nodes that run on the host.

    Returns the largest and the smallest safe peaks by input name, for the inputs that need such
    limits. It also names the inputs that may hold NaN, and those that must not hold an attention
    mask's -1e9. An integer input that the model casts to floats may get an upper limit too. The
    work is a step in `journal`, so a crash gives a `Failure`, as does a model that the CPU cannot
    run.
    """
    for stale in (False, True):
        found = journal.step(
            ("limits", spec.dims, stale),
            lambda folder: _limits(spec, stale, folder, given, inputs, on_host),  # noqa: B023
        )
        if not isinstance(found, Failure):
            break
    return found


def _limits(
    spec: CompileSpec,
    stale: bool,
    folder: Path,
    runs: Sequence[Tensors],
    inputs: Mapping[str, bool],
    on_host: Collection[str],
) -> InputLimits | Failure:
    prepared = prepared_for(spec, stale, folder)
    graph = ModelGraph(prepared.proto, prepared.folder)
    if not inputs and not any(_casts_to_floats(graph, name) for name in graph.inputs):
        return InputLimits()
    if not runs:
        samples = ReferenceModel(prepared.proto, prepared.folder).answers(spec.label, ())
        if isinstance(samples, Failure):
            return samples
        runs = [given for given, _ in samples]
    host = {node.name for node in graph.nodes if users_name(node.name) in on_host}
    return limits_of(graph, runs, inputs, host, find_observable(graph, folder))


def limits_of(
    graph: ModelGraph,
    runs: Sequence[Tensors],
    inputs: Mapping[str, bool],
    host: Collection[str],
    held: Collection[str],
) -> InputLimits:
    """Find how large and how small a model's inputs may be before float16 fails.

    It runs `graph` on the CPU, with the sets of inputs in `runs` scaled up and down. `inputs` maps
    each float input's name to True if the NPU reads it directly, and False if it passes through the
    host. `host` names the nodes that run on the host. `held` names the tensors that the backend
    stores, and that must therefore fit float16.

    Returns the largest and the smallest safe peaks by input name, for the inputs that need such
    limits. It also names the inputs that may hold NaN, and those that must not hold an attention
    mask's -1e9. An integer input that the model casts to floats may get an upper limit too. The
    limits always allow `runs` as they were given. Raises `CpuError` if the CPU cannot run the
    graph.
    """
    names = [name for name in inputs if name in runs[0]]
    largest = max(runs, key=lambda run: [input_peak(run[name]) for name in names])
    ranges.measure(graph, [largest])  # so that any later error of the CPU is due to the scaling
    # Zeros cannot be scaled, and an input that starts as zeros, such as a state, will not stay so.
    stand_ins = _stand_ins(graph, runs, [name for name in names if not input_peak(largest[name])])
    largest = largest | stand_ins
    peaks = {name: peak for name in names if (peak := input_peak(largest[name]))}
    tops = {name: ranges.LARGEST if inputs[name] else _LARGEST_ON_HOST for name in peaks}

    def at(magnitudes: Magnitudes) -> Tensors:
        return {name: scaled(largest[name], to / peaks[name]) for name, to in magnitudes.items()}

    def count_fitting(tried: Sequence[Magnitudes]) -> int:
        return _count_fitting(graph, [largest | at(one) for one in tried], host, held)

    start = peaks
    if stand_ins and not count_fitting([peaks]):
        start = peaks | dict.fromkeys(stand_ins, FLOAT16_LEAST)
    reached = _raised(start, peaks, tops, count_fitting)
    for name in peaks if 1 < len(peaks) <= MOST_ONE_BY_ONE else ():
        reached = _raised(reached, [name], tops, count_fitting)
    # The check has passed all the runs, so none of them is ever refused.
    limits = {
        name: max(limit, *(input_peak(run[name]) for run in runs))
        for name, limit in reached.items()
        if limit < tops[name]
    }
    through_host = [name for name in names if not inputs[name]]
    takes_nan = [name for name in through_host if not _nan_reaches_npu(graph, host, largest, name)]
    limits = {name: math.inf for name in through_host if name not in takes_nan} | limits
    never_given = [name for name in stand_ins if not any(input_peak(run[name]) for run in runs)]
    filled = at({name: min(peaks[name], reached[name]) for name in never_given})
    floors = input_floors(graph, [run | filled for run in runs], inputs, host, held)
    for name, array in runs[0].items():
        if array.dtype.kind in "iu" and (limit := _integer_limit(graph, runs, name, host, held)):
            limits[name] = limit
    not_masks = [
        name
        for name in names
        if (inputs[name] or limits.get(name, math.inf) < math.inf)  # or the host takes any size
        and not any((run[name] <= np.float64(MASKED)).any() for run in runs)
        and not is_used_as_mask(graph, name, largest)
    ]
    return InputLimits(limits, floors, takes_nan, not_masks)


def _count_fitting(
    graph: ModelGraph, runs: Sequence[Tensors], host: Collection[str], held: Collection[str]
) -> int:
    """Count the sets of inputs in `runs` that come before the first one that overflows float16.

    The count also stops at a set that the CPU cannot run. An overflow in the nodes that `host`
    names is harmless. `held` names the tensors that the backend stores.
    """
    try:
        measured = ranges.measure(graph, runs) if runs else []
    except CpuError:  # as when a float is used as an index
        return _count_fitting(graph, runs[:-1], host, held)
    for count, stats in enumerate(measured):
        faults = ranges.overflows(graph, [stats], lambda: held)
        if any(name not in host for fault in faults for name in fault.nodes):
            return count
    return len(runs)


def _integer_limit(
    graph: ModelGraph,
    runs: Sequence[Tensors],
    name: str,
    host: Collection[str],
    held: Collection[str],
) -> float | None:
    """Find the largest peak of the integer input `name` at which no tensor overflows float16.

    The other inputs keep their values from `runs`, the sets of inputs that were checked. `host`
    names the nodes on the host, and `held` the tensors that the backend stores. Returns None if
    every value fits, or if the input is no quantity, as with an index or a mask of ones and zeros.
    """
    if not (casts := _casts_to_floats(graph, name)):
        return None
    run = max(runs, key=lambda one: input_peak(one[name]))
    run = run if input_peak(run[name]) else run | _stand_ins(graph, runs, [name])
    if (peak := input_peak(run[name])) <= 1:
        return None

    def count_fitting(tried: Sequence[Magnitudes]) -> int:
        sets = [run | {name: scaled(run[name], one[name] / peak)} for one in tried]
        return _count_fitting(graph, sets, host, held)

    most, is_on_npu = np.iinfo(run[name].dtype).max, any(one.name not in host for one in casts)
    top = min(most, ranges.LARGEST if is_on_npu else _LARGEST_ON_HOST)
    if (reached := _raised({name: peak}, [name], {name: top}, count_fitting)[name]) < top:
        return reached
    return FLOAT16_MAX if is_on_npu and most > FLOAT16_MAX else None


def _casts_to_floats(graph: ModelGraph, name: str) -> list[NodeProto]:
    """The Cast nodes that turn the values of the input `name` into floats, as for audio samples.

    The list is empty if any node computes with the values before such a cast, or uses them as
    indices or as a shape.
    """
    casts, pending, seen = [], [name], {name}
    while pending:
        for node in graph.consumers(tensor := pending.pop()):
            if is_cast_to_float(node):
                casts.append(node)
            elif node.op_type in MOVING and tensor not in node.input[1:]:
                pending += set(node.output) - seen
                seen.update(node.output)
            elif node.op_type not in SHAPE_ONLY:
                return []
    return casts


def _stand_ins(graph: ModelGraph, runs: Sequence[Tensors], names: Sequence[str]) -> Tensors:
    """For each input in `names`, an array that is not all zeros, so that it can be scaled up.

    The array is a sample made for `graph`. If that is all zeros, it comes from the sets of inputs
    in `runs`, and if those are too, the input is left out.
    """
    sources = [*runs, Sampler(graph.proto).sample()] if names else []
    return {name: one[name] for one in sources for name in names if input_peak(one[name])}


def _nan_reaches_npu(graph: ModelGraph, host: Collection[str], run: Tensors, name: str) -> bool:
    """Whether NaN in the input `name` would get through the `host` nodes to one on the NPU.

    Only what the host's nodes hand over is examined, so a node on the NPU that reads the input
    itself does not count. The other inputs have their values from `run`. If the CPU cannot tell,
    the answer is True.
    """
    reached = graph.downstream([name], SHAPE_ONLY)
    handed_over = {
        tensor
        for node, reads in zip(graph.nodes, graph.reads, strict=True)
        if node.name not in host and node.op_type not in SHAPE_ONLY
        for tensor in reached.intersection(reads)
        if (producer := graph.producer(tensor)) and producer.name in host
    }
    if not handed_over:
        return False
    try:
        values = graph.values(handed_over, run | {name: np.full_like(run[name], np.nan)})
    except CpuError:
        return True
    return any(np.isnan(one).any() for one in values.values())


def _raised(
    start: Magnitudes,
    names: Collection[str],
    tops: Magnitudes,
    count_fitting: Callable[[Sequence[Magnitudes]], int],
) -> Magnitudes:
    """Find how far the peaks of the inputs in `names` can grow together before float16 overflows.

    `start` has each input's peak to begin with, and `tops` has the most to try. `count_fitting` is
    given ever larger sets of peaks, and says how many of them come before the first overflow.
    Returns the highest set that fits, with all the inputs of `start`. If no larger set fits, it
    returns `start`, which is never tested.
    """

    def times(base: Magnitudes, factor: float) -> Magnitudes:
        return base | {
            name: max(min(base[name] * factor, tops[name]), base[name]) for name in names
        }

    room = max((tops[name] / start[name] for name in names), default=1)
    reached = start
    for _ in range(0, math.ceil(math.log2(room)), _AT_ONCE):
        doubled = [times(reached, 2.0**power) for power in range(1, _AT_ONCE + 1)]
        count = count_fitting(doubled)
        reached = [reached, *doubled][count]
        if count < len(doubled):
            finer = [times(reached, factor) for factor in _FINE_STEPS]
            return [reached, *finer][count_fitting(finer)]
    return reached
