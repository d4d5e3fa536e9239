"""The work of the child process that compiles ONNX, with ONNX Runtime's QNN provider.

The provider writes context binaries only for the HTP and GPU, and refuses a backend from an SDK
older than its own. For the others it writes a DLC file, which a second child composes.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..._qnn.library import open_library
from ..._qnn.system import GraphInfo
from ..._words import quoted
from ...errors import BackendNotFoundError, ModelError, QnnError
from .._model.checks import describe
from .._model.interface import GraphInterface, Ops
from .._model.model import Stages, Target
from .._model.source import Source
from .._onnx.dims import with_dims
from .._onnx.edits import edited, inferred_values, reason_to_edit
from .._onnx.epcontext import check_whole, contexts_in, unwrap
from .._onnx.interface import Link, onnx_interface
from .._onnx.opnames import trace_ops
from .._onnx.reader import Node, OnnxModel, Value, reading
from .._onnx.sizes import check_sizes, sized_tensors

#: The context binary's name in the scratch folder.
BINARY = "compiled.bin"

#: What ONNX Runtime logs when a shape noted in the file is not the one that the inputs lead to.
STALE_SHAPES = "Error merging shape info"

# Sizes inside a model grow as the square of its dims in attention. Below this they are not worth
# the time that it takes to infer them.
_LARGE_DIMS = 4096

_PROVIDER = "QNNExecutionProvider"
# What comes before the cause in ONNX Runtime's errors: a status, our path, a C++ function.
_PREAMBLE = (
    r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?"
    r"(\S+\.(h|cc):\d+ [^()]*\([^()]*\) (const )?)?"
)


class Translation(NamedTuple):
    """An ONNX model as a DLC file, in which tensors' names have lost their punctuation."""

    dlc: Path
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    ops: Ops

    def interface(self, label: str, graph: GraphInfo) -> GraphInterface:
        def links(values: Sequence[Value], natives: set[str]) -> list[tuple[Value, Link | None]]:
            names = [_plain(value.name) for value in values]
            if alike := [value.name for value in values if names.count(_plain(value.name)) > 1]:
                raise ModelError(
                    f"{label} has names that differ only in punctuation, which is lost when it "
                    f"is compiled for this backend: {quoted(alike)}. Rename them."
                )
            found = {_plain(native): Link(native) for native in natives}
            return [(value, found.get(name)) for value, name in zip(values, names, strict=True)]

        inputs = links(self.inputs, {tensor.name for tensor in graph.inputs})
        outputs = links(self.outputs, {tensor.name for tensor in graph.outputs})
        return onnx_interface(label, graph, inputs, outputs, self.ops)


def _plain(name: str) -> str:
    return re.sub(rb"\W", b"_", name.encode()).decode()


def translate(
    source: Source,
    label: str,
    dims: Mapping[str, int],
    target: Target,
    scratch: Path,
    stale: bool,
) -> tuple[GraphInterface | Translation, Stages]:
    """Write the context binary and give its graph, or else write a DLC file.

    With `stale`, the sizes that the file notes for all but its inputs are not believed.
    """
    stages = Stages()
    for left in (*scratch.glob("compiled*"), *scratch.glob("*.dlc"), scratch / "folder"):
        left.unlink(missing_ok=True)  # by an attempt that believed them
    with stages.timing("compile.import"):
        runtime, plugin = _import(label)
    ir_library = Path(plugin.get_qnn_htp_path().replace("QnnHtp.", "QnnIr."))
    direct = target.backend in ("htp", "gpu") and (
        open_library(target.library).api_version[:2] >= open_library(ir_library).api_version[:2]
    )
    options = {
        "enable_framework_op_trace": "1",
        "framework_op_trace_dir": str(scratch),
        "offload_graph_io_quantization": "0",  # or the Quantize at each edge stays on the CPU
    }
    if direct:
        options |= target.settings.compile_options() | {"backend_path": target.library}
        options |= {"soc_model": str(target.soc)} if target.soc else {}
        if "profiling_level" in options:
            options["profiling_file_path"] = str(scratch / "profile.csv")
    else:
        options |= {
            "backend_path": str(ir_library),
            "qnn_ir_backend_path": str(ir_library),
            "dump_qnn_ir_dlc": "1",
            "dump_qnn_ir_dlc_dir": str(scratch),
        }
    with source.open() as view, reading(view, label) as model, stages.timing("compile.onnx"):
        if math.prod(dims.values()) >= _LARGE_DIMS:
            check_sizes(label, sized_tensors(model, inferred_values(view, model, dims)), dims)
        session = _session_options(runtime, options, dims)
        try:
            given = _compiler_input(source, label, model, dims, session, scratch, stale)
            if direct:
                level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
                compiler = runtime.ModelCompiler(session, given, graph_optimization_level=level)
                compiler.compile_to_file(str(scratch / "compiled.onnx"))
            else:
                run = runtime.InferenceSession(given, session, enable_fallback=False)
        except QnnError:
            raise
        except Exception as error:  # its errors share no base class
            cause = re.sub(_PREAMBLE, "", str(error).strip())[:2000]
            if "Failed to finalize" in cause:  # its status, MEM_ALLOC, says nothing of the cause
                cause = "the backend cannot place one of its ops, or all of them together"
            raise ModelError(
                f"ONNX Runtime could not compile {label} for {target.describe()}: "
                f"{cause.rstrip('.')}. Check that it runs in ONNX Runtime on the CPU with these "
                "dims, and that the SoC has its ops and data types."
            ) from None
        if direct:
            return _collect_binary(label, model.nodes, target, scratch), stages
        _check_assignment(label, run.get_provider_graph_assignment_info())
        inputs = [with_dims(value, dims) for value in model.inputs]
        outputs = [_sizeless(value) if stale else with_dims(value, dims) for value in model.outputs]
        ops = _ops(scratch, model.nodes)
        return Translation(next(scratch.glob("*.dlc")), inputs, outputs, ops), stages


