"""A model as tensors that flow between units of nodes, from which any part can be cut."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import TypeAlias

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from ..graph.tensors import RANDOM

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"

#: Nodes that stay together, by their place in the graph's order.
Unit: TypeAlias = tuple[int, ...]

_CONSTANTS_APART = 4  # the first IR version in which a weight need not be an input too


class Flow:
    """The nodes that compute something at run time, with each tensor's type.

    A quantized op is a group: the Dequantize nodes before it, the op, and the Quantize after it.
    The op and its Quantize are one unit. A Dequantize is in none, and is copied into each part
    that reads it, as is whatever only works on dequantized weights. So edges carry stored codes.
    """

    def __init__(
        self, model: ModelProto, types: Mapping[str, TypeProto], folded: Mapping[str, TensorProto]
    ) -> None:
        graph = model.graph
        self.model, self.types = model, types
        self.constants = {tensor.name: tensor for tensor in graph.initializer} | dict(folded)
        self.inputs = [one.name for one in graph.input if one.name not in self.constants]
        self.outputs = [one.name for one in graph.output]
        self.nodes = _needed(graph, self.constants)
        self.reads = [reads(node) for node in self.nodes]
        self.producer = {name: at for at, node in enumerate(self.nodes) for name in gives(node)}
        self._readers: dict[str, list[int]] = defaultdict(list)
        for at, names in enumerate(self.reads):
            for name in names:
                self._readers[name].append(at)
        self._copied = self._find_copied()
        self.units = self._find_units()

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None unless it is a tensor whose every size is known."""
        if name in self.constants:
            return tuple(self.constants[name].dims)
        tensor = self.types.get(name, TypeProto()).tensor_type
        known = tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim)
        return tuple(dim.dim_value for dim in tensor.shape.dim) if known else None

    def declared(self, name: str) -> ValueInfoProto:
        return ValueInfoProto(name=name, type=self.types.get(name))

    def members(self, units: Iterable[Unit]) -> list[int]:
        """The units' nodes and those that are copied in with them, in the graph's order."""
        found = {at for unit in units for at in unit}
        waiting = list(found)
        while waiting:
            for name in self.reads[waiting.pop()]:
                if (at := self.producer.get(name, -1)) in self._copied and at not in found:
                    found.add(at)
                    waiting.append(at)
        return sorted(found)

    def edges(self, units: Sequence[Unit]) -> tuple[list[str], list[str]]:
        """The tensors that these units take from the rest of the model, and give to it."""
        members = self.members(units)
        inside = set(members)
        taken = dict.fromkeys(name for at in members for name in self.reads[at])
        inputs = [
            n for n in taken if n not in self.constants and self.producer.get(n) not in inside
        ]
        own = {at for unit in units for at in unit}
        given = (name for at in sorted(own) for name in gives(self.nodes[at]))
        return inputs, [name for name in given if self._is_read_outside(name, own)]

    def cut(self, units: Sequence[Unit]) -> ModelProto:
        """These units as a model of their own."""
        return self.model_of([self.nodes[at] for at in self.members(units)], *self.edges(units))

    def model_of(
        self, nodes: Sequence[NodeProto], inputs: Iterable[str], outputs: Iterable[str]
    ) -> ModelProto:
        """A model in this one's opsets, with the constants that the nodes read."""
        model = ModelProto(
            ir_version=max(self.model.ir_version, _CONSTANTS_APART),
            opset_import=self.model.opset_import,
        )
        graph, taken = model.graph, dict.fromkeys(name for node in nodes for name in reads(node))
        graph.name = self.model.graph.name or "model"
        graph.node.extend(nodes)
        graph.input.extend(map(self.declared, inputs))
        graph.output.extend(map(self.declared, outputs))
        graph.initializer.extend(self.constants[name] for name in taken if name in self.constants)
        return model

    def _is_read_outside(self, name: str, own: set[int]) -> bool:
        return name in self.outputs or any(
            any(self._is_read_outside(copy, own) for copy in gives(self.nodes[at]))
            if at in self._copied
            else at not in own
            for at in self._readers[name]
        )

    def _find_copied(self) -> set[int]:
        copied, weights = set(), set[str]()
        for at, node in enumerate(self.nodes):
            varying = [name for name in self.reads[at] if name not in self.constants]
            dequantizes = node.op_type == DEQUANTIZE and varying in ([], node.input[:1])
            derived = bool(varying) and weights.issuperset(varying) and not _is_random(node)
            if (dequantizes or derived) and not any(name in self.outputs for name in node.output):
                copied.add(at)
                if derived or not varying:
                    weights.update(gives(node))
        return copied

    def _find_units(self) -> list[Unit]:
        units: dict[int, list[int]] = {}
        head: dict[int, int] = {}
        for at, node in enumerate(self.nodes):
            if at in self._copied:
                continue
            varying = [name for name in self.reads[at] if name not in self.constants]
            before = self.producer.get(varying[0], -1) if len(varying) == 1 else -1
            ends_group = node.op_type in (QUANTIZE, DEQUANTIZE) or self._is_fused_activation(node)
            head[at] = head[before] if ends_group and before in head else at
            units.setdefault(head[at], []).append(at)
        return [tuple(unit) for unit in units.values()]

    def _is_fused_activation(self, node: NodeProto) -> bool:
        if node.op_type not in ("Relu", "Clip"):
            return False
        return [self.nodes[at].op_type for at in self._readers[node.output[0]]] == [QUANTIZE]


def gives(node: NodeProto) -> list[str]:
    return [name for name in node.output if name]


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and what the graphs inside it take from around them."""
    names = dict.fromkeys(node.input)
    for graph in subgraphs(node):
        own = {one.name for one in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        used += [one.name for one in graph.output]
        names.update((name, None) for name in used if name not in own)
    return [name for name in names if name]


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _is_random(node: NodeProto) -> bool:
    return node.op_type.startswith(RANDOM)


def _needed(graph: GraphProto, constants: Mapping[str, TensorProto]) -> list[NodeProto]:
    """The nodes that the outputs depend on, each after those that it reads."""
    nodes = list(graph.node)
    producer = {n: at for at, node in enumerate(nodes) for n in gives(node) if n not in constants}
    before: dict[int, list[int]] = {}
    waiting = [producer[one.name] for one in graph.output if one.name in producer]
    while waiting:
        if (at := waiting.pop()) not in before:
            before[at] = [producer[name] for name in reads(nodes[at]) if name in producer]
            waiting += before[at]
    in_order = all(earlier < at for at, those in before.items() for earlier in those)
    order = sorted(before) if in_order else TopologicalSorter(before).static_order()
    return [nodes[at] for at in order]
