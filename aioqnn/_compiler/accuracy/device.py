"""Runs a compiled model on the backend from the child process, with blocking calls."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np

from ..._model.arrays import Array, Tensors
from ..._model.interface import GraphInterface, Port
from ..._model.model import Model, Target, open_to_load
from ..._model.parts import HostPart, SplitModel
from ..._qnn import handles, properties
from ..._qnn.status import OUT_OF_MEMORY, error_for
from ..._qnn.trial import run_on_arrays
from ..._subprocess.interruptions import (
    Interruption,
    interrupt_if_device_failed,
    is_memory_tight,
    out_of_memory,
)
from ..._subprocess.journal import Failure
from ...errors import DeviceFullError, DeviceLostError, QnnError
from ...tensor import TensorInfo
from ..dlc import start
from ..graph.cpu import CpuError, CpuModel

_LOW_PRIORITY = 0


class DeviceRunner:
    """Runs compiled models in the child process with blocking calls, for the accuracy check.

    It is made from a `Target`, whose backend it starts on first use.
    """

    def __init__(self, target: Target) -> None:
        self._target = target

    def run(self, model: Model | SplitModel, inputs: Tensors) -> Tensors | Failure:
        """Load a compiled model, run it on `inputs`, unload it, and return its outputs.

        An error in loading or running it is returned as a `Failure`, whose kind is "untried" if it
        could not be loaded. An error that is the machine's fault, such as a lack of memory, raises
        `Interruption` instead.
        """
        with ExitStack() as loaded:
            try:
                steps = self._load(model, loaded)
            except (QnnError, CpuError) as error:
                return _failure("untried", error)
            try:
                return _run_parts(model, steps, inputs)
            except (QnnError, CpuError) as error:
                return _failure("error", error)

    def _load(
        self, model: Model | SplitModel, loaded: ExitStack
    ) -> list[Callable[[Tensors], Tensors]]:
        """Load a compiled model, and return a function for each of its parts, which runs that part.

        Closing the stack `loaded` unloads the model again.
        """
        if isinstance(model, Model):
            return [self._graph_runner(model, self._context(model, loaded), model.graphs[0])]
        contexts = [self._context(binary, loaded) for binary in model.binaries]
        return [
            CpuModel(b"".join(part.onnx.chunks()), part.weights_folder).run
            if isinstance(part, HostPart)
            else self._graph_runner(model.binaries[part.binary], contexts[part.binary], part.graph)
            for part in model.parts
        ]

    def _context(self, model: Model, loaded: ExitStack) -> Any:
        library, backend, device = start(self._target)
        view = loaded.enter_context(open_to_load(model.binary, model.info))
        context = None
        if not self._target.emulated:  # other programs may be using the device
            try:
                low = [handles.context_priority(_LOW_PRIORITY)]
                context = handles.context_from_binary(library, backend, device, view, low)
            except DeviceLostError:
                raise
            except QnnError:  # platforms refuse a priority with various codes
                pass
        context = context or handles.context_from_binary(library, backend, device, view)
        loaded.callback(handles.free, library, "context", context)
        return context

    def _graph_runner(
        self, model: Model, context: Any, graph: GraphInterface
    ) -> Callable[[Tensors], Tensors]:
        library = start(self._target)[0]
        handle = handles.retrieve_graph(library, context, graph.native_name)
        if library.supports(properties.FINALIZE_AFTER_LOAD):
            handles.finalize_graph(library, handle)
        info = next(one for one in model.info.graphs if one.name == graph.native_name)

        def run(tensors: Tensors) -> Tensors:
            inputs = _to_native(graph.inputs, tensors)
            return _from_native(graph.outputs, run_on_arrays(library, handle, info, inputs))

        return run


def _run_parts(
    model: Model | SplitModel, steps: Sequence[Callable[[Tensors], Tensors]], inputs: Tensors
) -> Tensors:
    if isinstance(model, Model):
        return steps[0](inputs)
    edges = _to_native(model.inputs, inputs)
    for step in steps:
        edges |= step(edges)
    return _from_native(model.outputs, edges)


def _to_native(ports: Sequence[Port], tensors: Mapping[str, Array]) -> Tensors:
    """Convert the user's input `tensors` to the names and dtypes that the compiled graph uses.

    `ports` describes the graph's inputs. Floats are quantized if need be.
    """
    stored = {}
    for info, native in ((port.info, port.native) for port in ports if port.native is not None):
        values = tensors[info.name]
        if codes := _scale_and_zero_point(info):
            limits = np.iinfo(info.storage_dtype)
            values = np.clip(np.rint(values / codes[0]) + codes[1], limits.min, limits.max)
        with np.errstate(all="ignore"):
            stored[native] = np.asarray(values, info.storage_dtype, order="C")
    return stored


def _from_native(ports: Sequence[Port], stored: Mapping[str, Array]) -> Tensors:
    """Convert a compiled graph's raw outputs to the names, shapes and dtypes that the user sees.

    `stored` has the raw outputs under QNN's names, and `ports` describes them.
    """
    tensors = {}
    for info, native in ((port.info, port.native) for port in ports if port.native in stored):
        values = stored[native or ""]
        # A host node's output size can depend on the data, whatever size the model declares.
        if None not in info.shape and values.size == np.prod(info.shape):
            values = values.reshape(info.shape)
        if codes := _scale_and_zero_point(info):
            values = (values - codes[1]) * codes[0]
        tensors[info.name] = np.asarray(values, info.dtype)
    return tensors


def _scale_and_zero_point(info: TensorInfo) -> tuple[Array, Array] | None:
    """The scale and the zero point of a quantized tensor that the user sees as floats.

    They are shaped to broadcast against the tensor. Returns None for any other tensor.
    """
    if not (quantization := info.quantization) or info.dtype.kind != "f":
        return None
    shape = [-1 if axis == quantization.axis else 1 for axis in range(len(info.shape))]
    scale, zero = (
        np.array(one, np.float32).reshape(shape)
        for one in (quantization.scale, quantization.zero_point)
    )
    return scale, zero


def _failure(kind: Literal["error", "untried"], error: QnnError | CpuError) -> Failure:
    """Turn an error into a `Failure` that counts against the model.

    `kind` is "untried" if the model could not be loaded, and "error" if its run failed. An error
    that is the machine's fault, such as a lack of memory, interrupts the check instead.
    """
    if is_memory_tight():
        raise Interruption(out_of_memory())
    if isinstance(error, QnnError):
        if error.code == OUT_OF_MEMORY:  # the graph is finalized, so it is not about an op
            doing = "check the model"
            error = error_for(OUT_OF_MEMORY, who="the backend", doing=doing, error=DeviceFullError)
        interrupt_if_device_failed(error)
    return Failure(kind, str(error.args[0]).partition(". ")[0].rstrip("."))
