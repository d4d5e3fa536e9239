"""Computes the reference: the original model's outputs on the CPU, for given or sample inputs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from ..._model.arrays import Tensors
from ..._subprocess.journal import Failure
from ...errors import InputError
from ..graph.cpu import CpuError, CpuModel
from ..graph.ops import is_product, multiplications
from ..graph.samples import Sampler, with_zeros
from . import compare

# On inputs of zeros, outputs smaller than this are rounding noise, and not worth comparing.
_SMALLEST_ANSWER = 1e-3
# What making one element costs the emulator, in multiplications.
_PER_ELEMENT = 10
# Real inputs are easily this many times the size of a sample.
_HEADROOM = 4
_NO_TENSORS = ("Sequence", "SplitToSequence", "Optional", "Identity", "If", "Loop", "ZipMap")
_SHAPE = "/aioqnn/shape"


#: A set of inputs, and the outputs that the CPU gives for it.
Run = tuple[Tensors, Tensors]
Reference = list[Run]


class ReferenceModel:
    """The model as its user wrote it, run on the CPU.

    Its outputs are what the backend's are compared with. It is made from the ONNX model `proto`,
    and the `folder` that holds its external weights.
    """

    def __init__(self, proto: onnx.ModelProto, folder: Path) -> None:
        self._proto, self._folder = proto, folder
        self._cpu: CpuModel | None = None
        self._nodes = [
            node
            for node in proto.graph.node
            if node.output[0] and not node.op_type.startswith((*_NO_TENSORS, "Constant"))
        ]

    def _model(self) -> CpuModel:
        """The model's session on the CPU, which is opened on first use.

        It has extra outputs that give the shapes of inner tensors, from which the cost of a run is
        estimated. If the CPU cannot load it with those, it is opened without them, and `CpuError`
        is raised if that fails too.
        """
        if self._cpu is None:
            names = {node.output[0] for node in self._nodes}
            names |= {name for node in self._nodes if is_product(node) for name in node.input[:2]}
            added = onnx.ModelProto()
            for name in sorted(names):
                added.graph.node.append(helper.make_node("Shape", [name], [name + _SHAPE]))
                added.graph.output.add(name=name + _SHAPE)
            # Protobuf merges serialized messages that are concatenated.
            data = self._proto.SerializeToString()
            try:
                self._cpu = CpuModel(data + added.SerializeToString(), self._folder)
            except CpuError:  # Shape does not take every type
                self._cpu, self._nodes = CpuModel(data, self._folder), []
        return self._cpu

    def answers(
        self, label: str, given: Sequence[Tensors], most_operations: int | None = None
    ) -> Reference | Failure:
        """Run the model on the CPU, and return each set of inputs paired with its outputs.

        It uses the `given` inputs, or makes a few samples if there are none. The emulator is slow,
        so `most_operations`, if given, limits the samples to as many as take that many
        multiplications in all. There is always at least one. Returns a `Failure` if the CPU cannot
        load the model or run any sample. If it cannot run the `given` inputs, `InputError` names
        the model as `label`.
        """
        try:
            cpu = self._model()
            pairs = [] if given else self._sampled(cpu, most_operations)
        except CpuError as error:
            return Failure("untried", str(error))
        try:
            pairs += [(inputs, cpu.run(inputs)) for inputs in given]
        except CpuError as error:
            raise InputError(
                f"ONNX Runtime's CPU cannot run {label} on the inputs to check it with: {error}. "
                "Give inputs that are valid for the model."
            ) from None
        return [(inputs, _without_shapes(outputs)) for inputs, outputs in pairs]

    def _sampled(self, cpu: CpuModel, most_operations: int | None) -> Reference:
        sampler = Sampler(self._proto)
        samples = sampler.valid(cpu, most=3)
        first = next(samples)
        count = None
        if most_operations is not None:
            count = max(most_operations // max(self._operations(first[1]), 1), 1)
        return list(islice(_more_samples(cpu, sampler, chain([first], samples)), count))

    def _operations(self, outputs: Tensors) -> int:
        """Estimate what one run of the model costs the emulator, in multiplications.

        `outputs` are those of a run on the CPU, including the extra ones that give the shapes of
        inner tensors.
        """

        def shape(name: str) -> list[int]:
            return [int(size) for size in outputs[name + _SHAPE]] or [1]

        total = 0 if self._nodes else sum(math.prod(w.dims) for w in self._proto.graph.initializer)
        for node in self._nodes:
            size = math.prod(shape(node.output[0]))
            total += size * _PER_ELEMENT
            total += multiplications(node, shape, size) if is_product(node) else 0
        return total

    def sensitivity(self, inputs: Tensors, outputs: Tensors) -> tuple[bool, float]:
        """Measure how stable the model is on the CPU, where `inputs` gave `outputs`.

        Returns whether a second run gives other outputs, so that the model is random. Floats must
        differ by over 1% of their peak for that. With it comes how far the outputs move, as a share
        of their peak, when the inputs change by float16's rounding error. That share is infinite
        for a random model, or if the CPU cannot run the changed inputs. Otherwise it is 0 if no
        input is a float.
        """
        cpu, random = self._model(), np.random.default_rng(0)
        again = cpu.run(inputs)
        if not all(compare.is_close(again[name], one) for name, one in outputs.items()):
            return True, math.inf
        if not any(one.dtype.kind == "f" for one in inputs.values()):
            return False, 0.0
        try:
            moved = cpu.run(
                {name: compare.perturbed(one, one, random) for name, one in inputs.items()}
            )
        except CpuError:
            return False, math.inf
        return False, max(compare.relative_error(moved[name], one) for name, one in outputs.items())


def _more_samples(cpu: CpuModel, sampler: Sampler, samples: Iterable[Run]) -> Iterator[Run]:
    """Yield pairs of sample inputs and their outputs: first `samples`, and then some extreme ones.

    `sampler` makes inputs, and `cpu` runs the model on them. The extremes are inputs large enough
    to overflow float16, zeros, and pixel values up to 255. Each is yielded only if it suits the
    model, and is run only when it is asked for.
    """
    pairs = []
    for pair in samples:
        pairs.append(pair)
        yield pair
    yield from _overflowing_sample(cpu, pairs)
    if not (zeros := with_zeros(pairs[0][0])):
        return
    if (outputs := _finite_outputs(cpu, zeros)) and not any(
        0 < compare.magnitude(one) < _SMALLEST_ANSWER for one in outputs.values()
    ):
        yield zeros, outputs
    # A model that makes large inputs into ordinary outputs was probably meant for them.
    if outputs := _finite_outputs(cpu, large_inputs := sampler.sample("pixels")):
        usual_peak, large_peak = (
            max(map(compare.magnitude, _without_shapes(one).values()), default=0)
            for one in (pairs[0][1], outputs)
        )
        if 30 * usual_peak < large_peak < 100:
            yield large_inputs, outputs


def _finite_outputs(cpu: CpuModel, inputs: Tensors) -> Tensors | None:
    try:
        outputs = cpu.run(inputs)
    except CpuError:
        return None
    return outputs if all(np.isfinite(one).all() for one in outputs.values()) else None


def _overflowing_sample(cpu: CpuModel, pairs: Reference) -> Reference:
    """Try to overflow float16 with a sample that is four times as large as an earlier one.

    `pairs` has the earlier inputs, each with its outputs. The one with the largest outputs is
    scaled up and run on `cpu`, but only if those outputs are over a quarter of float16's limit and
    do not overflow already. Returns a list of that one sample with its outputs if an output then
    overflows, and otherwise an empty list.
    """

    def peak(outputs: Tensors) -> float:
        reals = (one for one in outputs.values() if one.dtype.kind == "f")
        return max(map(compare.peak, reals), default=0)

    inputs, outputs = max(pairs, key=lambda pair: peak(pair[1]))
    if not compare.FLOAT16_MAX / _HEADROOM < peak(outputs) <= compare.FLOAT16_MAX:
        return []
    larger = {
        name: np.asarray(one * _HEADROOM, one.dtype) if one.dtype.kind == "f" else one
        for name, one in inputs.items()
    }
    try:
        outputs = cpu.run(larger)
    except CpuError:
        return []
    return [(larger, outputs)] if peak(outputs) > compare.FLOAT16_MAX else []


def _without_shapes(outputs: Tensors) -> Tensors:
    return {name: one for name, one in outputs.items() if not name.endswith(_SHAPE)}
