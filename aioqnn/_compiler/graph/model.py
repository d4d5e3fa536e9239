"""An index of an ONNX graph: which node produces and consumes each tensor, and its subgraphs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ..._model.arrays import Array, Tensors
from .cpu import CpuModel
from .ops import SHAPE_ONLY, names_read, names_written
from .weights import to_array

_WEIGHTS_NEED_NO_INPUT = 4  # the first IR version in which a weight need not be an input too


class Subgraph(NamedTuple):
    """The `nodes` that compute some of a model's tensors, in running order, and what they read.

    `inputs` names the tensors that must be fed to those nodes from outside, and `weights` names the
    weights that they read.
    """

    nodes: list[NodeProto]
    inputs: list[str]
    weights: list[str]


class ModelGraph:
    """A read-only index of an ONNX `ModelProto`, which finds each tensor's producer and consumers.

    It holds the model's nodes, its weights and the names of its inputs and outputs. It can also cut
    out the nodes that compute some tensors, as a model of their own, and run that on the CPU.
    """

    def __init__(
        self,
        proto: ModelProto,
        folder: Path = Path(),
        nodes: Sequence[NodeProto] | None = None,
        folded: Mapping[str, TensorProto] | None = None,
    ) -> None:
        """Index the model `proto`, whose external weights are in `folder`.

        `nodes` are indexed in place of the model's own, if they are given. `folded` has constants
        that were computed ahead of the run, by name, which then count as weights.
        """
        self.proto, self.folder, graph = proto, folder, proto.graph
        self.weights = {weight.name: weight for weight in graph.initializer} | dict(folded or {})
        self.inputs = [info.name for info in graph.input if info.name not in self.weights]
        self.outputs = [info.name for info in graph.output]
        self.nodes = list(graph.node if nodes is None else nodes)
        #: For each node, the tensors that it reads.
        self.reads = [names_read(node) for node in self.nodes]
        #: For each tensor, the index in `nodes` of the node that produces it.
        self.producer_index: dict[str, int] = {}
        self._consumer_indexes: dict[str, list[int]] = defaultdict(list)
        for at, node in enumerate(self.nodes):
            self.producer_index.update(dict.fromkeys(names_written(node), at))
            for name in self.reads[at]:
                self._consumer_indexes[name].append(at)
        #: The tensors that depend on the inputs' values. The compiler folds all others.
        self.varying = self.downstream(self.inputs, SHAPE_ONLY)

    def producer(self, tensor: str) -> NodeProto | None:
        """The node that computes a tensor, or None for an input or a weight."""
        return self.nodes[self.producer_index[tensor]] if tensor in self.producer_index else None

    def consumers(self, tensor: str) -> list[NodeProto]:
        """The nodes that read a tensor."""
        return [self.nodes[at] for at in self._consumer_indexes.get(tensor, ())]

    def weight(self, name: str) -> Array:
        """The values of a weight, read from its file if it is external."""
        return to_array(self.weights[name], self.folder)

    def downstream(self, tensors: Iterable[str], stop_at: Collection[str] = ()) -> set[str]:
        """The names in `tensors`, and those of all tensors that are computed from them.

        The walk does not pass through a node whose op type is in `stop_at`.
        """
        found = set(pending := list(tensors))
        while pending:
            for node in self.consumers(pending.pop()):
                if node.op_type not in stop_at:
                    pending += set(names_written(node)) - found
                    found.update(names_written(node))
        return found

    def subgraph(self, outputs: Iterable[str], given: Collection[str] = ()) -> Subgraph:
        """Find the nodes that compute the tensors `outputs`, and what those nodes read.

        The walk back through the graph stops at the model's inputs, and at the tensors that `given`
        names, whose values the caller has.
        """
        producers = self.producer_index
        pending = [producers[name] for name in outputs if name in producers]
        chosen, read = set(pending), dict[str, None]()
        while pending:
            for name in self.reads[pending.pop()]:
                if name in given or name not in producers:
                    read[name] = None
                elif producers[name] not in chosen:
                    chosen.add(producers[name])
                    pending.append(producers[name])
        outside = [name for name in read if producers.get(name) not in chosen]
        inputs = [name for name in outside if name in given or name in self.varying]
        weights = [name for name in read if name in self.weights]
        return Subgraph([self.nodes[at] for at in sorted(chosen)], inputs, weights)

    def model_of(
        self,
        nodes: Sequence[NodeProto],
        inputs: Iterable[ValueInfoProto],
        outputs: Iterable[ValueInfoProto],
    ) -> ModelProto:
        """Make an ONNX model of `nodes`, which declares the given `inputs` and `outputs`.

        It gets this model's opsets, and the weights that those nodes read.
        """
        whole = self.proto
        model = ModelProto(
            ir_version=max(whole.ir_version, _WEIGHTS_NEED_NO_INPUT),
            opset_import=whole.opset_import,
            functions=whole.functions,
        )
        graph, read = model.graph, {name: None for node in nodes for name in names_read(node)}
        graph.name = whole.graph.name or "model"
        graph.node.extend(nodes)
        graph.input.extend(inputs)
        graph.output.extend(outputs)
        held = self.weights.keys() - {info.name for info in graph.input}
        graph.initializer.extend(self.weights[name] for name in read if name in held)
        sparse = whole.graph.sparse_initializer
        graph.sparse_initializer.extend(one for one in sparse if one.values.name in read)
        return model

    def model(self, subgraph: Subgraph, inputs: Tensors, outputs: Iterable[str]) -> ModelProto:
        """Make an ONNX model of `subgraph`, which gives the tensors that `outputs` names.

        Its inputs are declared with the names, dtypes and shapes of the arrays in `inputs`.
        """
        as_onnx = helper.np_dtype_to_tensor_dtype
        declared = (
            helper.make_tensor_value_info(name, as_onnx(array.dtype), array.shape)
            for name, array in inputs.items()
        )
        untyped = (ValueInfoProto(name=name) for name in dict.fromkeys(outputs))
        return self.model_of(subgraph.nodes, declared, untyped)

    def values(self, tensors: Collection[str], inputs: Tensors) -> Tensors:
        """Compute the named `tensors` on the CPU, and return their values by name.

        `inputs` has the values of the model's inputs. It may also give values for inner tensors,
        which are then used as they are, unless their node must run for another of its outputs. A
        result that is not a tensor of numbers is left out. A failure raises `CpuError`.
        """
        subgraph = self.subgraph(tensors, inputs)
        made = {name for node in subgraph.nodes for name in node.output}
        inputs = {name: one for name, one in inputs.items() if name not in made}
        return CpuModel(self.model(subgraph, inputs, tensors), self.folder).run(inputs)


def constant_tensors(graph: GraphProto) -> dict[str, TensorProto]:
    """The graph's weights, and the `value` tensors of its Constant nodes, by name.

    Nested graphs are not searched, and a Constant in another form, such as `value_int`, is left
    out.
    """
    held = {
        node.output[0]: node.attribute[0].t
        for node in graph.node
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t")
    }
    return held | {weight.name: weight for weight in graph.initializer}


def prune(graph: GraphProto, *, inputs_too: bool = False) -> None:
    """Delete from `graph` the nodes and weights that no output depends on.

    With `inputs_too`, the inputs that no output depends on are deleted as well.
    """
    outputs = [info.name for info in graph.output]
    nodes = ModelGraph(ModelProto(), nodes=list(graph.node)).subgraph(outputs).nodes
    needed = {name for node in nodes for name in (*names_read(node), *node.output)}
    needed.update(outputs, () if inputs_too else (info.name for info in graph.input))
    replace_items(graph.node, nodes)
    for field in (graph.input, graph.initializer, graph.value_info):
        for at in reversed([n for n, one in enumerate(field) if one.name not in needed]):
            del field[at]  # in place, so that no weight is copied


def replace_items(field: Any, items: Iterable[object]) -> None:
    """Make `items` the contents of a repeated protobuf field. They may come from that field."""
    kept = list(items)
    del field[:]
    field.extend(kept)
