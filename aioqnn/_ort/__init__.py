"""ONNX Runtime's blocking interface, on top of `Graph`."""

from contextlib import AbstractContextManager
from typing import Any


def patch_onnxruntime(**load_options: Any) -> AbstractContextManager[None]:
    """Run on the NPU every ONNX Runtime session that is created during the block, on any thread.

        with aioqnn.patch_onnxruntime():
            model = fastembed.TextEmbedding("sentence-transformers/all-MiniLM-L6-v2")

    Those sessions keep ONNX Runtime's class, but behave like `aioqnn.InferenceSession`, even after
    the block has ended. They gain `ready()`, which waits for pending compiles, and `parts`, which
    says what runs where. The NPU would not speed up a model of under 3 MB on a call of under 4,096
    input values, so such calls stay on the CPU, unless you give ``fallback=None``, `verify` or
    `sha256`.

    `load_options` are the keyword arguments of `open_graph`. Each model takes from `dims` and `pad`
    only the names that it has.
    """
    from .session import patched  # which imports ONNX Runtime

    return patched(load_options)
