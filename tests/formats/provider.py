"""ONNX Runtime's QNN provider, used as its own users do, as a reference and a source of files.

Each use is a process, since the provider changes the backend's process-wide settings.
"""

import pickle
import subprocess
import sys
from pathlib import Path


def run(model, inputs, **settings):
    """The outputs by name for each mapping in `inputs`."""
    return _in_child("run", str(Path(model)), inputs, settings)


def compile_to(model, output, *, embed=False, **settings):
    """An EPContext model, by default with Quantize and Dequantize nodes at its edges."""
    _in_child("compile", str(Path(model)), str(output), embed, settings)
    return output


def dlc(model, folder, **settings):
    folder.mkdir()
    settings |= {"dump_qnn_ir_dlc": "1", "dump_qnn_ir_dlc_dir": str(folder)}
    run(model, [], **settings)
    return next(folder.glob("*.dlc"))


def _in_child(*request):
    done = subprocess.run(
        [sys.executable, __file__], input=pickle.dumps(request), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def _options(ort, settings):
    import onnxruntime_qnn as plugin

    ort.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    options = ort.SessionOptions()
    if settings.pop("whole", False):
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for name, size in settings.pop("dims", {}).items():
        options.add_free_dimension_override_by_name(name, size)
    htp = plugin.get_qnn_htp_path()
    if "dump_qnn_ir_dlc" in settings:
        settings["qnn_ir_backend_path"] = htp.replace("QnnHtp", "QnnIr")
    devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.EP_NAME]
    options.add_provider_for_devices(devices, {"backend_path": htp, "soc_model": "60"} | settings)
    return options


def _serve(verb, model, *arguments):
    import onnxruntime as ort

    options = _options(ort, arguments[-1])
    if verb == "compile":
        output, embed, _ = arguments
        level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        ort.ModelCompiler(options, model, embed, graph_optimization_level=level).compile_to_file(
            output
        )
        return None
    session = ort.InferenceSession(model, options, enable_fallback=False)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(names, one), strict=True)) for one in arguments[0]]


if __name__ == "__main__":
    import os

    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # the libraries print
        pickle.dump(_serve(*pickle.load(sys.stdin.buffer)), reply)
