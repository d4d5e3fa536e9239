"""The graph from which a model's parts are cut, with its nodes in groups that stay together."""

from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import TypeAlias

from onnx import ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from ..graph.model import ModelGraph
from ..graph.ops import DEQUANTIZE, QUANTIZE, RANDOM, names_read, names_written

#: Nodes that always go to the same part, by their indexes in the graph.
NodeGroup: TypeAlias = tuple[int, ...]


class PartitionGraph(ModelGraph):
    """The graph from which a model's parts are cut, with each tensor's type.

    It is made from the `whole` model, the tensors' ONNX `types`, and the values of the constants
    that were `folded`. It has only the nodes that compute at run time. Each of its `groups` is a
    tuple of the indexes of nodes that always go to the same part. Most groups are a single node.

    A quantized op consists of the Dequantize nodes before it, the op, and the Quantize after it.
    The op and its Quantize form one group, with any Relu or Clip between them. A Dequantize belongs
    to no group unless it gives an output of the model. It is copied into each part that reads it,
    as is any node that only works on dequantized weights. Parts therefore pass each other quantized
    integers.
    """

    def __init__(
        self, whole: ModelGraph, types: Mapping[str, TypeProto], folded: Mapping[str, TensorProto]
    ) -> None:
        constants = {*folded, *whole.weights}
        needed = whole.subgraph(set(whole.outputs) - constants, constants).nodes
        super().__init__(whole.proto, whole.folder, _in_running_order(needed), folded)
        self.types = types
        self._copied = self._find_copied()
        self.groups = self._find_groups()

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of the tensor `name`, or None unless the length of every axis is known."""
        if name in self.weights:
            return tuple(self.weights[name].dims)
        tensor = self.types.get(name, TypeProto()).tensor_type
        known = tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim)
        return tuple(dim.dim_value for dim in tensor.shape.dim) if known else None

    def declared(self, name: str) -> ValueInfoProto:
        """Make the ValueInfoProto that declares the tensor `name` as a model's input or output."""
        return ValueInfoProto(name=name, type=self.types.get(name))

    def node_indexes(self, groups: Iterable[NodeGroup]) -> list[int]:
        """The sorted indexes of all the nodes that a part made of `groups` needs.

        Those are the groups' own nodes, and the nodes that are copied into every part that reads
        them: Dequantize nodes, and nodes that work only on dequantized weights.
        """
        found = {at for group in groups for at in group}
        waiting = list(found)
        while waiting:
            for name in self.reads[waiting.pop()]:
                if (at := self.producer_index.get(name, -1)) in self._copied and at not in found:
                    found.add(at)
                    waiting.append(at)
        return sorted(found)

    def edges(self, groups: Sequence[NodeGroup]) -> tuple[list[str], list[str]]:
        """The input names and the output names of a part made of the nodes in `groups`.

        The inputs are the tensors that it takes from the rest of the model, apart from weights. The
        outputs are those that the rest of the model, or the caller, takes from it.
        """
        node_indexes = self.node_indexes(groups)
        inside = set(node_indexes)
        taken = dict.fromkeys(name for at in node_indexes for name in self.reads[at])
        varying = (name for name in taken if name not in self.weights)
        inputs = [name for name in varying if self.producer_index.get(name) not in inside]
        own = {at for group in groups for at in group}
        given = (name for at in sorted(own) for name in names_written(self.nodes[at]))
        return inputs, [name for name in given if self._is_read_outside(name, own)]

    def extract(self, groups: Sequence[NodeGroup]) -> ModelProto:
        """Make an ONNX model of just the nodes in `groups`, to be compiled as one part."""
        inputs, outputs = (map(self.declared, names) for names in self.edges(groups))
        return self.model_of([self.nodes[at] for at in self.node_indexes(groups)], inputs, outputs)

    def _is_read_outside(self, name: str, own: set[int]) -> bool:
        """Whether the tensor `name` is needed outside the nodes whose indexes are in `own`.

        It is if another node reads it, or if it is an output of the model. A reader that is copied
        into every part that needs it, such as a Dequantize, counts only if its own result is needed
        outside.
        """
        return name in self.outputs or any(
            any(self._is_read_outside(copy, own) for copy in names_written(self.nodes[at]))
            if at in self._copied
            else at not in own
            for at in self._consumer_indexes[name]
        )

    def _find_copied(self) -> set[int]:
        """The indexes of the nodes that are copied into every part that reads their results.

        They are the Dequantize nodes with a constant scale and zero point, and the nodes that work
        only on dequantized weights. A node that gives an output of the model, or random numbers, is
        never copied.
        """
        copied, weights = set(), set[str]()
        for at, node in enumerate(self.nodes):
            varying = [name for name in self.reads[at] if name not in self.weights]
            dequantizes = node.op_type == DEQUANTIZE and varying in ([], node.input[:1])
            is_random = node.op_type.startswith(RANDOM)
            derived = bool(varying) and weights.issuperset(varying) and not is_random
            if (dequantizes or derived) and not any(name in self.outputs for name in node.output):
                copied.add(at)
                if derived or not varying:
                    weights.update(names_written(node))
        return copied

    def _find_groups(self) -> list[NodeGroup]:
        groups: dict[int, list[int]] = {}
        head: dict[int, int] = {}
        for at, node in enumerate(self.nodes):
            if at in self._copied:
                continue
            varying = [name for name in self.reads[at] if name not in self.weights]
            before = self.producer_index.get(varying[0], -1) if len(varying) == 1 else -1
            ends_group = node.op_type in (QUANTIZE, DEQUANTIZE) or self._is_fused_activation(node)
            head[at] = head[before] if ends_group and before in head else at
            groups.setdefault(head[at], []).append(at)
        return [tuple(group) for group in groups.values()]

    def _is_fused_activation(self, node: NodeProto) -> bool:
        if node.op_type not in ("Relu", "Clip"):
            return False
        return [one.op_type for one in self.consumers(node.output[0])] == [QUANTIZE]


def _in_running_order(nodes: list[NodeProto]) -> list[NodeProto]:
    """Sort `nodes` so that each comes after those whose outputs it reads.

    A file's nodes may be in any order, since ONNX Runtime accepts that.
    """
    index = {name: at for at, node in enumerate(nodes) for name in names_written(node)}
    before = {at: [index[n] for n in names_read(one) if n in index] for at, one in enumerate(nodes)}
    if all(earlier < at for at, those in before.items() for earlier in those):
        return nodes
    return [nodes[at] for at in TopologicalSorter(before).static_order()]
