"""Finds the nodes that make a model's outputs wrong.

One compile, with every tensor *tapped* as an output, lets each node be judged. A model whose
tensors would not fit in memory is tapped a stretch at a time. A crash leaves no outputs, and
tapping can hide a fault. Those are found by halving the model, a compile a time.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import onnx

from ..._formats.onnx.names import users_name
from ..._model.agreement import Agreement, compare_outputs
from ..._model.report import LayerAccuracy
from ..._subprocess.journal import Failure, Journal
from ..graph.anatomy import Anatomy, Extent, Piece
from ..graph.cpu import CpuError, Tensors
from ..graph.tensors import users_op_type
from . import causes, compare
from .causes import Causes, Fault
from .judge import Judge
from .outputs import DISCONTINUOUS, decisions, output_rules
from .rounding import Rounding, magnified

T = TypeVar("T")

#: Compiles and runs a model, in steps with that key.
Probe = Callable[[object, onnx.ModelProto, Tensors], Tensors | Failure]

#: The most values to tap at once. A search holds each about four times, which is 2 GiB of float32.
MOST_VALUES = 2**27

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
    """`key` tells its steps from those of other searches. `extents` are those of these inputs."""

    def __init__(
        self,
        journal: Journal,
        key: object,
        anatomy: Anatomy,
        probe: Probe,
        inputs: Tensors,
        extents: Mapping[str, Extent],
    ) -> None:
        self._journal, self._key, self._anatomy, self._probe = journal, key, anatomy, probe
        self._inputs, self._extents = inputs, extents
        self._taps: dict[str, None] = {}
        self._decisions = decisions(anatomy, extents)
        self._rules = output_rules(anatomy, extents)
        #: Each tapped tensor's error, with all that came before it.
        self._drifts: dict[str, float] = {}
        #: What the backend gave for the outputs, the decisions, and the floats behind those.
        self._kept: Tensors = {}
        self._tapped_error = 0.0

    def survey(self) -> bool:
        """Learn which tensors can be tapped, if the CPU can tell."""
        self._taps = dict.fromkeys(taps_of(self._journal, self._anatomy) or ())
        return bool(self._taps)

    def crash(self, failure: Failure) -> Findings:
        """Blame the node that ends the shortest start of the model that fails."""
        taps, failures = list(self._taps), {len(self._taps): failure}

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
        faults: list[Fault] = []
        layers: list[LayerAccuracy] = []
        held: list[str] = []
        judged = True
        for stretch in self._stretches():
            found = self._tapped(stretch, held, every_layer)
            if not isinstance(found, Failure):
                faults += found.faults
                layers += found.layers
                judged &= found.judged
            elif found.kind == "crash" and error > PAST_ROUNDING:
                return self.crash(found)  # reading stray memory gives garbage once, and then this
            else:
                judged = False
        findings = Findings(faults, layers, judged=judged)
        if faults:
            return findings
        least = 2 * compare.TOLERANCE if judged else PAST_ROUNDING
        if error > max(_APART * max(noise, self._tapped_error), least):
            return self._hidden(held)._replace(layers=layers, judged=judged)
        excuse = Rounding(self._anatomy, self._drifts).explanation() if judged else ""
        return findings._replace(excuse=excuse)

    def still_wrong(self, agreement: Agreement) -> list[str]:
        """The tensors that do not agree, once `error` has found no node at fault.

        An index, a threshold or a length is judged by the floats that it comes from. So the CPU
        runs again with the backend's decisions, and those floats and the outputs must then agree.
        """
        anatomy, kept = self._anatomy, self._kept
        open_ = [name for name in agreement.undecided if self._rules[name].kind == "decided"]
        taken = {name: kept[name] for name in self._decisions if name in kept}
        if not open_ or not taken:
            return [*agreement.wrong, *open_]
        made = {name for node in anatomy.piece(open_).nodes for name in node.output}
        floats = [one for name in taken if name in made for one in self._decisions[name]]
        names = [name for name in dict.fromkeys([*open_, *floats]) if name in kept.keys() - taken]
        if not names:
            return list(agreement.wrong)
        expected = self._values(("decided", names), names, self._inputs | taken)
        if isinstance(expected, Failure):
            return [*agreement.wrong, *open_]
        rules = {name: rule._replace(kind="value") for name, rule in self._rules.items()}
        return [*agreement.wrong, *compare_outputs(kept, expected, rules, self._inputs).wrong]

    def rounding(self, wrong: Sequence[str], host: Collection[str]) -> list[Fault]:
        """The nodes whose rounding puts the `wrong` tensors off."""
        return Rounding(self._anatomy, self._drifts).faults(wrong, host)

    def _stretches(self) -> Iterator[list[str]]:
        stretch: list[str] = []
        values = 0
        for name in self._taps:
            size = math.prod(self._extents[name].shape) if name in self._extents else 0
            if stretch and values + size > MOST_VALUES:
                yield stretch
                stretch, values = [], 0
            stretch.append(name)
            values += size
        yield stretch

    def _tapped(self, stretch: list[str], held: list[str], every_layer: bool) -> Findings | Failure:
        """Judge the nodes that give these tensors. `held` gains those that float16 can hold."""
        anatomy = self._anatomy
        read = {name for one in stretch for name in self._piece(one).inputs}.union(stretch)
        values = self._values(("truth", stretch), [name for name in self._taps if name in read])
        if isinstance(values, Failure):
            return values._replace(kind="untried")
        tapped = [
            name
            for name, one in values.items()
            if name in anatomy.outputs or not compare.is_out_of_range(one)
        ]
        held += [name for name in stretch if name in tapped]
        if not tapped:
            return Findings()
        seen = self._run(tapped, "Compiling it with every layer as an output")
        if isinstance(seen, Failure):
            return seen
        truth = self._inputs | values
        self._journal.say("Comparing each layer with the CPU")
        found = self._journal.step(
            (self._key, "judge", stretch), lambda _: self._judged(stretch, truth, seen, every_layer)
        )
        if isinstance(found, Failure):
            return Findings(judged=False)
        if not found.faults:
            self._remember(stretch, truth, seen)
        return found

    def _remember(self, stretch: Sequence[str], truth: Tensors, seen: Tensors) -> None:
        judge, outputs = Judge(self._anatomy, truth, seen), self._anatomy.outputs
        self._drifts |= {name: judge.drift(name) for name in stretch if name in seen}
        behind = (name for floats in self._decisions.values() for name in floats)
        self._kept |= {n: seen[n] for n in (*outputs, *self._decisions, *behind) if n in seen}
        expected = {name: truth[name] for name in outputs if name in seen}
        error = compare_outputs(seen, expected, self._rules, self._inputs).error
        self._tapped_error = max(self._tapped_error, error)

    def _judged(
        self, stretch: Sequence[str], truth: Tensors, seen: Tensors, every_layer: bool
    ) -> Findings:
        judge, why = Judge(self._anatomy, truth, seen), Causes(self._anatomy, truth)
        faults: list[Fault] = []
        layers = []
        for name in (name for name in stretch if name in seen):
            is_close = judge.is_close(name)
            verdict = judge.verdict(name) if every_layer or not is_close else None
            if verdict and verdict.wrong and not is_close:
                faults += why.of(judge.piece(name), verdict)
            if every_layer and (piece := self._piece(name)).nodes:
                node, own = self._anatomy.chief(piece), verdict.error if verdict else None
                layers += [
                    LayerAccuracy(
                        users_name(node.name), users_op_type(node), judge.drift(name), own
                    )
                ]
        return Findings(faults, layers)

    def _hidden(self, taps: Sequence[str]) -> Findings:
        """Blame the node that ends the shortest start which is much worse when not tapped."""
        errors: dict[int, float] = {}

        def fails(count: int) -> bool:
            ends = self._ends(taps[:count])
            seen = self._run(ends, f"Looking for the error in its first {count} layers")
            truth = self._values(("ends", ends), ends)
            if isinstance(seen, Failure) or isinstance(truth, Failure):
                return False
            judge = Judge(self._anatomy, self._inputs | truth, seen)
            for name in (name for name in ends if name in seen):
                least = _APART * self._drifts[name] if name in self._drifts else PAST_ROUNDING
                if (drift := judge.drift(name)) > max(least, compare.TOLERANCE):
                    errors[count] = drift
            return count in errors

        count = 1 + bisect_left(range(1, len(taps) + 1), True, key=fails)
        if count not in errors:
            return Findings()
        piece = self._piece(taps[count - 1])
        if any(node.op_type in DISCONTINUOUS for node in self._anatomy.working(piece)):
            return Findings(excuse=magnified(self._anatomy, piece))
        piece = self._anatomy.piece([taps[count - 1]], taps)  # with what is out of range
        return Findings([causes.differing(self._anatomy, piece, errors[count], alone=False)])

    def _piece(self, tensor: str) -> Piece:
        return self._anatomy.piece([tensor], self._taps)

    def _ends(self, taps: Sequence[str]) -> list[str]:
        """Those that no other is made from, so that the rest compile as in the whole model."""
        read = {name for node in self._anatomy.piece(taps).nodes for name in node.input}
        return [name for name in taps if name not in read or name in self._anatomy.outputs]

    def _values(
        self, key: object, names: Sequence[str], given: Tensors | None = None
    ) -> Tensors | Failure:
        """What the CPU gives for these tensors."""
        return on_cpu(
            self._journal,
            (self._key, key),
            lambda _: self._anatomy.values(names, given or self._inputs),
        )

    def _run(self, outputs: Sequence[str], doing: str) -> Tensors | Failure:
        self._journal.say(doing)
        piece = self._anatomy.piece(outputs)
        inputs = {name: self._inputs[name] for name in piece.inputs}
        model = self._anatomy.model(piece, inputs, dict.fromkeys(outputs))
        return self._probe((self._key, outputs), model, inputs)


def taps_of(journal: Journal, anatomy: Anatomy) -> list[str] | None:
    """The tensors that can be tapped, or None if the CPU cannot tell."""
    taps = on_cpu(journal, "taps", anatomy.taps)
    return None if isinstance(taps, Failure) else taps


def on_cpu(journal: Journal, key: object, work: Callable[[Path], T]) -> T | Failure:
    """A step that the CPU may be unable to do."""

    def tried(folder: Path) -> T | Failure:
        try:
            return work(folder)
        except CpuError as error:
            return Failure("untried", str(error))

    return journal.step(key, tried)
