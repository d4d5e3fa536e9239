"""Compiling one ONNX model to one graph with ONNX Runtime's QNN provider, in the child process.

The provider writes context binaries only for the HTP and GPU, and refuses a backend from an SDK
older than its own. For the others it writes a DLC file, which that backend then composes.
"""

import shutil
from pathlib import Path
from typing import Any

import onnx

from ..._formats.onnx.reader import reading
from ..._model.interface import GraphInterface
from ..._model.model import Stages
from ..._onnxruntime import message_of
from ..._qnn.library import open_library
from ..._qnn.paths import in_ascii, narrow
from ..._qnn.system import open_system
from ..._subprocess.interruptions import interrupt_if_logged, interrupt_if_out_of_memory
from ..._subprocess.messages.spec import CompileSpec
from ...errors import BackendNotFoundError
from .details import with_details
from .plugin import PROVIDER, load_provider
from .results import Failed, Refused, collect_binary, compose, unassigned_nodes


def cause_of(error: Exception) -> str:
    """A short phrase that says what caused one of ONNX Runtime's errors, for use in a message.

    Running out of memory is not the model's fault, so it interrupts the child's work instead.
    """
    interrupt_if_out_of_memory(error)
    cause = message_of(error)
    if "Failed to finalize" in cause:  # its status, MEM_ALLOC, says nothing of the cause
        return "the backend cannot place one of its ops, or all of them together"
    return cause


def session_options(spec: CompileSpec, weights_folder: Path) -> Any:
    """Make ONNX Runtime's `SessionOptions` for the model of `spec`, with its open dimensions fixed.

    The model's external weights are read from `weights_folder`.
    """
    session = load_provider(spec.label).runtime.SessionOptions()
    session.log_severity_level = 2  # warnings, which is also what QNN is asked for
    session.add_session_config_entry("session.load_model_format", "ONNX")
    folder_key = "session.model_external_initializers_file_folder_path"
    session.add_session_config_entry(folder_key, str(weights_folder))
    for name, size in spec.dims.items():
        session.add_free_dimension_override_by_name(name, size)
    return session


def compile_graph(
    spec: CompileSpec, model: onnx.ModelProto, weights_folder: Path, binary: Path, stages: Stages
) -> GraphInterface | Refused | Failed:
    """Compile `model` as one graph, as `spec` says, and write its context binary to `binary`.

    Its external weights are in `weights_folder`, and the timings of steps are added to `stages`.
    Returns the graph's inputs, outputs and ops. It returns `Refused` instead if the backend does
    not take all of the model, and `Failed` if the compile gives an error.
    """
    runtime, direct = load_provider(spec.label).runtime, provider_drives_backend(spec)
    folder = _emptied(binary.with_name("provider"))
    with in_ascii(folder) as here:
        session = _provider_session(spec, weights_folder, _options(spec, here, direct, not direct))
        try:
            data = model.SerializeToString()
            if direct:
                level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
                compiler = runtime.ModelCompiler(session, data, graph_optimization_level=level)
                compiler.compile_to_file(str(here / "compiled.onnx"))
            else:
                run = runtime.InferenceSession(data, session, enable_fallback=False)
        except Exception as error:
            interrupt_if_logged(str(error))
            return Failed(cause_of(error))
    result: GraphInterface | Refused | Failed
    with reading(memoryview(data), spec.label) as given:
        if direct:
            result = collect_binary(spec, given, folder, binary)
        else:
            subgraphs = run.get_provider_graph_assignment_info()
            result = compose(spec, given, subgraphs, folder, binary, stages)
    if not isinstance(result, GraphInterface):
        return result
    dump = next(folder.glob("*[0-9].json"), None)
    return result._replace(ops=with_details(result.ops, dump, model.graph.node))


