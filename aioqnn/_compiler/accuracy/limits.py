"""Finds how large a model's float inputs can get before its tensors leave float16's range.

A model that is shipped compiled refuses larger ones, since no call of it can be checked. It also
refuses those that are too small, which `floors` finds.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from ..._formats.onnx.names import users_name
from ..._model.arrays import Tensors
from ..._model.floats import input_peak
from ..._model.interface import Floors
from ..._subprocess.journal import Failure, Journal
from ..._subprocess.messages.job import Job
from ..graph.model import ModelGraph
from ..partition.placing import prepared_for
from . import ranges
from .floors import MOST_ONE_BY_ONE, input_floors, scaled
from .layers import find_observable
from .reference import ReferenceModel

#: An input that only the host reads is tried up to this magnitude.
_LARGEST_ON_HOST = 2.0**29
#: How many doublings one session of the CPU tries.
_AT_ONCE = 5
_FINE_STEPS = [2**0.25, 2**0.5, 2**0.75]

Magnitudes = dict[str, float]
Limits = tuple[Magnitudes, dict[str, Floors]]


def input_limits(
    journal: Journal,
    job: Job,
    given: Sequence[Tensors],
    inputs: Mapping[str, bool],
    on_host: Collection[str],
) -> Limits:
    """The largest magnitude at which the CPU saw no overflow, and the floors, by input.

    `inputs` says of each float input whether the NPU reads it as it is. `on_host` names nodes.
    Without `given` inputs, samples are scaled. Both are empty if the CPU cannot run the model.
    """
    for stale in (False, True):
        found = journal.step(
            ("limits", job.dims, stale),
            lambda folder: _limits(job, stale, folder, given, inputs, on_host),  # noqa: B023
        )
        if not isinstance(found, Failure):
            return found
    return {}, {}


def _limits(
    job: Job,
    stale: bool,
    folder: Path,
    runs: Sequence[Tensors],
    inputs: Mapping[str, bool],
    on_host: Collection[str],
) -> Limits | Failure:
    prepared = prepared_for(job, stale, folder)
    if not runs:
        samples = ReferenceModel(prepared.proto, prepared.folder).answers(job.label, ())
        if isinstance(samples, Failure):
            return samples
        runs = [given for given, _ in samples]
    graph = ModelGraph(prepared.proto, prepared.folder)
    host = {node.name for node in graph.nodes if users_name(node.name) in on_host}
    held = functools.cache(lambda: find_observable(graph, folder))
    names = [name for name in inputs if name in runs[0]]
    largest = max(runs, key=lambda run: [input_peak(run[name]) for name in names])
    peaks = {name: peak for name in names if (peak := input_peak(largest[name]))}
    tops = {name: ranges.LARGEST if inputs[name] else _LARGEST_ON_HOST for name in peaks}

    def count_fitting(tried: Sequence[Magnitudes]) -> int:
        """Count the sets of magnitudes in `tried` before the first one that overflows."""
        larger = [
            largest | {name: scaled(largest[name], one[name] / peaks[name]) for name in one}
            for one in tried
        ]
        for count, stats in enumerate(ranges.measure(graph, larger) if tried else ()):
            if any(
                not host.issuperset(one.nodes) for one in ranges.overflows(graph, [stats], held)
            ):
                return count
        return len(tried)

    reached = _raised(peaks, peaks, tops, count_fitting)
    for name in peaks if 1 < len(peaks) <= MOST_ONE_BY_ONE else ():
        reached = _raised(reached, [name], tops, count_fitting)
    # The check has passed all the runs, so none of them is ever refused.
    limits = {
        name: max(limit, *(input_peak(run[name]) for run in runs))
        for name, limit in reached.items()
        if limit < tops[name]
    }
    return limits, input_floors(graph, runs, inputs, host, held())


def _raised(
    start: Magnitudes,
    names: Collection[str],
    tops: Magnitudes,
    count_fitting: Callable[[Sequence[Magnitudes]], int],
) -> Magnitudes:
    """Raise the magnitudes of `names` together, as far as they go without an overflow."""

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
