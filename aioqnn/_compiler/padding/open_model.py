"""The user's model on the CPU with some input axes left open, to test padding and slicing."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx

from ..._formats.onnx.dims import dimension_names
from ..._formats.onnx.reader import reading
from ..._model.agreement import without_masks
from ..._model.arrays import Array, Tensors
from ..._model.floats import MASKED
from ..._model.report import share
from ..._model.source import Source
from ..graph.cpu import CpuModel
from ..simplify import prepared

#: How far an output may move, as a share of its peak. Both runs are on the CPU, so only the order
#: of a sum differs. In a model that rounds its inner tensors, that can move a value by a step.
_TOLERANCE, _TOLERANCE_IF_ROUNDED = 0.001, 0.01

_DECIDING = {
    *("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual"),
    *("Round", "Sign", "TopK"),
}
_MOVING = {"Cast", "Flatten", "Identity", "Not", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


class OpenModel:
    """The user's model without rewrites, for tests on the CPU of padding and of splitting a batch.

    It is read from the file `source`, and `label` names it in errors. Its dimensions are fixed to
    `dims` until `open_axes` opens some, and the inner shapes that its file declares are dropped. An
    output such as an index can stay the same by luck. So the scores that it is decided from become
    outputs too, and `scores` names them.
    """

    def __init__(self, source: Source, label: str, dims: Mapping[str, int]) -> None:
        with source.open() as view, reading(view, label) as model:
            ready = prepared(source, model, dims, "cpu", rewrite=False, stale=True)
            self._names = {value.name: dimension_names(value) for value in model.inputs}
        self.proto: onnx.ModelProto = ready.proto
        self._folder: Path = ready.folder
        graph = self.proto.graph
        del graph.value_info[:]
        for info in graph.output:
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
        self.scores = set(_decision_inputs(graph)) - {one.name for one in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(self.scores))
        self._tolerance = _TOLERANCE_IF_ROUNDED if _has_low_precision(graph) else _TOLERANCE

    def open_axes(self, name_for: Callable[[str, int, str | None], str | None]) -> None:
        """Make some axes of the model's inputs accept any length.

        `name_for` is called for each axis, with the input's name, the axis's index, and the
        dimension's name if the file leaves it open. It returns the name for an axis to be opened,
        or None to keep the axis fixed.
        """
        for info in self.proto.graph.input:
            axes = zip(
                info.type.tensor_type.shape.dim, self._names.get(info.name, ()), strict=False
            )
            for axis, (dim, key) in enumerate(axes):
                if name := name_for(info.name, axis, key):
                    dim.dim_param = name

    def on_cpu(self) -> CpuModel:
        return CpuModel(self.proto, self._folder)

    def change(self, name: str, expected: Array, actual: Array) -> str | None:
        """Describe how the `actual` values of the output `name` differ from `expected`.

        Returns None if they agree. Floats agree within 0.1% of the peak, or 1% in a quantized or
        16-bit model, and other types must be equal. Places where `expected` is NaN, or where both
        have the very negative value of a mask, are ignored. The text is written to follow
        "changes", as in 'output "y" by 3% of its peak'.
        """
        what = f'{"tensor" if name in self.scores else "output"} "{name}"'
        if actual.shape != expected.shape:
            return f"{what} from shape {expected.shape} to {actual.shape}"
        unmasked = without_masks(actual, expected, self._tolerance)
        got, wanted = (one.astype(np.float64) for one in unmasked)
        with np.errstate(invalid="ignore", over="ignore"):
            same = (got == wanted) | np.isnan(wanted) | (np.maximum(got, wanted) <= MASKED)
            distances = np.nan_to_num(np.abs(got - wanted)[~same], nan=np.inf, posinf=np.inf)
        error = float(distances.max(initial=0))
        peak = float(np.abs(wanted[np.isfinite(wanted) & (wanted > MASKED)]).max(initial=0))
        if error <= (self._tolerance * peak if expected.dtype.kind == "f" else 0):
            return None
        return f"{what} by {share(error / peak)} of its peak" if peak else f"{what} from zero"

    def is_random(self, cpu: CpuModel, inputs: Tensors, outputs: Tensors) -> bool:
        """Whether running `cpu` again on `inputs` gives other results than `outputs`."""
        return any(self.change(name, outputs[name], one) for name, one in cpu.run(inputs).items())


def is_informative(outputs: Tensors) -> bool:
    """Whether a run's outputs are worth comparing with another run's.

    They are unless all of them are zero or empty, or one of them is all NaN.
    """
    arrays = [one for one in outputs.values() if one.size]
    return any(one.any() for one in arrays) and not any(np.isnan(one).all() for one in arrays)


def unmasked(inputs: Tensors) -> Tensors:
    """A copy of `inputs` in which each input with "mask" in its name is all ones.

    That is what a tokenizer gives for a single text.
    """
    return {
        name: np.ones_like(one) if "mask" in name.lower() else one for name, one in inputs.items()
    }


def _decision_inputs(graph: onnx.GraphProto) -> Iterator[str]:
    """Yield the names of the scores from which a model's outputs are decided.

    They are the computed inputs of an op such as ArgMax or a comparison that gives an output.
    """
    producers = {name: node for node in graph.node for name in node.output}
    for info in graph.output:
        node = producers.get(info.name)
        for _ in graph.node:  # a bound, since a damaged model may have a cycle
            if node is None or node.op_type not in _MOVING:
                break
            node = producers.get(node.input[0])
        if node is not None and node.op_type in _DECIDING:
            yield from (name for name in node.input[:2] if name in producers)


def _has_low_precision(graph: onnx.GraphProto) -> bool:
    """Whether the model is quantized, or has a weight or an input in 16-bit floats."""
    halves = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
    return (
        any("Quantize" in node.op_type or node.op_type == "MatMulNBits" for node in graph.node)
        or any(weight.data_type in halves for weight in graph.initializer)
        or any(info.type.tensor_type.elem_type in halves for info in graph.input)
    )
