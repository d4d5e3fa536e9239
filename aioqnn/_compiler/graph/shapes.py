"""Shape inference: the dtypes, shapes and small constant values of a graph's tensors.

ONNX's own inference of a whole graph loses the shapes that an exporter's arithmetic computes, and
copies the weights. This module infers one node at a time from the values found so far, so it can
also follow the nodes that a rewrite adds.
"""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..._model.arrays import Array
from .folding import FOLDS
from .ops import DEQUANTIZE, RANDOM, SHAPE_ONLY, attributes, is_standard, names_read, nested_graphs
from .weights import to_array

Shape = tuple[int, ...]

_MOST_VALUES = 1 << 20  # in a constant that is read or worked out
_MOST_IN_A_SHAPE = 64
_KEEP_THEIR_TYPE = ("SimplifiedLayerNormalization", "FastGelu", "BiasGelu", "QuickGelu")


def forget_shapes(graph: onnx.GraphProto) -> None:
    """Remove from `graph` the shapes that it declares for its inner tensors and outputs.

    The declarations of inner tensors are deleted whole. An output keeps its dtype and its number of
    axes.
    """
    del graph.value_info[:]
    for info in graph.output:
        for dim in info.type.tensor_type.shape.dim:
            dim.ClearField("value")


class TensorFacts:
    """What is known of each tensor before a model runs: its dtype, shape, producer and value.

    It is made from a `ModelProto` and the folder of its external weights, and at first knows only
    the inputs and weights. Call `learn` on each node, in order, to fill in the rest. A fact that
    cannot be inferred is None, and never an error. It also has the model's `opset`, the names of
    its `outputs`, and in `read` the names of all the tensors that are used.
    """

    def __init__(self, proto: onnx.ModelProto, folder: Path) -> None:
        graph = proto.graph
        versions = (one.version for one in proto.opset_import if one.domain in ("", "ai.onnx"))
        self.opset: int = next(versions, 0)
        self.outputs = {one.name for one in graph.output}
        self.read = self.outputs.union(*map(names_read, graph.node))
        self._folder = folder
        self._noted = {one.name: one.type for one in (*graph.value_info, *graph.output)}
        self._types = {one.name: one.type for one in graph.input}
        self._producers: dict[str, onnx.NodeProto] = {}
        self._original_producers: dict[str, onnx.NodeProto] = {}
        self._held: dict[str, onnx.TensorProto] = {}
        self._values: dict[str, Array | None] = {}
        self._constant_names: set[str] = set()
        self._valid: set[str] = set()
        for tensor in graph.initializer:
            self.add_constant(tensor.name, tensor)

    def type(self, name: str) -> onnx.TypeProto:
        return self._types.get(name) or onnx.TypeProto()

    def dtype(self, name: str) -> np.dtype[Any] | None:
        kind = self._types[name].tensor_type.elem_type if name in self._types else 0
        return helper.tensor_dtype_to_np_dtype(kind) if 0 < kind < 14 else None

    def kind(self, name: str) -> str:
        """NumPy's letter for the tensor's kind of dtype, such as "f", or "?" if it is unknown."""
        dtype = self.dtype(name)
        return "?" if dtype is None else dtype.kind

    def shape(self, name: str) -> Shape | None:
        """The shape of the tensor `name`, or None unless the length of every axis is known."""
        if name not in self._types or not self._types[name].tensor_type.HasField("shape"):
            return None
        dims = self._types[name].tensor_type.shape.dim
        sizes = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in dims)
        return sizes if min(sizes, default=0) >= 0 else None

    def producer(self, name: str) -> onnx.NodeProto | None:
        """The node that computes the tensor `name`, which may be one that a rewrite added.

        It is None for a model's input or weight.
        """
        return self._producers.get(name)

    def original_producer(self, name: str) -> onnx.NodeProto | None:
        """The node that computed the tensor `name` before any rewrite replaced that node.

        It is None for a model's input or weight.
        """
        return self._original_producers.get(name)

    def is_constant(self, name: str) -> bool:
        """Whether the tensor depends only on weights and shapes, so that the compiler folds it.

        It is False for the result of a DequantizeLinear, a random op or a node with nested graphs,
        even if that node reads only weights, and for whatever is computed from such a result's
        values.
        """
        return name in self._constant_names

    def is_inferred(self, node: onnx.NodeProto) -> bool:
        """Whether ONNX's shape inference accepted the node."""
        return not self._valid.isdisjoint(node.output)

    def value(self, name: str) -> Array | None:
        """The values of the tensor `name`, if it is a constant.

        Returns None if it is not constant, has over a million values, or cannot be computed with
        NumPy.
        """
        if name not in self._values and name in self._held:
            self._values[name] = self._read(self._held[name])
        return self._values.get(name)

    def add_constant(self, name: str, tensor: onnx.TensorProto) -> None:
        self._types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        self._held[name] = tensor
        self._constant_names.add(name)

    def set_producer(self, node: onnx.NodeProto) -> None:
        self._producers.update(dict.fromkeys(node.output, node))

    def rename(self, name: str, new_name: str) -> None:
        """Record that the tensor `new_name` has the same dtype and shape as the tensor `name`."""
        self._types[new_name] = self._types[name]

    def declare_types_in(self, graph: onnx.GraphProto) -> None:
        """Write the inferred dtypes and shapes of inner tensors into the graph's `value_info`.

        ONNX's own shape inference could not find all of them again.
        """
        notes = {one.name: one for one in graph.value_info}
        for name in (name for node in graph.node for name in node.output):
            if name not in self.outputs and self.shape(name) is not None and self.kind(name) != "?":
                note = notes[name] if name in notes else graph.value_info.add(name=name)
                note.type.CopyFrom(self._types[name])

    def learn(self, node: onnx.NodeProto) -> None:
        """Infer and record the dtypes and shapes of a node's outputs, and that it produces them.

        Their values are recorded too if they are small constants. The nodes before it must have
        been learned already. What cannot be inferred stays unknown, and nothing is raised.
        """
        self.set_producer(node)
        self._original_producers.update(dict.fromkeys(node.output, node))
        if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
            self.add_constant(node.output[0], node.attribute[0].t)
            return
        read = set(names_read(node))
        with suppress(Exception):  # an op that ONNX does not know, or one that the compiler refuses
            self._types.update(self._inferred(node, read))
            self._valid.update(node.output)
        for name in node.output:
            if name in self._noted and self.dtype(name) is None:  # a noted shape may be stale
                kind = self._noted[name].tensor_type.elem_type
                self._types[name] = helper.make_tensor_type_proto(kind, None)
        measures = node.op_type in SHAPE_ONLY and all(self.shape(x) is not None for x in read)
        # The compiler keeps a DequantizeLinear of weights, as that is how a QDQ model holds them.
        kept = node.op_type.startswith((*RANDOM, DEQUANTIZE)) or any(nested_graphs(node))
        if measures or (read <= self._constant_names and not kept):
            self._constant_names.update(node.output)
            with suppress(Exception), np.errstate(all="ignore"):
                self._values[node.output[0]] = self._folded(node)

    def _inferred(self, node: onnx.NodeProto, read: set[str]) -> dict[str, onnx.TypeProto]:
        """Infer the ONNX types of one node's outputs, by name.

        `read` names the tensors that the node reads. If ONNX does not know the op or refuses the
        node, its error is raised.
        """
        # ONNX Runtime has a LayerNormalization of its own for the opsets before ONNX's.
        is_early = node.op_type == "LayerNormalization" and self.opset < 17
        if is_early or node.op_type in _KEEP_THEIR_TYPE:
            return {node.output[0]: self._types[node.input[0]]}
        # Before opset 21, 16-bit codes take ONNX Runtime's own ops, which are otherwise the same.
        is_own = node.domain == "com.microsoft" and node.op_type.endswith("uantizeLinear")
        schema = onnx.defs.get_schema(node.op_type, 21 if is_own else self.opset)
        data = {}
        for name in read & self._constant_names:
            is_small = math.prod(self.shape(name) or ()) <= _MOST_IN_A_SHAPE
            if is_small and (value := self.value(name)) is not None:
                data[name] = numpy_helper.from_array(value)
        types = {name: self._types[name] for name in read if name in self._types}
        opsets = [helper.make_opsetid("", self.opset)]
        return onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)

    def _folded(self, node: onnx.NodeProto) -> Array | None:
        """Compute with NumPy the first output of a node whose result is constant.

        Returns None if the result is too large, or if the op or an input's value is not known here.
        """
        shape, dtype = self.shape(node.output[0]), self.dtype(node.output[0])
        if shape is None or dtype is None or math.prod(shape) > _MOST_VALUES:
            return None
        given, result = attributes(node), None
        if node.op_type == "Constant":
            [result] = given.values()
        elif node.op_type in SHAPE_ONLY:
            sizes = (self.shape(node.input[0]) or ())[given.get("start") : given.get("end")]
            result = sizes if node.op_type == "Shape" else math.prod(sizes)
        elif node.op_type == "CastLike":
            result = self.value(node.input[0])
        elif node.op_type in FOLDS and is_standard(node):
            ready = all(self.value(name) is not None for name in node.input if name)
            result = FOLDS[node.op_type](*map(self.value, node.input), **given) if ready else None
        return None if result is None else np.asarray(result).astype(dtype).reshape(shape)

    def _read(self, tensor: onnx.TensorProto) -> Array | None:
        if math.prod(tensor.dims) > _MOST_VALUES:
            return None
        try:
            return to_array(tensor, self._folder)
        except Exception:  # a damaged tensor, which the compiler will say more about
            return None
