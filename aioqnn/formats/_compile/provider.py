"""Compiling one ONNX model to one graph with ONNX Runtime's QNN provider, in the child process.

The provider writes context binaries only for the HTP and GPU, and refuses a backend from an SDK
older than its own. For the others it writes a DLC file, which that backend then composes.
"""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._qnn.library import open_library
from ..._qnn.paths import in_ascii, narrow
from ..._qnn.system import GraphInfo, open_system
from ..._words import quoted
from ...errors import BackendNotFoundError, ModelError, QnnError
from .._model.checks import describe
from .._model.interface import GraphInterface, Ops
from .._model.model import Stages
from .._model.source import Source
from .._onnx.dims import with_dims
from .._onnx.interface import Link, onnx_interface
from .._onnx.opnames import trace_ops
from .._onnx.reader import OnnxModel, Value, reading
from . import composer
from .job import Job
from .plugin import PROVIDER
from .plugin import load_provider as load_provider

if TYPE_CHECKING:
    import onnx

# What comes before the cause in ONNX Runtime's errors: a status, our path, a C++ function.
_PREAMBLE = (
    r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?"
    r"(\S+\.(h|cc):\d+ [^()]*\([^()]*\) (const )?)?"
)


class Left(NamedTuple):
    """A node that the provider left to the CPU, as it is after ONNX Runtime's optimisers."""

    name: str
    outputs: tuple[str, ...]
    reason: str


class Refused(NamedTuple):
    """The provider did not take the model as one graph."""

    nodes: Sequence[Left]
    #: Outputs that no node computes at run time.
    outputs: Sequence[str] = ()


class Failed(NamedTuple):
    cause: str
    crashed: bool = False
    log: tuple[str, ...] = ()


def cause_of(error: Exception) -> str:
    """What one of ONNX Runtime's errors says. They share no base class."""
    cause = re.sub(_PREAMBLE, "", str(error).strip())[:2000]
    if "Failed to finalize" in cause:  # its status, MEM_ALLOC, says nothing of the cause
        return "the backend cannot place one of its ops, or all of them together"
    return cause.rstrip(".")


def session_options(job: Job, weights_folder: Path) -> Any:
    session = load_provider(job.label).runtime.SessionOptions()
    session.log_severity_level = 2  # warnings, which is also what QNN is asked for
    session.add_session_config_entry("session.load_model_format", "ONNX")
    folder_key = "session.model_external_initializers_file_folder_path"
    session.add_session_config_entry(folder_key, str(weights_folder))
    for name, size in job.dims.items():
        session.add_free_dimension_override_by_name(name, size)
    return session


def compile_graph(
    job: Job, model: "onnx.ModelProto", weights_folder: Path, binary: Path, stages: Stages
) -> GraphInterface | Refused | Failed:
    """Write the model's context binary, if the backend takes all of the model."""
    (runtime, ir_library), target = load_provider(job.label), job.target
    folder = binary.with_name("provider")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    # Libraries of an older SDK cannot be opened once the provider has loaded its own.
    library, _ = open_library(target.library), open_system(target.system_library)
    direct = target.backend in ("htp", "gpu") and (
        library.api_version[:2] >= open_library(ir_library).api_version[:2]
    )
    # The CPU fallback stays allowed, as only then does ONNX Runtime say which nodes need it.
    session = session_options(job, weights_folder)
    session.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    devices = [device for device in runtime.get_ep_devices() if device.ep_name == PROVIDER]
    if not devices:
        raise BackendNotFoundError(
            "ONNX Runtime's QNN provider found no device on this machine. Run `aioqnn doctor`."
        )
    with in_ascii(folder) as here:
        session.add_provider_for_devices(devices[:1], _options(job, here, direct, ir_library))
        try:
            data = model.SerializeToString()
            if direct:
                level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
                compiler = runtime.ModelCompiler(session, data, graph_optimization_level=level)
                compiler.compile_to_file(str(here / "compiled.onnx"))
            else:
                run = runtime.InferenceSession(data, session, enable_fallback=False)
        except Exception as error:
            return Failed(cause_of(error))
    with reading(memoryview(data), job.label) as given:
        if direct:
            return _collect_binary(job, given, folder, binary)
        subgraphs = run.get_provider_graph_assignment_info()
        return _compose(job, given, subgraphs, folder, binary, stages)


