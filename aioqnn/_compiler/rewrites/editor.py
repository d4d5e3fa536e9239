"""The tools that a rewrite works with: its node, facts about tensors, and ways to add nodes."""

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

#: A rewrite returns the tensors that replace the node's outputs, or None to leave the node alone.
Rewrite: TypeAlias = Callable[["Edit"], str | Sequence[str] | None]


class CannotRewriteError(Exception):
    """A fact is missing, or the model's opset lacks an op. The node stays as it is."""


def known(fact: T | None) -> T:
    """Return the fact, or give up the rewrite if it is None."""
    if fact is None:
        raise CannotRewriteError
    return fact


def integers(values: Any) -> Array:
    return np.asarray(values, np.int64)


class Edit:
    """The nodes that will replace one node. They join the graph only if the rewrite succeeds."""

    def __init__(self, node: onnx.NodeProto, tensors: TensorFacts, names: Iterator[str]) -> None:
        self.node, self.tensors, self._names = node, tensors, names
        self.attributes = attributes(node)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def input(self, index: int = 0) -> str:
        """The name of one of the node's inputs, or "" if that optional input is left out."""
        return self.node.input[index] if index < len(self.node.input) else ""

    def shape(self, name: str) -> Shape:
        shape = known(self.tensors.shape(name))
        return known(None if 0 in shape else shape)

    def dtype(self, name: str) -> np.dtype[Any]:
        return known(self.tensors.dtype(name))

    def value(self, name: str) -> Array:
        return known(self.tensors.value(name))

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """Read what is attribute `name` in early opsets, and input `index` in later ones."""
        if self.input(index):
            return self.value(self.input(index)).tolist()
        return self.attributes.get(name, default)

    def add(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        return self.add_several(1, op_type, *inputs, **attributes)[0]

    def add_several(self, count: int, op_type: str, *inputs: Operand, **given: Any) -> list[str]:
        """Add a node with `count` outputs, and return their names."""
        named = [one for one in inputs if isinstance(one, str) and one]
        names = [one if isinstance(one, str) else self._constant(one, named) for one in inputs]
        outputs = [next(self._names) for _ in range(count)]
        self.append(helper.make_node(op_type, names, outputs, outputs[0], **given))
        return outputs

    def append(self, node: onnx.NodeProto) -> None:
        self.tensors.learn(node)
        for name in node.output:
            self.dtype(name)  # raises if the node is not valid in this opset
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
        """Add the equivalent of `numpy.take`, unless it would change nothing."""
        if np.array_equal(indices, np.arange(self.shape(x)[axis])):
            return x
        return self.add("Gather", x, np.asarray(indices, np.int32), axis=axis)

    def cut(self, x: str, shape: Sequence[int]) -> str:
        """Slice a tensor down to `shape`, keeping the start of each axis."""
        if self.tensors.opset < 10:
            return self.add("Slice", x, starts=[0] * len(shape), ends=shape)
        return self.add("Slice", x, integers([0] * len(shape)), integers(shape))

    def pad(self, x: str, axis: int, before: int, after: int) -> str:
        """Pad one axis with zeros by Concat, since ONNX Runtime folds a Pad into a later pool."""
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
        """Add the original node's op on other inputs. An attribute changed to None is left out."""
        return self.add(self.node.op_type, *inputs, **(self.attributes | changes))
