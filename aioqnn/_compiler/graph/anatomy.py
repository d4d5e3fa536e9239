"""A model's graph as the search needs it: what depends on what, and models of pieces of it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import helper, numpy_helper

from ..._formats.onnx.reader import reading
from ..._model.source import Source
from .cpu import Array, CpuModel, Tensors
from .tensors import names_read

QUANTIZING = ("QuantizeLinear", "DequantizeLinear")

# What the compiler folds into the node before it, which then has the better name for the pair.
_MINOR = {*QUANTIZING, "Add", "BatchNormalization", "Cast", "Clip", "Identity", "Mul", "Relu"}
MOVING = {"Flatten", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


class Piece(NamedTuple):
    """The nodes that compute some tensors from others, in order, and the tensors that they read."""

    nodes: list[onnx.NodeProto]
    inputs: list[str]
    weights: list[str]


class Extent(NamedTuple):
    """What one run showed of a tensor."""

    low: float
    high: float
    shape: tuple[int, ...]
    is_float: bool


class Anatomy:
    def __init__(self, proto: onnx.ModelProto, folder: Path) -> None:
        self.proto, self.folder = proto, folder
        graph = proto.graph
        self.weights = {weight.name: weight for weight in graph.initializer}
        self.inputs = [info.name for info in graph.input if info.name not in self.weights]
        self.outputs = [info.name for info in graph.output]
        self.nodes = list(graph.node)
        self._reads = [list(dict.fromkeys(names_read(node))) for node in self.nodes]
        self._writers = {
            out: at for at, node in enumerate(self.nodes) for out in node.output if out
        }
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node, names in zip(self.nodes, self._reads, strict=True):
            for name in names:
                self._readers[name].append(node)
        #: The tensors that depend on the inputs' values. The compiler works out the others.
        self.live, pending = set(self.inputs), list(self.inputs)
        while pending:
            for node in self._readers[pending.pop()]:
                if node.op_type not in ("Shape", "Size"):
                    pending += set(node.output) - self.live - {""}
                    self.live.update(filter(None, node.output))

    def writer(self, tensor: str) -> onnx.NodeProto | None:
        return self.nodes[self._writers[tensor]] if tensor in self._writers else None

    def readers(self, tensor: str) -> Sequence[onnx.NodeProto]:
        return self._readers.get(tensor, ())

    def weight(self, name: str) -> Array:
        copy = onnx.TensorProto()
        copy.CopyFrom(self.weights[name])  # reading an external one would put it in the model
        return numpy_helper.to_array(copy, str(self.folder))

    def taps(self, scratch: Path) -> list[str]:
        """The tensors that can be made outputs without parting nodes that are compiled as one."""
        CpuModel(self.proto, self.folder, simplified_to=scratch / "simple.onnx")
        with Source.of_file(scratch / "simple.onnx").open() as view, reading(view, "") as simple:
            kept = {name for node in simple.nodes for name in node.outputs}
        (scratch / "simple.onnx.w").unlink(missing_ok=True)
        inner = {name for name in kept & self.live if not self._is_inside_a_group(name)}
        return [name for name in self._writers if name in inner or name in self.outputs]

    def is_quantized(self, tensor: str) -> bool:
        """Whether the backend holds this float tensor as codes, or not at all."""
        writer = self.writer(tensor)
        is_restored = writer is not None and writer.op_type == "DequantizeLinear"
        return is_restored or (bool(self.readers(tensor)) and self._is_inside_a_group(tensor))

    def _is_inside_a_group(self, tensor: str) -> bool:
        """Dequantize, op and Quantize become one op on integers."""
        writer = self.writer(tensor)
        return (writer is not None and writer.op_type == "DequantizeLinear") or all(
            node.op_type == "QuantizeLinear"
            or (node.op_type in ("Relu", "Clip") and self._feeds_quantize(node.output[0]))
            for node in self._readers[tensor]
        )

    def _feeds_quantize(self, tensor: str) -> bool:
        return any(node.op_type == "QuantizeLinear" for node in self._readers[tensor])

    def zero_point(self, tensor: str) -> int | None:
        """None unless the tensor holds quantized codes."""
        writer = self.writer(tensor)
        if writer is None or not re.match("QuantizeLinear|QLinear", writer.op_type):
            return None
        held = writer.input[-1] in self.weights and len(writer.input) > 2
        return int(self.weight(writer.input[-1]).astype(float).mean()) if held else 0

    def piece(self, outputs: Iterable[str], given: Collection[str] = ()) -> Piece:
        """What computes `outputs` from the `given` tensors and the model's inputs."""
        pending = [self._writers[name] for name in outputs if name in self._writers]
        chosen, read = set(pending), dict[str, None]()
        while pending:
            for name in self._reads[pending.pop()]:
                if name in given or name not in self._writers:
                    read[name] = None
                elif self._writers[name] not in chosen:
                    chosen.add(self._writers[name])
                    pending.append(self._writers[name])
        nodes = [self.nodes[at] for at in sorted(chosen)]
        made = {name for node in nodes for name in node.output}
        inputs = [
            name for name in read if name not in made and (name in given or name in self.live)
        ]
        return Piece(nodes, inputs, [name for name in read if name in self.weights])

    def working(self, piece: Piece) -> list[onnx.NodeProto]:
        """Its nodes that do more than work out constants and convert codes, if it has any."""
        live = [node for node in piece.nodes if not self.live.isdisjoint(node.output)]
        return [node for node in live if node.op_type not in QUANTIZING] or live or piece.nodes

    def chief(self, piece: Piece) -> onnx.NodeProto:
        """The node to name a piece after."""
        nodes = reversed(self.working(piece))
        return min(nodes, key=lambda node: 2 * (node.op_type in _MINOR) + (node.op_type in MOVING))

    def like(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The nodes of its type that have its attributes."""
        kind = node.op_type, node.attribute
        return [one for one in self.nodes if (one.op_type, one.attribute) == kind]

    def model(
        self, piece: Piece, inputs: Mapping[str, Array], outputs: Mapping[str, Array | None]
    ) -> onnx.ModelProto:
        """A piece as a model, with the types of these arrays, and the weights that they lack."""
        whole = self.proto
        model = onnx.ModelProto(
            ir_version=max(whole.ir_version, 4),
            opset_import=whole.opset_import,
            functions=whole.functions,
        )
        graph = model.graph
        graph.name = whole.graph.name or "piece"
        graph.node.extend(piece.nodes)
        graph.initializer.extend(self.weights[name] for name in piece.weights if name not in inputs)
        graph.sparse_initializer.extend(whole.graph.sparse_initializer)
        graph.input.extend(_declared(*pair) for pair in inputs.items())
        graph.output.extend(_declared(*pair) for pair in outputs.items())
        return model

    def values(self, tensors: Collection[str], inputs: Tensors) -> Tensors:
        """What the CPU gives for these tensors. `inputs` may also replace inner tensors."""
        piece = self.piece(tensors, inputs)
        made = {name for node in piece.nodes for name in node.output}
        inputs = {name: one for name, one in inputs.items() if name not in made}
        model = self.model(piece, inputs, dict.fromkeys(tensors))
        return CpuModel(model, self.folder).run(inputs)


def _declared(name: str, like: Array | None) -> onnx.ValueInfoProto:
    if like is None:
        return onnx.ValueInfoProto(name=name)
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape
    )
