"""Judges nodes one by one: the CPU is given the very inputs that the backend's node had.

So rounding that came from earlier nodes, and whatever a node makes of it, is never held against it.
"""

from typing import NamedTuple

import numpy as np

from ..graph.anatomy import QUANTIZING, Anatomy, Piece
from ..graph.cpu import Array, CpuError, CpuModel, Tensors
from . import compare
from .outputs import DISCONTINUOUS, RANDOM_OPS

# Far out on their flat side these are good to a small distance, and not to a share of the result.
_FLATTENING, _LEAST_PEAK = {"Gelu", "HardSigmoid", "HardSwish", "Mish", "Sigmoid", "Softplus"}, 0.05
# Their constants are settings, which the backend does not round.
_SET_EXACTLY = {*QUANTIZING, "Range", "Resize", "Upsample"}
_STEPS = 3  # that a quantized result may be off by
# Times the tolerance, for 16-bit codes: a MatMul of two activations is 1% off in a sound model.
_WIDE_CODES = 2
_SHAKES = 4
_RUNAWAY = 8


class Verdict(NamedTuple):
    error: float  # as a share of the tensor's peak
    wrong: bool
    vanished: tuple[str, ...] = ()  # inputs with values that became zero, which is what did it


class Judge:
    """`truth` has the CPU's values of the inputs and the tapped tensors, `seen` the backend's."""

    def __init__(self, anatomy: Anatomy, truth: Tensors, seen: Tensors) -> None:
        self._anatomy, self._truth = anatomy, truth
        self._seen = {name: truth[name] for name in anatomy.inputs} | seen
        # A tensor out of range is judged by what is made of it, since a mask does no harm.
        self._given = {name for name in seen if not compare.is_out_of_range(truth[name])}

    def piece(self, tensor: str) -> Piece:
        return self._anatomy.piece([tensor], self._given)

    def drift(self, tensor: str) -> float:
        """Its error with all that came before."""
        pair = self._seen[tensor], self._truth[tensor]
        return compare.relative_error(*(self._centred(tensor, one) for one in pair))

    def is_close(self, tensor: str) -> bool:
        return compare.is_close(self._seen[tensor], self._truth[tensor])

    def verdict(self, tensor: str) -> Verdict | None:
        """None if it cannot be judged: it is random, or what it was given is already garbage."""
        anatomy, piece = self._anatomy, self.piece(tensor)
        kinds = {node.op_type for node in piece.nodes}
        if not piece.nodes or kinds & RANDOM_OPS or any(map(self._ran_away, piece.inputs)):
            return None
        settings = {
            name for node in piece.nodes if node.op_type in _SET_EXACTLY for name in node.input
        }
        given = {name: self._seen[name] for name in piece.inputs}
        weights = {name: anatomy.weight(name) for name in piece.weights if name not in settings}
        given |= {name: weight for name, weight in weights.items() if weight.dtype.kind == "f"}
        try:
            cpu = CpuModel(anatomy.model(piece, given, {tensor: None}), anatomy.folder)
            verdict = self._on(cpu, tensor, given, piece)
            restored = {} if kinds & DISCONTINUOUS else self._unvanished(piece)
            if restored and verdict and not verdict.wrong:
                again = self._on(cpu, tensor, given | restored, piece)
                if again and again.wrong:
                    return again._replace(vanished=tuple(restored))
            return verdict
        except CpuError:
            return None

    def _on(self, cpu: CpuModel, tensor: str, given: Tensors, piece: Piece) -> Verdict | None:
        expected, actual = cpu.run(given)[tensor], self._seen[tensor]
        if compare.reach(expected) > compare.FLOAT16_MAX >= compare.reach(self._truth[tensor]):
            return Verdict(0.0, False)  # only an earlier error took it there
        stepped = self._anatomy.zero_point(tensor) is not None
        centred = [self._centred(tensor, one) for one in (actual, expected)]
        errors, allowed = compare.errors(*centred), compare.allowance(centred[1])
        if stepped:
            allowed = max(allowed * (_WIDE_CODES if expected.itemsize > 1 else 1), _STEPS)
        elif self._anatomy.chief(piece).op_type in _FLATTENING:
            allowed = max(allowed, compare.TOLERANCE * _LEAST_PEAK)
        wrong = errors > allowed
        if wrong.any() and wrong.shape == expected.shape:
            spread = self._spread(cpu, tensor, given, expected)
            is_smooth = stepped or expected.dtype.kind == "f"
            wrong = errors > allowed + 2 * spread if is_smooth else wrong & (spread == 0)
        return Verdict(compare.relative_error(*centred), bool(wrong.any()))

    def _spread(self, cpu: CpuModel, tensor: str, given: Tensors, expected: Array) -> Array:
        """How far each result moves when what has been rounded is rounded another way.

        That is far where terms cancel, and at ties and steps that only rounding has made.
        """
        spread = np.zeros(expected.shape)
        for seed in range(_SHAKES):
            for sign in (1, -1):
                random = np.random.default_rng(seed)
                shaken = {
                    name: compare.shaken(values, self._truth.get(name, values), random, sign)
                    for name, values in given.items()
                }
                if (moved := cpu.run(shaken)[tensor]).shape != expected.shape:
                    return np.full(expected.shape, np.inf)
                spread = np.maximum(spread, compare.errors(moved, expected))
        return spread

    def _ran_away(self, tensor: str) -> bool:
        seen, truth = self._seen[tensor], self._truth[tensor]
        if truth.dtype.kind != "f":
            return False
        lost = np.isfinite(truth).all() and not np.isfinite(seen).all()
        return bool(lost) or compare.reach(seen) > _RUNAWAY * max(compare.reach(truth), 1)

    def _unvanished(self, piece: Piece) -> Tensors:
        """Its inputs that hold values too small for float16, with those put back."""
        restored = {}
        for name in piece.inputs:
            seen, truth = self._seen[name], self._truth[name]
            if truth.dtype.kind == "f" and truth.shape == seen.shape:
                faint = (np.abs(truth) < compare.FAINT) & (np.abs(seen) < compare.FAINT)
                if (faint & (truth != seen)).any():
                    restored[name] = np.where(faint, truth, seen)
        return restored

    def _centred(self, tensor: str, values: Array) -> Array:
        zero = self._anatomy.zero_point(tensor)
        return values if zero is None else np.asarray(values.astype(np.float64) - zero)
