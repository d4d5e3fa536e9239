"""Compares layers one by one, giving the CPU the same inputs that the backend's layer had.

A layer is therefore never blamed for rounding errors from earlier layers, or for magnifying them.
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

# Where these ops are nearly zero, their error is small in absolute terms but not in relative ones.
_FLATTENING, _LEAST_PEAK = {"Gelu", "HardSigmoid", "HardSwish", "Mish", "Sigmoid", "Softplus"}, 0.05
# The constants of these ops are settings, which the backend does not round.
_SET_EXACTLY = {*QUANTIZING, "Range", "Resize", "Upsample"}
_STEPS = 3  # how many quantization steps a result may be off by
# 16-bit results get this many times the tolerance: a correct MatMul of two activations is 1% off.
_WIDE_CODES = 2
_PERTURBATIONS = 4
_RUNAWAY = 8  # a tensor this many times as large as the CPU's is garbage


class LayerResult(NamedTuple):
    """How a layer's result on the backend compared with the CPU's, when both had the same inputs.

    A layer is one op, or several that the backend fuses. `error` is a share of the result's peak,
    and `wrong` says that it is more than rounding explains. `flushed` names any inputs whose tiny
    values float16 turned to zero, if that caused the error.
    """

    error: float
    wrong: bool
    flushed: tuple[str, ...] = ()


class NodeComparison:
    """Compares a model's layers on the backend with the CPU, one at a time.

    A layer is one op, or several that the backend fuses. It is made from the model's `graph` and
    two sets of tensors by name. `reference` has the model's inputs and each layer's result on the
    CPU, and `actual` has each layer's result on the backend.
    """

    def __init__(self, graph: ModelGraph, reference: Tensors, actual: Tensors) -> None:
        self._graph, self._reference = graph, reference
        self._actual = {name: reference[name] for name in graph.inputs} | actual
        # A tensor out of range may be a harmless mask, so only the results made from it count.
        self._given = {name for name in actual if not compare.is_out_of_range(reference[name])}

    def subgraph(self, tensor: str) -> Subgraph:
        """The nodes that compute `tensor` from the nearest tensors that the backend returned.

        They are one op or a few fused ones. A tensor outside float16's range is not taken as an
        input, so the nodes that compute it are included too.
        """
        return self._graph.subgraph([tensor], self._given)

    def total_error(self, tensor: str) -> float:
        """How far the backend's value of `tensor` is from the CPU's, as a share of its peak.

        This includes the error that earlier layers passed on to it.
        """
        pair = self._actual[tensor], self._reference[tensor]
        return compare.relative_error(*(self._centred(tensor, one) for one in pair))

    def is_close(self, tensor: str) -> bool:
        return compare.is_close(self._actual[tensor], self._reference[tensor])

    def verdict(self, tensor: str) -> LayerResult | None:
        """Judge whether the backend was right in the op, or the fused ops, that compute `tensor`.

        Those nodes run on the CPU with the inputs that they had on the backend. Returns the
        relative error between the two results, and whether it is more than rounding explains. If it
        is not, but float16 had lost tiny values in those inputs, the CPU runs again with them put
        back. If that run disagrees, its result is returned, and names those inputs.

        Returns None if it cannot be judged: no node computes `tensor`, the nodes are random, their
        inputs are already far off, or the CPU cannot run them.
        """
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
    ) -> LayerResult:
        """Run one op or a few fused ones on the CPU, and compare the result with the backend's.

        `subgraph` has those nodes, and `tensor` names their result. `cpu` is a session of just
        those nodes, and `given` has the inputs for the run. Returns the relative error, and whether
        it is more than rounding explains. If this run overflows float16 and the CPU's run of the
        whole model did not, an earlier error is to blame, so the result is an error of 0 that is
        not wrong.
        """
        expected, actual = cpu.run(given)[tensor], self._actual[tensor]
        largest, on_cpu = map(compare.magnitude, (expected, self._reference[tensor]))
        if largest > compare.FLOAT16_MAX >= on_cpu:
            return LayerResult(0.0, False)  # an earlier error caused this overflow
        stepped = zero_point_of(self._graph, tensor) is not None
        centred = [self._centred(tensor, one) for one in (actual, expected)]
        errors, allowed = compare.errors(*centred), compare.allowance(centred[1])
        if stepped:
            allowed = max(allowed * (_WIDE_CODES if expected.itemsize > 1 else 1), _STEPS)
        elif main_node(self._graph, subgraph).op_type in _FLATTENING:
            allowed = max(allowed, compare.TOLERANCE * _LEAST_PEAK)
        wrong = errors > allowed
        if wrong.any() and wrong.shape == expected.shape:
            spread = self._spread(cpu, tensor, given, expected)
            is_smooth = stepped or expected.dtype.kind == "f"
            wrong = errors > allowed + 2 * spread if is_smooth else wrong & (spread == 0)
        return LayerResult(compare.relative_error(*centred), bool(wrong.any()))

    def _spread(self, cpu: CpuModel, tensor: str, given: Tensors, expected: Array) -> Array:
        """How far each element of `tensor` moves when the inputs of its op round differently.

        `cpu` runs just that op, or the fused ops, and gave `expected` for the inputs `given`. It
        runs several more times with those inputs moved at random by a float16 step, and each
        element's largest absolute change is returned. An element moves far where terms cancel, and
        where rounding has created a tie or crossed a threshold. If the result's shape changes, all
        the changes are infinite.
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
        """Whether the backend's value of a float tensor is too far off to judge later layers by.

        It is if its peak is over 8, and over 8 times the CPU's. It also is if it has a NaN or an
        infinity, and the CPU's has none. For a tensor of any other type the answer is False.
        """
        actual, reference = self._actual[tensor], self._reference[tensor]
        if reference.dtype.kind != "f":
            return False
        lost = np.isfinite(reference).all() and not np.isfinite(actual).all()
        limit = _RUNAWAY * max(compare.magnitude(reference), 1)
        return bool(lost) or compare.magnitude(actual) > limit

    def _restore_tiny_inputs(self, subgraph: Subgraph) -> Tensors:
        """Find the inputs of the layer `subgraph` in which float16 lost tiny values.

        Returns each by name, as the backend had it but with the CPU's tiny values put back.
        """
        restored = {}
        for name in subgraph.inputs:
            actual, reference = self._actual[name], self._reference[name]
            if reference.dtype.kind == "f" and reference.shape == actual.shape:
                tiny = (np.abs(reference) < compare.TINY) & (np.abs(actual) < compare.TINY)
                if (tiny & (reference != actual)).any():
                    restored[name] = np.where(tiny, reference, actual)
        return restored

    def _centred(self, tensor: str, values: Array) -> Array:
        """Return `values` minus the zero point of the tensor named `tensor`.

        They are unchanged unless that tensor holds quantized integers.
        """
        zero = zero_point_of(self._graph, tensor)
        return values if zero is None else np.asarray(values.astype(np.float64) - zero)
