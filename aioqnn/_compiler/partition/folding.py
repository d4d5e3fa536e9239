"""Uses ONNX Runtime to fold a model's constants, and to infer every other tensor's type."""

from pathlib import Path

import onnx

from ..._subprocess.messages.spec import CompileSpec
from ..graph.model import ModelGraph
from ..graph.weights import embed
from ..provider.compile import session_options
from ..provider.plugin import load_provider
from .groups import PartitionGraph


def partition_graph(spec: CompileSpec, whole: ModelGraph, scratch: Path) -> PartitionGraph:
    """Build the graph from which a model's parts are cut.

    Its constants are folded, and each tensor's type is known. `whole` is the model, and `spec` has
    its name and dimensions. ONNX Runtime optimises a copy of it in the folder `scratch`, and only
    values and types are taken from that, so the nodes remain the user's. If the CPU cannot load the
    model, ONNX Runtime's error is raised.
    """
    runtime, path = load_provider(spec.label).runtime, scratch / "folded.onnx"
    graph, inner = whole.proto.graph, whole.producer_index
    # Every inner tensor is made an output, so that no optimiser removes it and its type is known.
    count, outputs = len(graph.output), {one.name for one in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner if name not in outputs)
    data = whole.proto.SerializeToString()
    del graph.output[count:]
    session = session_options(spec, whole.folder)
    session.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session.intra_op_num_threads = 1
    session.optimized_model_filepath = str(path)
    session.add_session_config_entry("session.disable_prepacking", "1")
    session.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "folded.data"
    )
    runtime.InferenceSession(data, session, ["CPUExecutionProvider"], enable_fallback=False)
    result = onnx.load(path, load_external_data=False).graph
    types = {one.name: one.type for one in (*graph.input, *result.input, *result.output)}
    for kind in types.values():
        for dim in kind.tensor_type.shape.dim:
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.ClearField("value")
    folded = {tensor.name: tensor for tensor in result.initializer if tensor.name in inner}
    partition = PartitionGraph(whole, types, folded)
    for name in folded.keys() & set(partition.outputs).union(*partition.reads):
        embed(folded[name], scratch)
    path.unlink()
    (scratch / "folded.data").unlink(missing_ok=True)
    return partition
