"""Finds how small a model's float inputs can get before float16 loses its answer.

Small tensors alone do not show that: a bias that is added later may make them harmless. So the CPU
runs the model twice, once with the values that float16 loses set to zero, and the two are compared.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper

from ..._model.agreement import MOST_RMS_ERROR, OutputRule, compare_outputs
from ..._model.arrays import Array, Tensors
from ..._model.floats import FLOAT16_LEAST, MASKED, input_peak
from ..._model.interface import Floors
from ..graph.cpu import CpuError, CpuModel
from ..graph.model import ModelGraph, replace_items
from . import ranges
from .layers import is_quantized
from .outputs import output_rules

#: A backend may lose all values under the first of these. If it passed the check on inputs whose
#: answer needs such values, it keeps them, down to where too few of their bits are left.
_LOST_BELOW = (FLOAT16_LEAST, 2.0**-21)
#: An input that only the host reads is tried down to this magnitude.
_LEAST_ON_HOST = 2.0**-40
#: With more inputs than this, they are only scaled all together.
MOST_ONE_BY_ONE = 8
_SUFFIX = "/aioqnn/"
_FIRST_WITH_SHRINK = 9  # an opset


def input_floors(
    graph: ModelGraph,
    runs: Sequence[Tensors],
    inputs: Mapping[str, bool],
    host: Collection[str],
    held: Collection[str],
) -> dict[str, Floors]:
    """Find how small each float input may get before float16 loses the answer of `graph`.

    Returns two smallest safe peaks for each input, by name: one for when it shrinks alone, and one
    for when all inputs shrink together. A peak of 0 means no limit, and an input that has neither
    limit is left out. With over 8 inputs, none is tried alone. `runs` has the sets of inputs that
    were checked. Of the sets with the fewest all-zero inputs, the one with the smallest peaks is
    scaled down until the answer is lost. No limit is set so high that it would refuse one of
    `runs`.

    `inputs` maps each float input's name to True if the NPU reads it directly, and False if it
    passes through the host. `host` names the nodes that run on the host. `held` names the tensors
    that the backend stores in float16, which excludes those inside a fused op. Raises `CpuError` if
    the CPU cannot run the graph.
    """

    def peaks_of(run: Tensors) -> dict[str, float]:
        return {name: one for name in inputs if name in run and (one := input_peak(run[name]))}

    quietest = min(runs, key=lambda run: (-len(its := peaks_of(run)), [*its.values()]))
    if not (peaks := peaks_of(quietest)):
        return {}
    [stats] = ranges.measure(graph, [quietest])
    rules = output_rules(graph, stats)
    floats = {
        name
        for name in (*graph.inputs, *held)
        if name in stats and stats[name].is_float and not is_quantized(graph, name)
    }

    outputs = [name for name in graph.outputs if name in graph.varying]

    def whole() -> onnx.ModelProto:
        return graph.model(graph.subgraph(outputs), quietest, outputs)

    exact = CpuModel(whole(), graph.folder)
    # If the last of them disagrees too, nothing under the inputs that were checked will pass.
    for lost in _LOST_BELOW:
        lossy = CpuModel(_losing(whole(), floats, host, lost), graph.folder)
        if _agree(lossy, exact, rules, quietest):
            break

    def least_share(names: Collection[str]) -> float:
        def passes(share: float) -> bool:
            smaller = {name: scaled(quietest[name], share) for name in names}
            return _agree(lossy, exact, rules, quietest | smaller)

        ends = ((lost if inputs[name] else _LEAST_ON_HOST) / peaks[name] for name in names)
        return _least_passing(passes, min(ends))

    together = least_share(peaks)
    found = {}
    for name, peak in peaks.items():
        alone = together if len(peaks) == 1 else 0.0
        if 1 < len(peaks) <= MOST_ONE_BY_ONE:
            alone = least_share([name])
        checked = min(peaks_of(run).get(name, peak) for run in runs)
        if alone or together:
            found[name] = Floors(min(peak * alone, checked), min(peak * together, checked))
    return found


def _least_passing(passes: Callable[[float], bool], end: float) -> float:
    """Find the smallest factor by which inputs can be scaled down while a test still passes.

    `passes` runs the test for one factor. The factors are powers of two, from 1 downwards. Returns
    0 if the test still passes at a factor below `end`.
    """
    share = 1.0
    while passes(share / 4):
        if (share := share / 4) < end:
            return 0.0
    return share / 2 if passes(share / 2) else share


def _agree(lossy: CpuModel, exact: CpuModel, rules: Mapping[str, OutputRule], run: Tensors) -> bool:
    """Whether a model gives the same outputs for the inputs `run` when it loses small values.

    `lossy` is the model that sets small values to zero, `exact` is the unchanged one, and `rules`
    says how to compare each output. Inputs that even `exact` cannot run count as agreeing.
    """
    try:
        expected = exact.run(run)
    except CpuError:  # the model takes no such inputs, in any precision
        return True
    try:
        actual = lossy.run(run)
    except CpuError:
        return False
    found = compare_outputs(actual, expected, rules, run)
    # Rounding may always tip a few decisions, but not many of them.
    return not found.wrong and all(
        actual[name].shape == expected[name].shape
        and np.isclose(actual[name], expected[name], MOST_RMS_ERROR, 0).mean() > 1 - MOST_RMS_ERROR
        for name in found.undecided
        if rules[name].kind == "decided"
    )


def _losing(
    model: onnx.ModelProto, floats: Collection[str], host: Collection[str], below: float
) -> onnx.ModelProto:
    """Return `model` edited to set small values to zero, as float16 would.

    Values of magnitude up to `below` become zero in the tensors that `floats` names, wherever a
    node on the backend reads or writes them. `host` names the other nodes, which stay exact. The
    edit is made in place, except that a model older than opset 9 is first converted to a new one.
    """
    opsets = [one.version for one in model.opset_import if one.domain in ("", "ai.onnx")]
    if any(one < _FIRST_WITH_SHRINK for one in opsets):
        model = onnx.version_converter.convert_version(model, _FIRST_WITH_SHRINK)
    nodes: list[onnx.NodeProto] = []
    flushed: dict[str, str] = {}

    def flush(source: str, target: str) -> onnx.NodeProto:
        return helper.make_node("Shrink", [source], [target], lambd=below)

    for node in model.graph.node:
        after = []
        for at, name in enumerate(() if node.name in host else node.input):
            if name in floats:
                if name not in flushed:
                    flushed[name] = f"{name}{_SUFFIX}flushed"
                    nodes.append(flush(name, flushed[name]))
                node.input[at] = flushed[name]
        for at, name in enumerate(() if node.name in host else node.output):
            if name in floats:
                flushed[name], node.output[at] = name, f"{name}{_SUFFIX}exact"
                after.append(flush(node.output[at], name))
        nodes += [node, *after]
    replace_items(model.graph.node, nodes)
    return model


def scaled(array: Array, factor: float) -> Array:
    """Return `array` times 0.999 of `factor`, with a mask's huge negative values left alone.

    The 0.999 keeps rounding from taking an input past the limit that `factor` scales it to.
    """
    with np.errstate(over="ignore"):
        # A little less, so that rounding never takes an input itself past a limit.
        values = array * np.float64(factor * 0.999)
        return np.where(array > np.float64(MASKED), values, array).astype(array.dtype)
