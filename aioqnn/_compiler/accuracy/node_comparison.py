"""Judges nodes one by one: the CPU is given the very inputs that the backend's node had.

So rounding that came from earlier nodes, and whatever a node makes of it, is never held against it.
"""

from typing import NamedTuple

import numpy as np

from ..._model.arrays import Array, Tensors
from ..graph.cpu import CpuError, CpuModel
from ..graph.model import ModelGraph, Subgraph
from ..graph.ops import QUANTIZING
from . import compare
from .layers import main_node, zero_point_of
from .outputs import DISCONTINUOUS, RANDOM_OPS

# Far out on their flat side these are good to a small distance, and not to a share of the result.
_FLATTENING, _LEAST_PEAK = {"Gelu", "HardSigmoid", "HardSwish", "Mish", "Sigmoid", "Softplus"}, 0.05
# Their constants are settings, which the backend does not round.
_SET_EXACTLY = {*QUANTIZING, "Range", "Resize", "Upsample"}
_STEPS = 3  # that a quantized result may be off by
# Times the tolerance, for 16-bit codes: a MatMul of two activations is 1% off in a sound model.
_WIDE_CODES = 2
_PERTURBATIONS = 4
_RUNAWAY = 8


class LayerResult(NamedTuple):
    error: float  # as a share of the tensor's peak
    wrong: bool
    flushed: tuple[str, ...] = ()  # inputs with values that became zero, which is what did it


class NodeComparison:
    """Compares layers. `reference` has the CPU's tensors, and `actual` has the backend's."""

    def __init__(self, graph: ModelGraph, reference: Tensors, actual: Tensors) -> None:
        self._graph, self._reference = graph, reference
        self._actual = {name: reference[name] for name in graph.inputs} | actual
        # A tensor out of range is judged by what is made of it, since a mask does no harm.
        self._given = {name for name in actual if not compare.is_out_of_range(reference[name])}

    def subgraph(self, tensor: str) -> Subgraph:
        return self._graph.subgraph([tensor], self._given)

    def total_error(self, tensor: str) -> float:
        """Its error with all that came before."""
        pair = self._actual[tensor], self._reference[tensor]
        return compare.relative_error(*(self._centred(tensor, one) for one in pair))

    def is_close(self, tensor: str) -> bool:
        return compare.is_close(self._actual[tensor], self._reference[tensor])

    def verdict(self, tensor: str) -> LayerResult | None:
        """None if it cannot be judged: it is random, or what it was given is already garbage."""
        graph, subgraph = self._graph, self.subgraph(tensor)
        kinds = {node.op_type for node in subgraph.nodes}
        if not subgraph.nodes or kinds & RANDOM_OPS or any(map(self._is_garbage, subgraph.inputs)):
            return None
        settings = {
            name for node in subgraph.nodes if node.op_type in _SET_EXACTLY for name in node.input
        }
        given = {name: self._actual[name] for name in subgraph.inputs}
        weights = {name: graph.weight(name) for name in subgraph.weights if name not in settings}
        given |= {name: weight for name, weight in weights.items() if weight.dtype.kind == "f"}
        try:
            cpu = CpuModel(graph.model(subgraph, given, [tensor]), graph.folder)
            verdict = self._compare_on(cpu, tensor, given, subgraph)
            restored = {} if kinds & DISCONTINUOUS else self._restore_tiny_inputs(subgraph)
            if restored and verdict and not verdict.wrong:
                again = self._compare_on(cpu, tensor, given | restored, subgraph)
                if again and again.wrong:
                    return again._replace(flushed=tuple(restored))
            return verdict
        except CpuError:
            return None

    def _compare_on(
        self, cpu: CpuModel, tensor: str, given: Tensors, subgraph: Subgraph
    ) -> LayerResult | None:
        expected, actual = cpu.run(given)[tensor], self._actual[tensor]
        if (
            compare.magnitude(expected)
            > compare.FLOAT16_MAX
            >= compare.magnitude(self._reference[tensor])
        ):
            return LayerResult(0.0, False)  # only an earlier error took it there
        stepped = zero_point_of(self._graph, tensor) is not None
        centred = [self._centred(tensor, one) for one in (actual, expected)]
        errors, allowed = compare.errors(*centred), compare.allowance(centred[1])
        if stepped:
            allowed = max(allowed * (_WIDE_CODES if expected.itemsize > 1 else 1), _STEPS)
        elif main_node(self._graph, subgraph).op_type in _FLATTENING:
            allowed = max(allowed, compare.TOLERANCE * _LEAST_PEAK)
        wrong = errors > allowed
        if wrong.any() and wrong.shape == expected.shape:
            spread = self._rounding_spread(cpu, tensor, given, expected)
            is_smooth = stepped or expected.dtype.kind == "f"
            wrong = errors > allowed + 2 * spread if is_smooth else wrong & (spread == 0)
        return LayerResult(compare.relative_error(*centred), bool(wrong.any()))

    def _rounding_spread(
        self, cpu: CpuModel, tensor: str, given: Tensors, expected: Array
    ) -> Array:
        """How far each result moves when what has been rounded is rounded another way.

        That is far where terms cancel, and at ties and steps that only rounding has made.
        """
        spread = np.zeros(expected.shape)
        for seed in range(_PERTURBATIONS):
            for sign in (1, -1):
                random = np.random.default_rng(seed)
                perturbed = {
                    name: compare.perturbed(values, self._reference.get(name, values), random, sign)
                    for name, values in given.items()
                }
                if (moved := cpu.run(perturbed)[tensor]).shape != expected.shape:
                    return np.full(expected.shape, np.inf)
                spread = np.maximum(spread, compare.errors(moved, expected))
        return spread

    def _is_garbage(self, tensor: str) -> bool:
        actual, reference = self._actual[tensor], self._reference[tensor]
        if reference.dtype.kind != "f":
            return False
        lost = np.isfinite(reference).all() and not np.isfinite(actual).all()
        return bool(lost) or compare.magnitude(actual) > _RUNAWAY * max(
            compare.magnitude(reference), 1
        )

    def _restore_tiny_inputs(self, subgraph: Subgraph) -> Tensors:
        """Its inputs that hold values too small for float16, with those put back."""
        restored = {}
        for name in subgraph.inputs:
            actual, reference = self._actual[name], self._reference[name]
            if reference.dtype.kind == "f" and reference.shape == actual.shape:
                tiny = (np.abs(reference) < compare.TINY) & (np.abs(actual) < compare.TINY)
                if (tiny & (reference != actual)).any():
                    restored[name] = np.where(tiny, reference, actual)
        return restored

    def _centred(self, tensor: str, values: Array) -> Array:
        zero = zero_point_of(self._graph, tensor)
        return values if zero is None else np.asarray(values.astype(np.float64) - zero)
