"""Reads an EPContext model of several parts, and works out what runs where and in which order."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

from ..._model.interface import Port
from ..._model.model import Model
from ..._model.parts import HOST, HostPart, NpuPart, PartNotes, SplitModel
from ..._model.source import Source
from ..._qnn.system import BinaryInfo
from ..._qnn.tensors import NativeTensor
from ..._words import quoted
from ...errors import ModelError
from ...profile._details import OpTable, table_of
from ...tensor import TensorInfo
from .boundary import boundary_of
from .dims import checked_dims, with_dims
from .epcontext import Binaries, ContextNode, notes_in, quantized_inputs_in, rows_noted_in
from .interface import Link, dtype_of, onnx_interface
from .names import users_name
from .reader import Node, OnnxModel, Value
from .splice import Splicer
from .weights import with_real_weights
from .wire import DamagedError

_AS_GIVEN = "the compiled model has these nodes outside its QNN graphs"


def read_split(
    model: OnnxModel,
    binaries: Binaries,
    describe: Callable[[Source], BinaryInfo],
    dims: Mapping[str, int] | None = None,
    *,
    to_run: bool = True,
) -> SplitModel:
    """Read an EPContext model of several parts, with the parts in the order in which they must run.

    `binaries` collects the context binaries that the model embeds or names, and `describe` is a
    function that reads the graphs in one. The nodes outside those graphs become small ONNX models
    for the host.

    `dims` gives lengths to the open dimensions of inputs that only host parts read, and
    `InputError` is raised if one is missing. If `to_run` is false, the model is only being
    inspected, so `dims` is ignored and those dimensions stay open.
    """
    source, label = binaries.wrapper, binaries.label
    boundary, splicer, notes = boundary_of(model), Splicer(model), notes_in(model)
    contexts = {
        id(node): ContextNode.of(node, binaries, boundary.aliases)
        for node in boundary.nodes
        if node.op_type == "EPContext"
    }
    infos = [describe(binary) for binary in binaries.found]
    values = {value.name: value for value in (*model.inner_values(), *model.outputs, *model.inputs)}
    on_npu: dict[str, TensorInfo] = {}

    def npu_part(context: ContextNode, name: str) -> NpuPart:
        index, graph = context.find_graph(label, infos)

        def links(
            edges: Sequence[str], side: Sequence[NativeTensor]
        ) -> list[tuple[Value, Link | None]]:
            tensors = {tensor.name: tensor for tensor in side}
            pairs: list[tuple[Value, Link | None]] = []
            for edge, native in zip(edges, context.native_names(edges, tensors), strict=True):
                value = values.get(edge) or Value(edge, None, None)
                if value.dtype is None and native in tensors:
                    value = value._replace(dtype=tensors[native].storage_dtype)
                pairs.append((value, Link(native)))
            return pairs

        ops = notes.ops.get(context.name, {})
        found = onnx_interface(
            label,
            graph,
            links(context.inputs, graph.inputs),
            links(context.outputs, graph.outputs),
            ops,
        )
        on_npu.update({port.info.name: port.info for port in (*found.inputs, *found.outputs)})
        nodes = notes.nodes.get(context.name) or dict.fromkeys(one for one, _ in ops.values())
        work = notes.multiplications.get(context.name)
        return NpuPart(index, found._replace(name=name), tuple(nodes), work)

    entering = {link.native for _, link in boundary.inputs if link}
    leaving = [link.native for _, link in boundary.outputs]
    steps = _in_order(boundary.nodes, entering, set(splicer.constants))
    written = {name for node in boundary.nodes for name in node.outputs}
    if unwritten := [name for name in leaving if name not in written]:
        if not all(name in entering or name in splicer.constants for name in unwritten):
            raise DamagedError(f"nothing gives its outputs {quoted(unwritten)}")
        if not steps or not isinstance(steps[-1], list):
            steps.append([])
    npu = {
        place: npu_part(contexts[id(step)], f"part {place + 1}")
        for place, step in enumerate(steps)
        if not isinstance(step, list)
    }

    def host_input(name: str) -> Value:
        if not splicer.declares(name) and name not in on_npu:
            raise ModelError(
                f'{label} does not give the type of "{name}", which passes between two of its '
                "parts. Save it again after onnx.shape_inference.infer_shapes."
            )
        return Value(name, on_npu[name].dtype if name in on_npu else None, None)

    def host_part(nodes: list[Node], needed: set[str], also: Sequence[str]) -> HostPart:
        """Cut `nodes` out of the model as a part for the host.

        Its outputs are those of its tensors that are `needed` later, and the ones in `also`. Those
        are outputs of the whole model that no node computes, because they are inputs or constants.
        """
        own = dict.fromkeys(name for node in nodes for name in node.outputs if name)
        read = dict.fromkeys([*(name for node in nodes for name in node.reads()), *also])
        inputs = [name for name in read if name not in own and name in written | entering]
        outputs = [*(name for name in own if name in needed), *also]
        cut = splicer.cut(nodes, map(host_input, inputs), outputs)
        onnx, folder = with_real_weights(cut, source, model.weight_files())
        return _host_part(onnx, inputs, outputs, nodes, notes)._replace(weights_folder=folder)

    parts: deque[NpuPart | HostPart] = deque()
    needed = set(leaving)
    for place, step in reversed([*enumerate(steps)]):
        if isinstance(step, list):
            part = host_part(step, needed, unwritten if place == len(steps) - 1 else ())
            if part.outputs:
                needed.update(part.inputs)
                parts.appendleft(part)
        else:
            needed.update(step.inputs)
            parts.appendleft(npu[place])

    def fixed(value: Value, link: Link | None) -> Value:
        info = on_npu.get(link.native) if link else None
        return value._replace(shape=info.shape) if info else value

    given = [fixed(value, link) for value, link in boundary.inputs]
    sizes = checked_dims(label, given, dims) if to_run else {}
    refusing = quantized_inputs_in(model)

    def port(value: Value, link: Link | None) -> Port:
        dtype, value = dtype_of(label, value), with_dims(fixed(value, link), sizes)
        shape = (None,) if value.shape is None else value.shape
        quantization = link.quantization if link else None
        storage = on_npu[link.native].dtype if link and quantization else dtype
        sized = tuple(size if isinstance(size, int) else None for size in shape)
        info = TensorInfo(value.name, sized, dtype, storage, quantization)
        return Port(info, link.native if link else None, value.name in refusing)

    used = sorted({part.binary for part in npu.values()})
    return SplitModel(
        source.name,
        tuple(port(*pair) for pair in boundary.inputs),
        tuple(port(*pair) for pair in boundary.outputs),
        tuple(
            Model(
                source.name,
                binaries.found[index],
                infos[index],
                tuple(part.graph for part in npu.values() if part.binary == index),
            )
            for index in used
        ),
        tuple(
            part._replace(binary=used.index(part.binary)) if isinstance(part, NpuPart) else part
            for part in parts
        ),
        source,
        max((context.spill_fill for context in contexts.values()), default=0),
        origins=tuple(file.path for file in (source, *binaries.found) if file.path),
        rows=rows_noted_in(model),
    )


def _host_part(
    onnx: Source, inputs: list[str], outputs: list[str], nodes: list[Node], notes: PartNotes
) -> HostPart:
    """Describe a part that runs on the host: its ops, its work, and why it is there.

    `onnx` is the part as an ONNX model of its own, made of `nodes`, with the tensors named in
    `inputs` and `outputs`. `notes` is what the compiler recorded about the whole model's parts.
    """
    names = [node.name or "".join(node.outputs[:1]) for node in nodes]
    ops = {name: (users_name(name), node.op_type) for name, node in zip(names, nodes, strict=True)}
    reasons = [*dict.fromkeys(notes.reasons[name] for name in names if name in notes.reasons)]
    if not nodes:
        reasons = [f"the outputs {quoted(outputs)} are constants or inputs passed straight through"]
    more = [f"and {len(reasons) - 3} more reasons"] if len(reasons) > 3 else []
    reason = "; ".join(reasons[:3] + more) or _AS_GIVEN
    own = tuple(dict.fromkeys(map(users_name, names)))
    table = OpTable(ops, table_of(notes.ops.get(HOST, {})).details)
    counts = notes.multiplications
    work = sum(counts.get(name, 0) for name in names) if counts else None
    return HostPart(onnx, tuple(inputs), tuple(outputs), own, table, reason, multiplications=work)


def _in_order(
    nodes: Sequence[Node], given: set[str], constants: set[str]
) -> list[Node | list[Node]]:
    """Sort a model's `nodes` into an order in which they can run, grouped into parts.

    Each item of the result is an EPContext node for the NPU, or a list of nodes that the host runs
    together. The order starts on the NPU if it can, and switches sides only when no node is ready
    on the current one. The file's own order is no guide, since Qualcomm AI Hub's models are not
    sorted.

    `given` names the model's inputs and `constants` its constant tensors, which no node has to
    compute. It raises `DamagedError` if a node's input comes from nowhere, if an EPContext node
    reads a constant, or if nodes form a circle.
    """
    written = {name for node in nodes for name in node.outputs if name}
    waiting: dict[str, list[int]] = defaultdict(list)
    lacking = []
    ready: dict[bool, deque[int]] = {True: deque(), False: deque()}  # by whether it is on the NPU
    for index, node in enumerate(nodes):
        if absent := [
            name
            for name in node.inputs
            if name and name not in written and name not in given and name not in constants
        ]:
            raise DamagedError(f"nothing gives {quoted(absent)} to {node}")
        if node.op_type == "EPContext" and not constants.isdisjoint(node.inputs):
            raise DamagedError(f"{node} takes a constant, which its binary should hold")
        awaited = written.intersection(node.reads())
        lacking.append(len(awaited))
        for name in awaited:
            waiting[name].append(index)
        if not awaited:
            ready[node.op_type == "EPContext"].append(index)
    steps: list[Node | list[Node]] = []
    on_npu = True
    while any(ready.values()):
        run = []
        while ready[on_npu]:
            run.append(node := nodes[ready[on_npu].popleft()])
            for index in (index for name in node.outputs for index in waiting.pop(name, ())):
                lacking[index] -= 1
                if not lacking[index]:
                    ready[nodes[index].op_type == "EPContext"].append(index)
        steps += run if on_npu or not run else [run]
        on_npu = not on_npu
    if any(lacking):
        raise DamagedError("its nodes form a circle")
    return steps
