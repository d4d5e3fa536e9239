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
    """Raised inside a rewrite to give it up, which leaves the node as it is.

    Usually a shape or a constant's value is not known, or the model's opset lacks an op.
    """


def known(fact: T | None) -> T:
    """Return `fact`, such as a tensor's shape.

    If it is None, give up the current rewrite by raising `CannotRewriteError`.
    """
    if fact is None:
        raise CannotRewriteError
    return fact


def integers(values: Any) -> Array:
    return np.asarray(values, np.int64)


class Edit:
    """One rewrite in progress: the `node` to replace, and the nodes and constants to replace it.

    It is made from that node, the `tensors` that say what is known of each tensor, and an iterator
    of unused `names`. New nodes and constants join the graph only if the rewrite succeeds. Its
    methods take and return tensors by name. Those that ask for a shape, a dtype or a value raise
    `CannotRewriteError` if that is not known, which leaves the node as it is.
    """

    def __init__(self, node: onnx.NodeProto, tensors: TensorFacts, names: Iterator[str]) -> None:
        self.node, self.tensors, self._names = node, tensors, names
        self.attributes = attributes(node)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def input(self, index: int = 0) -> str:
        """The name of input number `index` of the node that is being rewritten.

        It is "" if that optional input is left out.
        """
        return self.node.input[index] if index < len(self.node.input) else ""

    def shape(self, name: str) -> Shape:
        """The shape of the tensor `name`.

        If it is unknown or has no elements, the rewrite is given up by raising
        `CannotRewriteError`.
        """
        shape = known(self.tensors.shape(name))
        return known(None if 0 in shape else shape)

    def dtype(self, name: str) -> np.dtype[Any]:
        return known(self.tensors.dtype(name))

    def value(self, name: str) -> Array:
        return known(self.tensors.value(name))

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """Read a setting of the node that is an attribute or an input, depending on the opset.

        It is the attribute `name` in early opsets, and the constant input number `index` in later
        ones. Returns its value as a Python number or list, or `default` if the node has neither.
        """
        if self.input(index):
            return self.value(self.input(index)).tolist()
        return self.attributes.get(name, default)

    def add(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node of `op_type` to the replacement, and return the name of its output.

        Each input is a tensor's name, or an array or a number that becomes a constant. A number
        takes the dtype of the last input that is a name. The keywords are the node's ONNX
        attributes.
        """
        return self.add_several(1, op_type, *inputs, **attributes)[0]

    def add_several(self, count: int, op_type: str, *inputs: Operand, **given: Any) -> list[str]:
        """Add a node with `count` outputs to the replacement, and return the outputs' names.

        Each input is a tensor's name, or an array or a number that becomes a constant. `given` has
        the node's attributes.
        """
        named = [one for one in inputs if isinstance(one, str) and one]
        names = [one if isinstance(one, str) else self._constant(one, named) for one in inputs]
        outputs = [next(self._names) for _ in range(count)]
        self.append(helper.make_node(op_type, names, outputs, outputs[0], **given))
        return outputs

    def append(self, node: onnx.NodeProto) -> None:
        """Add a ready-made node to the replacement, and infer the types of its outputs.

        The rewrite is given up if the node is not valid in the model's opset.
        """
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
        """Add a Gather of `indices` along `axis` of the tensor `x`, and return its result's name.

        If that would change nothing, no node is added and `x` is returned.
        """
        if np.array_equal(indices, np.arange(self.shape(x)[axis])):
            return x
        return self.add("Gather", x, np.asarray(indices, np.int32), axis=axis)

    def cut(self, x: str, shape: Sequence[int]) -> str:
        """Add a Slice that cuts the tensor `x` down to `shape`, and return its result's name.

        The start of each axis is kept.
        """
        if self.tensors.opset < 10:
            return self.add("Slice", x, starts=[0] * len(shape), ends=shape)
        return self.add("Slice", x, integers([0] * len(shape)), integers(shape))

    def pad(self, x: str, axis: int, before: int, after: int) -> str:
        """Pad one axis of the tensor `x` with zeros, and return the result's name.

        `before` and `after` are the numbers of zeros at its two ends. It uses a Concat, since ONNX
        Runtime would fold a Pad into a pool that follows it.
        """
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
        """Add a copy of the node that is being rewritten, and return its output's name.

        The copy reads `inputs`. `changes` overrides its attributes, and one that is set to None is
        left out.
        """
        return self.add(self.node.op_type, *inputs, **(self.attributes | changes))