def _sizeless(value: Value) -> Value:
    return value._replace(shape=value.shape and (None,) * len(value.shape))


def _import(label: str) -> tuple[Any, Any]:
    try:
        import onnxruntime
        import onnxruntime_qnn

        onnxruntime.disable_telemetry_events()
        onnxruntime.set_default_logger_severity(0)  # QNN's own errors come at this level
        onnxruntime.register_execution_provider_library(
            _PROVIDER, onnxruntime_qnn.get_library_path()
        )
    except Exception as error:
        raise BackendNotFoundError(
            f"{label} has to be compiled, and ONNX Runtime's QNN provider, which does that, cannot "
            f"be loaded: {error}. Run `pip install -U onnxruntime-qnn` (aioqnn's qnn extra), or "
            "load a model that `aioqnn compile` wrote on another machine."
        ) from None
    return onnxruntime, onnxruntime_qnn


def _session_options(runtime: Any, options: dict[str, str], dims: Mapping[str, int]) -> Any:
    # The CPU fallback stays allowed, as only then does ONNX Runtime say which nodes need it.
    session = runtime.SessionOptions()
    session.log_severity_level = 2  # warnings, which is also what QNN is asked for
    session.add_session_config_entry("session.load_model_format", "ONNX")  # whatever the suffix
    session.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for name, size in dims.items():
        session.add_free_dimension_override_by_name(name, size)
    devices = [device for device in runtime.get_ep_devices() if device.ep_name == _PROVIDER]
    if not devices:
        raise BackendNotFoundError(
            "ONNX Runtime's QNN provider found no device on this machine. Run `aioqnn doctor`."
        )
    session.add_provider_for_devices(devices[:1], options)
    return session


def _compiler_input(
    source: Source,
    label: str,
    model: OnnxModel,
    dims: Mapping[str, int],
    session: Any,
    scratch: Path,
    stale: bool,
) -> str | bytes:
    """The model's path, or its bytes if they must be edited or the path cannot be passed."""
    assert source.path
    path = source.path
    if not all((path.parent / name).exists() for name in model.weight_files()):
        path = path.resolve()  # the model is a link, and its weights are beside its target
    reason = "notes shapes that its inputs do not lead to" if stale else reason_to_edit(model)
    if not reason and _is_unicode(path):
        return str(path)
    folder = path.parent
    if not _is_unicode(folder):
        (folder := scratch / "folder").symlink_to(path.parent)
    folder_key = "session.model_external_initializers_file_folder_path"
    session.add_session_config_entry(folder_key, str(folder))
    data = b"".join(source.chunks())
    return edited(data, f"{label} {reason}", model, dims, stale) if reason else data


def _is_unicode(path: Path) -> bool:
    return not re.search("[\ud800-\udfff]", str(path))


def _collect_binary(
    label: str, nodes: Sequence[Node], target: Target, scratch: Path
) -> GraphInterface:
    result = Source.of_file(scratch / "compiled.onnx")
    with result.open() as view, reading(view, result.label) as model:
        parts = [node.name for node in contexts_in(model)]
        others = [str(node) for node in model.nodes if node.op_type != "EPContext"]
        check_whole(label, parts[:1], others)
        wrapper = unwrap(model, result, label)._replace(ops=_ops(scratch, nodes))
    with wrapper.binary.open() as view:
        info = describe(view, f"the binary compiled from {label}", target.system_library)
    assert wrapper.binary.path
    wrapper.binary.path.rename(scratch / BINARY)
    return wrapper.interface(info)


def _check_assignment(label: str, subgraphs: Sequence[Any]) -> None:
    parts = [f"part {n}" for n, one in enumerate(subgraphs) if one.ep_name == _PROVIDER]
    nodes = [node for one in subgraphs if one.ep_name != _PROVIDER for node in one.get_nodes()]
    others = [f'{node.op_type} "{node.name}"' for node in nodes]
    check_whole(label, parts[:1] if others else parts, others)


def _ops(scratch: Path, nodes: Sequence[Node]) -> Ops:
    try:
        [graph] = json.loads((scratch / "qnn_op_trace.json").read_bytes())["subgraph_traces"]
        return trace_ops(graph["op_mappings"], nodes)
    except (OSError, ValueError, KeyError):
        return {}  # another version of the provider: profiles then show QNN's names
