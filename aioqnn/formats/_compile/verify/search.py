"""Finds the nodes that make a model's outputs wrong.

One compile, with every tensor *tapped* as an output, lets each node be judged. A crash leaves no
outputs, and tapping can hide a fault. Those are found by halving the model, a compile a time.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx

from ..._model.report import LayerAccuracy, share
from ..._onnx.cpu import CpuError, Tensors
from ..._onnx.names import users_name
from . import causes, compare
from .anatomy import Anatomy, Piece
from .causes import Causes, Fault
from .journal import Failure, Journal
from .judge import DISCONTINUOUS, Judge

#: Compiles and runs a model, in steps with that key.
Probe = Callable[[object, onnx.ModelProto, Tensors], Tensors | Failure]

# Rounding differs from one compile to the next, but not by these factors and shares.
_APART, PAST_ROUNDING = 3, 0.05


class Findings(NamedTuple):
    faults: Sequence[Fault] = ()
    layers: Sequence[LayerAccuracy] = ()
    #: Why the outputs are off, if no node is at fault. Empty if that is not known.
    excuse: str = ""
    #: Whether each node was compared with the CPU.
    judged: bool = True


class Search:
    """`key` tells its steps from those of other searches."""

    def __init__(
        self, journal: Journal, key: object, anatomy: Anatomy, probe: Probe, inputs: Tensors
    ) -> None:
        self._journal, self._key, self._anatomy, self._probe = journal, key, anatomy, probe
        self._inputs, self._truth = inputs, dict(inputs)
        self._taps: list[str] = []

    def survey(self) -> bool:
        """Learn the tensors and their true values, if the CPU can give them."""

        def work(folder: Path) -> Tensors | Failure:
            try:
                return self._anatomy.values(self._anatomy.taps(folder), self._inputs)
            except CpuError as error:
                return Failure("untried", str(error))

        if not isinstance(values := self._journal.step((self._key, "survey"), work), Failure):
            self._truth |= values
            self._taps = [name for name in values if name not in self._inputs]
        return bool(self._taps)

    def crash(self, failure: Failure) -> Findings:
        """Blame the node that ends the shortest start of the model that fails."""
        taps, failures = self._taps, {len(self._taps): failure}

        def fails(count: int) -> bool:
            result = self._run(
                self._ends(taps[:count]), f"Looking for the crash in its first {count} layers"
            )
            if isinstance(result, Failure) and result.kind != "untried":
                failures[count] = result
            return count in failures

        count = 1 + bisect_left(range(1, len(taps)), True, key=fails)
        piece = self._piece(taps[count - 1])
        return Findings([causes.failing(self._anatomy, piece, failures[count])])

    def error(self, error: float, noise: float, *, every_layer: bool) -> Findings:
        """Explain outputs that are off by `error`, of which `noise` is the model's own doing."""
        outputs = self._anatomy.outputs
        held = [name for name in self._taps if not compare.is_out_of_range(self._truth[name])]
        tapped = list(dict.fromkeys([*held, *(name for name in self._taps if name in outputs)]))
        seen = self._run(tapped, "Compiling it with every layer as an output")
        if isinstance(seen, Failure):
            if seen.kind == "crash" and error > PAST_ROUNDING:
                return self.crash(seen)  # reading stray memory gives garbage once, and then this
            findings = Findings(judged=False)
        else:
            self._journal.say("Comparing each layer with the CPU")
            judged = self._journal.step(
                (self._key, "judge"), lambda _: self._judged(seen, every_layer)
            )
            findings = Findings(judged=False) if isinstance(judged, Failure) else judged
        if findings.faults:
            return findings
        drifts = self._drifts(seen) if findings.judged and not isinstance(seen, Failure) else {}
        explained = max([noise, *(drifts.get(name, 0) for name in outputs)])
        if error > max(_APART * explained, 2 * compare.TOLERANCE if drifts else PAST_ROUNDING):
            hidden = self._hidden(tapped, drifts)
            return hidden._replace(layers=findings.layers, judged=findings.judged)
        return findings._replace(excuse=self._rounding(drifts) if findings.judged else "")

    def _judged(self, seen: Tensors, every_layer: bool) -> Findings:
        judge, why = Judge(self._anatomy, self._truth, seen), Causes(self._anatomy, self._truth)
        faults: list[Fault] = []
        layers = []
        for name in (name for name in self._taps if name in seen):
            is_close = judge.is_close(name)
            verdict = judge.verdict(name) if every_layer or not is_close else None
            if verdict and verdict.wrong and not is_close:
                faults += why.of(judge.piece(name), verdict)
            if every_layer and (piece := self._piece(name)).nodes:
                node, own = self._anatomy.chief(piece), verdict.error if verdict else None
                layers += [
                    LayerAccuracy(users_name(node.name), node.op_type, judge.drift(name), own)
                ]
        return Findings(faults, layers)

    def _hidden(self, taps: Sequence[str], drifts: dict[str, float]) -> Findings:
        """Blame the node that ends the shortest start which is much worse when not tapped."""
        errors: dict[int, float] = {}

        def fails(count: int) -> bool:
            result = self._run(
                self._ends(taps[:count]), f"Looking for the error in its first {count} layers"
            )
            found = {} if isinstance(result, Failure) else self._drifts(result)
            for name, drift in found.items():
                least = _APART * drifts[name] if name in drifts else PAST_ROUNDING
                if drift > max(least, compare.TOLERANCE):
                    errors[count] = drift
            return count in errors

        count = 1 + bisect_left(range(1, len(taps) + 1), True, key=fails)
        if count not in errors:
            return Findings()
        piece = self._piece(taps[count - 1])
        if any(node.op_type in DISCONTINUOUS for node in self._anatomy.working(piece)):
            return Findings(excuse=self._amplified(piece))
        piece = self._anatomy.piece([taps[count - 1]], taps)  # with what is out of range
        return Findings([causes.differing(self._anatomy, piece, errors[count], alone=False)])

    def _rounding(self, drifts: dict[str, float]) -> str:
        """Name the node where the error leaps, if there is one."""
        for name, drift in drifts.items():
            piece = self._piece(name)
            before = max((drifts.get(one, 0) for one in piece.inputs), default=0)
            if piece.nodes and drift > max(compare.TOLERANCE, 10 * before):
                return f"{self._amplified(piece)}, from {share(before)} to {share(drift)}"
        return "that is rounding, spread over the model"

    def _amplified(self, piece: Piece) -> str:
        node = self._anatomy.chief(piece)
        return f'that is rounding, which {node.op_type} "{users_name(node.name)}" magnifies'

    def _drifts(self, seen: Tensors) -> dict[str, float]:
        judge = Judge(self._anatomy, self._truth, seen)
        return {name: judge.drift(name) for name in self._taps if name in seen}

    def _piece(self, tensor: str) -> Piece:
        return self._anatomy.piece([tensor], self._truth)

    def _ends(self, taps: Sequence[str]) -> list[str]:
        """Those that no other is made from, so that the rest compile as in the whole model."""
        read = {name for node in self._anatomy.piece(taps).nodes for name in node.input}
        return [name for name in taps if name not in read or name in self._anatomy.outputs]

    def _run(self, outputs: Sequence[str], doing: str) -> Tensors | Failure:
        self._journal.say(doing)
        piece = self._anatomy.piece(outputs)
        inputs = {name: self._inputs[name] for name in piece.inputs}
        model = self._anatomy.model(piece, inputs, dict.fromkeys(outputs))
        return self._probe((self._key, outputs), model, inputs)
