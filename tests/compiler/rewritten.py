"""Small graphs in ONNX's text form, rewritten, and run on the CPU or the emulator."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime

from aioqnn._compiler.simplify import prepared
from aioqnn._formats.onnx.reader import reading
from aioqnn._model.source import Source


def model(text, opset=21, **weights):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}')
    for name, value in weights.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return proto


def rewritten(given, backend="htp", dims=None, **options):
    source = Source.of(given.SerializeToString() if isinstance(given, onnx.ModelProto) else given)
    with source.open() as view, reading(view, "it") as read:
        return prepared(source, read, dims or {}, backend, **options)


def on_cpu(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def on_emulator(runs):
    """The outputs, or the error, of each (model, inputs) wholly on the HTP, from one process."""
    request = pickle.dumps([(proto.SerializeToString(), inputs) for proto, inputs in runs])
    done = subprocess.run([sys.executable, __file__], input=request, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def _serve(runs):
    import onnxruntime_qnn as plugin

    onnxruntime.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    devices = [one for one in onnxruntime.get_ep_devices() if one.ep_name == plugin.EP_NAME]
    settings = {"backend_path": plugin.get_qnn_htp_path(), "soc_model": "60"}
    first = None  # while it lives the library stays loaded, which is most of a small run's cost
    for data, inputs in runs:
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_provider_for_devices(devices, settings | {"offload_graph_io_quantization": "0"})
        try:
            session = onnxruntime.InferenceSession(data, options, enable_fallback=False)
            first = first or session
            yield session.run(None, inputs)
        except Exception as error:
            yield str(error)


if __name__ == "__main__":
    import os

    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # the libraries print
        pickle.dump(list(_serve(pickle.load(sys.stdin.buffer))), reply)