def ask_for_refusals(
    spec: CompileSpec, model: onnx.ModelProto, weights_folder: Path, scratch: Path
) -> Refused:
    """Ask which nodes of `model` the backend refuses, without waiting for it to compile the others.

    `spec` gives the target, and `weights_folder` holds the model's external weights. ONNX Runtime's
    QNN provider is told to write a DLC file under the folder `scratch`, for which the backend only
    validates nodes. Returns the refused nodes, each with its reason. The list is also empty if the
    attempt fails. For a target whose compile goes through a DLC file anyway, nothing is asked, and
    the list is empty.
    """
    if not provider_drives_backend(spec):
        return Refused(())  # `compile_graph` is as quick
    runtime, folder = load_provider(spec.label).runtime, _emptied(scratch / "provider")
    with in_ascii(folder) as here:
        session = _provider_session(spec, weights_folder, _options(spec, here, True, True))
        try:
            data = model.SerializeToString()
            run = runtime.InferenceSession(data, session, enable_fallback=False)
        except Exception as error:
            interrupt_if_logged(str(error))
            return Refused(())
    return unassigned_nodes(run.get_provider_graph_assignment_info(), folder)


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    return folder


def provider_drives_backend(spec: CompileSpec) -> bool:
    """Whether ONNX Runtime's QNN provider can itself write a context binary for `spec`.

    It can for the HTP and the GPU, unless their SDK is older than its own. Otherwise it writes a
    DLC file, which aioqnn then compiles. The first call opens the target's libraries.
    """
    target = spec.target
    # Libraries of an older SDK cannot be opened once the provider has loaded its own.
    library, _ = open_library(target.library), open_system(target.system_library)
    return target.backend in ("htp", "gpu") and (
        library.api_version[:2]
        >= open_library(load_provider(spec.label).ir_library).api_version[:2]
    )


def _provider_session(
    spec: CompileSpec, weights_folder: Path, options: dict[str, str | bytes]
) -> Any:
    """Make ONNX Runtime's `SessionOptions` for the model of `spec`, with the QNN provider selected.

    `options` are the provider's own, and `weights_folder` holds the model's external weights.
    Raises `BackendNotFoundError` if the provider finds no device.
    """
    # The CPU fallback stays allowed, as only then does ONNX Runtime say which nodes need it.
    runtime, session = load_provider(spec.label).runtime, session_options(spec, weights_folder)
    session.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    devices = [device for device in runtime.get_ep_devices() if device.ep_name == PROVIDER]
    if not devices:
        raise BackendNotFoundError(
            "ONNX Runtime's QNN provider found no device on this machine. Run `aioqnn doctor`."
        )
    session.add_provider_for_devices(devices[:1], options)
    return session


def _options(spec: CompileSpec, folder: Path, direct: bool, to_dlc: bool) -> dict[str, str | bytes]:
    """The options for ONNX Runtime's QNN provider, which make it write its files into `folder`.

    With `direct`, the provider loads the backend of the target in `spec`, with that target's
    settings. Otherwise it loads QNN's IR backend, a library that only saves a model as a DLC file.
    With `to_dlc`, the provider is told to write that file, which it can also do with `direct`.
    """
    target, ir_library = spec.target, load_provider(spec.label).ir_library
    options: dict[str, str | bytes] = {
        "backend_path": narrow(target.library if direct else ir_library, "the backend's library"),
        "enable_framework_op_trace": "1",
        "framework_op_trace_dir": str(folder),
        "dump_json_qnn_graph": "1",
        "json_qnn_graph_dir": str(folder),
        "offload_graph_io_quantization": "0",  # or the Quantize of each input stays on the CPU
    }
    if to_dlc:
        options |= {
            "qnn_ir_backend_path": narrow(ir_library, "the backend's library"),
            "dump_qnn_ir_dlc": "1",
            "dump_qnn_ir_dlc_dir": str(folder),
        }
    if direct:
        options |= target.settings.compile_options()
        options |= {"soc_model": str(target.soc)} if target.soc else {}
    if "profiling_level" in options:
        options["profiling_file_path"] = str(folder / "profile.csv")
    return options
