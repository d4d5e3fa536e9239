"""What a rewrite is given: a node, the facts about its tensors, and a way to add nodes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..._model.arrays import Array
from ..graph.ops import attributes
from ..graph.shapes import Shape, TensorFacts

T = TypeVar("T")

#: A tensor's name, a constant, or a Python number, which takes the dtype of the last named input.
Operand: TypeAlias = str | Array | float

#: It gives the tensor that stands for each output of the node, or None to leave the node alone.
Rewrite: TypeAlias = Callable[["Edit"], str | Sequence[str] | None]


class CannotRewriteError(Exception):
    """A fact is missing, or the model's opset lacks an op. The node stays as it is."""


def known(fact: T | None) -> T:
    if fact is None:
        raise CannotRewriteError
    return fact


def integers(values: Any) -> Array:
    return np.asarray(values, np.int64)


class Edit:
    """One node's replacement, which reaches the graph only if it is finished."""

    def __init__(self, node: onnx.NodeProto, tensors: TensorFacts, names: Iterator[str]) -> None:
        self.node, self.tensors, self._names = node, tensors, names
        self.attributes = attributes(node)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def input(self, index: int = 0) -> str:
        """Empty for an optional input that is left out."""
        return self.node.input[index] if index < len(self.node.input) else ""

    def shape(self, name: str) -> Shape:
        shape = known(self.tensors.shape(name))
        return known(None if 0 in shape else shape)

    def dtype(self, name: str) -> np.dtype[Any]:
        return known(self.tensors.dtype(name))

    def value(self, name: str) -> Array:
        return known(self.tensors.value(name))

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """What is an attribute in early opsets, and a constant input in later ones."""
        if self.input(index):
            return self.value(self.input(index)).tolist()
        return self.attributes.get(name, default)

    def add(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        return self.add_several(1, op_type, *inputs, **attributes)[0]

    def add_several(self, count: int, op_type: str, *inputs: Operand, **given: Any) -> list[str]:
        named = [one for one in inputs if isinstance(one, str) and one]
        names = [one if isinstance(one, str) else self._constant(one, named) for one in inputs]
        outputs = [next(self._names) for _ in range(count)]
        self.append(helper.make_node(op_type, names, outputs, outputs[0], **given))
        return outputs

    def append(self, node: onnx.NodeProto) -> None:
        self.tensors.learn(node)
        for name in node.output:
            self.dtype(name)  # or it is no valid node in this opset
        self.nodes.append(node)

    def new_name(self) -> str:
        return next(self._names)

    def _constant(self, value: Array | float, named: Sequence[str]) -> str:
        if not isinstance(value, np.ndarray):
            value = np.array(value, self.dtype(named[-1]))
        tensor = numpy_helper.from_array(value, next(self._names))
        self.tensors.add_constant(tensor.name, tensor)
        self.constants.append(tensor)
        return str(tensor.name)

    def cast(self, x: str, dtype: Any) -> str:
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return x if self.dtype(x) == dtype else self.add("Cast", x, to=to)

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return x if self.shape(x) == tuple(shape) else self.add("Reshape", x, integers(shape))

    def take(self, x: str, indices: Any, axis: int) -> str:
        """`numpy.take`, which adds no node if it changes nothing."""
        if np.array_equal(indices, np.arange(self.shape(x)[axis])):
            return x
        return self.add("Gather", x, np.asarray(indices, np.int32), axis=axis)

    def cut(self, x: str, shape: Sequence[int]) -> str:
        """The start of each axis."""
        if self.tensors.opset < 10:
            return self.add("Slice", x, starts=[0] * len(shape), ends=shape)
        return self.add("Slice", x, integers([0] * len(shape)), integers(shape))

    def pad(self, x: str, axis: int, before: int, after: int) -> str:
        """With zeros, by a Concat: ONNX Runtime would fold a Pad into the pool that reads it."""
        shape, dtype = self.shape(x), self.dtype(x)
        first, last = (
            [np.zeros((*shape[:axis], count, *shape[axis + 1 :]), dtype)] if count else []
            for count in (before, after)
        )
        return self.add("Concat", *first, x, *last, axis=axis) if first or last else x

    def reduce(self, op_type: str, x: str, axes: Sequence[int], keepdims: int = 1) -> str:
        if self.tensors.opset < (13 if op_type == "ReduceSum" else 18):
            return self.add(op_type, x, axes=axes, keepdims=keepdims)
        return self.add(op_type, x, integers(axes), keepdims=keepdims)

    def same_op(self, *inputs: Operand, **changes: Any) -> str:
        """The node's own op on other inputs. An attribute that is changed to None is left out."""
        return self.add(self.node.op_type, *inputs, **(self.attributes | changes))
