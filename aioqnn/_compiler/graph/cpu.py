"""Runs ONNX models on ONNX Runtime's CPU, whose answers are the reference."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx

from ..._model.arrays import Array, Tensors
from ..._onnxruntime import import_onnxruntime, message_of
from ..._subprocess.interruptions import interrupt_if_out_of_memory
from .loops import LoopLimit, has_loop


class CpuError(Exception):
    """ONNX Runtime cannot load the model, or run it on these inputs."""


class CpuModel:
    """An ONNX Runtime session that runs a model on the CPU exactly as written, unoptimised.

    It is made from a `ModelProto` or its bytes, whose external weights are in `folder`. With
    `simplified_to`, ONNX Runtime instead applies the basic optimisations that precede a compile,
    and writes the result to that path. A model that cannot be loaded raises `CpuError`. Running out
    of memory raises an `Interruption` instead, which ends the child's work.
    """

    def __init__(
        self,
        model: onnx.ModelProto | bytes,
        folder: Path | None = None,
        *,
        simplified_to: Path | None = None,
    ) -> None:
        onnxruntime = import_onnxruntime()
        options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
        options.log_severity_level = 4  # its warnings would be mistaken for the compiler's
        options.enable_cpu_mem_arena = False
        # Nodes then run in the model's order, so a tensor is freed soon after it has been reduced.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.graph_optimization_level = levels.ORT_DISABLE_ALL
        entries = {
            "load_model_format": "ONNX",
            "disable_quant_qdq": "1",  # its fused 8-bit kernels saturate on some CPUs
            "disable_prepacking": "1",
            "intra_op.allow_spinning": "0",
        }
        if folder:
            entries["model_external_initializers_file_folder_path"] = str(folder)
        if simplified_to:
            options.graph_optimization_level = levels.ORT_ENABLE_BASIC
            options.optimized_model_filepath = str(simplified_to)
            entries["optimized_model_external_initializers_file_name"] = f"{simplified_to.name}.w"
        for key, value in entries.items():
            options.add_session_config_entry(f"session.{key}", value)
        try:
            data = model if isinstance(model, bytes) else model.SerializeToString()
            self._session = onnxruntime.InferenceSession(
                data, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its errors share no base class
            raise _explained(error) from None
        self._limit = LoopLimit() if has_loop(data) else None

    def run(self, tensors: Mapping[str, Array]) -> Tensors:
        """Run the model, and return those of its outputs that are tensors of numbers, by name.

        The inputs are taken from `tensors` by name, and its other entries are ignored. A failure
        raises `CpuError`, and so does a model with a `Loop` that passes its time limit. Running out
        of memory raises an `Interruption` instead, which ends the child's work.
        """
        names = [output.name for output in self._session.get_outputs()]
        options = import_onnxruntime().RunOptions()
        try:
            feeds = {one.name: tensors[one.name] for one in self._session.get_inputs()}
            with self._limit.watching(options) if self._limit else nullcontext():
                results = self._session.run(names, feeds, options)
        except Exception as error:
            if self._limit and options.terminate:
                raise CpuError(self._limit.reason) from None
            raise _explained(error) from None
        return {
            name: result
            for name, result in zip(names, results, strict=True)
            if isinstance(result, np.ndarray) and result.dtype.kind in "biuf"
        }


def _explained(error: Exception) -> CpuError:
    """Turn one of ONNX Runtime's errors into a `CpuError` with a short message.

    If the error is a lack of memory, the child's work is interrupted instead.
    """
    interrupt_if_out_of_memory(error)
    return CpuError(" ".join(message_of(error).split())[:400].rstrip("."))
