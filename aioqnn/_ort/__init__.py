"""ONNX Runtime's blocking interface, on top of `Graph`."""

from contextlib import AbstractContextManager
from typing import Any


def patch_onnxruntime(**load_options: Any) -> AbstractContextManager[None]:
    """Put the ONNX Runtime sessions that are made during the block, on any thread, on the NPU.

        with aioqnn.patch_onnxruntime():
            model = fastembed.TextEmbedding("sentence-transformers/all-MiniLM-L6-v2")

    They keep their class, act as an `InferenceSession` does for life, and gain `ready()` and
    `parts`. A model too small to pay for the trip stays on the CPU. `load_options` are those of
    `open_graph`, and each model takes from `dims` and `pad` the names that it has.
    """
    from .session import patched  # which imports ONNX Runtime

    return patched(load_options)
