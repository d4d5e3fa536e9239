"""Finds how large a model's float inputs can get before its tensors leave float16's range.

A model that is shipped compiled refuses larger ones, since no call of it can be checked.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..._formats.onnx.names import users_name
from ..._model.arrays import Array, Tensors
from ..._model.floats import MASKED
from ..._subprocess.journal import Failure, Journal
from ..._subprocess.messages.job import Job
from ..graph.model import ModelGraph
from ..partition.placing import prepared_for
from . import ranges
from .layers import find_observable
from .reference import ReferenceModel

#: An input that only the host reads is tried up to this magnitude.
_LARGEST_ON_HOST = 2.0**29
#: With more inputs than this, they are only made larger all together.
_MOST_ONE_BY_ONE = 8
#: How many doublings one session of the CPU tries.
_AT_ONCE = 5
_FINE_STEPS = [2**0.25, 2**0.5, 2**0.75]

Magnitudes = dict[str, float]


def input_limits(
    journal: Journal,
    job: Job,
    given: Sequence[Tensors],
    inputs: Mapping[str, bool],
    on_host: Collection[str],
) -> Magnitudes:
    """The largest magnitude at which the CPU saw no overflow, for each input that has one.

    `inputs` says of each float input whether the NPU reads it as it is. `on_host` names nodes.
    Without `given` inputs, samples are made larger. It is empty if the CPU cannot run the model.
    """
    for stale in (False, True):
        found = journal.step(
            ("limits", job.dims, stale),
            lambda folder: _limits(job, stale, folder, given, inputs, on_host),  # noqa: B023
        )
        if not isinstance(found, Failure):
            return found
    return {}


def _limits(
    job: Job,
    stale: bool,
    folder: Path,
    runs: Sequence[Tensors],
    inputs: Mapping[str, bool],
    on_host: Collection[str],
) -> Magnitudes | Failure:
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
    largest = max(runs, key=lambda run: [_peak(run[name]) for name in names])
    peaks = {name: peak for name in names if (peak := _peak(largest[name]))}
    tops = {name: ranges.LARGEST if inputs[name] else _LARGEST_ON_HOST for name in peaks}

    def count_fitting(tried: Sequence[Magnitudes]) -> int:
        """Count the sets of magnitudes in `tried` before the first one that overflows."""
        scaled = [
            largest | {name: _scaled(largest[name], one[name] / peaks[name]) for name in one}
            for one in tried
        ]
        for count, stats in enumerate(ranges.measure(graph, scaled) if tried else ()):
            if any(
                not host.issuperset(one.nodes) for one in ranges.overflows(graph, [stats], held)
            ):
                return count
        return len(tried)

    reached = _raised(peaks, peaks, tops, count_fitting)
    for name in peaks if 1 < len(peaks) <= _MOST_ONE_BY_ONE else ():
        reached = _raised(reached, [name], tops, count_fitting)
    # The check has passed all the runs, so none of them is ever refused.
    return {
        name: max(limit, *(_peak(run[name]) for run in runs))
        for name, limit in reached.items()
        if limit < tops[name]
    }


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


def _peak(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array) & (array > np.float64(MASKED))]).max(initial=0))


def _scaled(array: Array, factor: float) -> Array:
    with np.errstate(over="ignore"):
        # A little less, so that rounding never takes an input itself past the limit.
        larger = array * np.float64(factor * 0.999)
        return np.where(array > np.float64(MASKED), larger, array).astype(array.dtype)