def _options(job: Job, folder: Path, direct: bool, ir_library: Path) -> dict[str, str | bytes]:
    target = job.target
    backend = narrow(target.library if direct else ir_library, "the backend's library")
    options: dict[str, str | bytes] = {
        "backend_path": backend,
        "enable_framework_op_trace": "1",
        "framework_op_trace_dir": str(folder),
        "offload_graph_io_quantization": "0",  # or the Quantize at each edge stays on the CPU
    }
    if not direct:
        return options | {
            "qnn_ir_backend_path": backend,
            "dump_qnn_ir_dlc": "1",
            "dump_qnn_ir_dlc_dir": str(folder),
        }
    options |= target.settings.compile_options()
    options |= {"soc_model": str(target.soc)} if target.soc else {}
    if "profiling_level" in options:
        options["profiling_file_path"] = str(folder / "profile.csv")
    return options


def _collect_binary(
    job: Job, given: OnnxModel, folder: Path, binary: Path
) -> GraphInterface | Refused:
    result = Source.of_file(folder / "compiled.onnx")
    with result.open() as view, reading(view, result.label) as model:
        contexts = [node for node in model.nodes if node.op_type == "EPContext"]
        others = [(one.name, one.outputs) for one in model.nodes if one.op_type != "EPContext"]
        computed = {name for node in model.nodes for name in node.outputs}
        fixed = [value.name for value in model.outputs if value.name not in computed]
        if others or fixed or len(contexts) != 1:
            return _refused(folder, others, fixed)
        attributes = {name: one.text(4) for name, one in contexts[0].attributes().items()}
        inputs, outputs, edges = model.inputs, model.outputs, contexts[0].inputs + tuple(computed)
    pairs = attributes.get("io_name_overrides", "").split(";")
    renamed = dict(pair.split("=", 1) for pair in pairs if "=" in pair)
    links = {name: Link(renamed.get(name, name)) for name in edges}
    (folder / attributes["ep_cache_context"]).replace(binary)
    sides = ([(value, links.get(value.name)) for value in side] for side in (inputs, outputs))
    graph = _graph_in(job, binary)
    return onnx_interface(job.label, graph, next(sides), next(sides), _ops(folder, given))


def _compose(
    job: Job, given: OnnxModel, subgraphs: Sequence[Any], folder: Path, binary: Path, stages: Stages
) -> GraphInterface | Refused | Failed:
    """In a DLC file, tensors' names have lost their punctuation."""
    left = [node for one in subgraphs if one.ep_name != PROVIDER for node in one.get_nodes()]
    if left or len(subgraphs) != 1:
        fixed = [] if subgraphs else [value.name for value in given.outputs]
        return _refused(folder, [(node.name, ()) for node in left], fixed)
    try:
        dlc = next(folder.glob("*.dlc"))
        stages += composer.compose(dlc, True, job.label, job.target, binary)[1]
    except QnnError as error:
        return Failed(error.args[0].rstrip("."))
    graph = _graph_in(job, binary)

    def links(values: Sequence[Value], natives: set[str]) -> list[tuple[Value, Link | None]]:
        names = [_plain(value.name) for value in values]
        if alike := [value.name for value in values if names.count(_plain(value.name)) > 1]:
            raise ModelError(
                f"{job.label} has names that differ only in punctuation, which is lost when it "
                f"is compiled for this backend: {quoted(alike)}. Rename them."
            )
        found = {_plain(native): Link(native) for native in natives}
        return [(with_dims(value, job.dims), found.get(_plain(value.name))) for value in values]

    inputs = links(given.inputs, {tensor.name for tensor in graph.inputs})
    outputs = links(given.outputs, {tensor.name for tensor in graph.outputs})
    if fixed := [value.name for value, link in outputs if link is None]:
        return Refused((), fixed)
    return onnx_interface(job.label, graph, inputs, outputs, _ops(folder, given))


def _plain(name: str) -> str:
    return re.sub(rb"\W", b"_", name.encode()).decode()


def _graph_in(job: Job, binary: Path) -> GraphInfo:
    with Source.of_file(binary).open() as view:
        label = f"the binary compiled from {job.label}"
        return describe(view, label, job.target.system_library).graphs[0]


def _trace(folder: Path) -> Any:
    return json.loads((folder / "qnn_op_trace.json").read_bytes())


def _refused(
    folder: Path, nodes: Sequence[tuple[str, tuple[str, ...]]], outputs: Sequence[str]
) -> Refused:
    try:
        reasons = {one["node_name"]: one["reason"] for one in _trace(folder)["unsupported_nodes"]}
    except (OSError, ValueError, KeyError):
        reasons = {}
    return Refused([Left(name, gives, reasons.get(name, "")) for name, gives in nodes], outputs)


def _ops(folder: Path, model: OnnxModel) -> Ops:
    try:
        [graph] = _trace(folder)["subgraph_traces"]
        return trace_ops(graph["op_mappings"], model.nodes)
    except (OSError, ValueError, KeyError):
        return {}  # another version of the provider: profiles then show QNN's names
