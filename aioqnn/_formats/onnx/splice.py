"""Cuts some of an ONNX file's nodes out as a model of their own, by copying their bytes.

That is how the host parts of an EPContext model are made. It needs no `onnx` package, and copies
only the weights that those parts read.
"""

from collections.abc import Collection, Iterable, Sequence

from .reader import Node, OnnxModel, Value
from .wire import Message, Piece, field
from .writer import value_info


class Splicer:
    """Makes small ONNX models, each of some of `model`'s nodes and the constants that they read."""

    def __init__(self, model: OnnxModel) -> None:
        self._model, graph = model, model.graph
        declared = (info for number in (13, 12, 11) for info in graph.messages(number))
        self._declared = {info.text(1): info for info in declared if info.spans(2)}
        #: For each constant, its field number in a GraphProto and its encoded bytes.
        self.constants: dict[str, tuple[int, Piece]] = {
            name: (5, tensor.whole()) for name, tensor in model.initializers.items()
        }
        for sparse in graph.messages(15):
            self.constants |= {one.text(8): (15, sparse.whole()) for one in sparse.messages(1)}
        for node in model.nodes:
            if node.op_type == "Constant":
                self.constants |= dict.fromkeys(node.outputs, (1, node.whole()))

    def declares(self, name: str) -> bool:
        """Whether the original ONNX file declares the type of the tensor `name`."""
        return name in self._declared

    def cut(
        self, nodes: Sequence[Node], inputs: Iterable[Value], outputs: Collection[str]
    ) -> bytes:
        """Encode a new ONNX model of only these `nodes` of the original, with their constants.

        `inputs` describes the tensors that become its inputs, and `outputs` names those that become
        its outputs. Each keeps the type that the original file declares for it. If there is none,
        an input gets the dtype given in `inputs`, and an output is left untyped.
        """
        read = dict.fromkeys([*(name for node in nodes for name in node.reads()), *outputs])
        fields = [self.constants[name] for name in read if name in self.constants]
        fields += [(1, node.whole()) for node in nodes]
        fields += [(11, self._declaration(value)) for value in inputs]
        fields += [(12, self._declaration(Value(name, None, None))) for name in outputs]
        graph = [piece for number, data in fields for piece in field(number, data)]
        whole: Message = self._model.message
        # Before IR 4, every weight would have to be an input too.
        pieces = [*field(1, max(whole.integer(1), 4)), *field(7, *field(2, b"host"), *graph)]
        for number in (8, 25):  # opsets and functions
            for message in whole.messages(number):
                pieces += field(number, message.whole())
        return b"".join(pieces)

    def _declaration(self, value: Value) -> Piece:
        if value.name in self._declared:
            return self._declared[value.name].whole()
        return b"".join(value_info(value.name, value.dtype, None))
