"""Tells whether a model has custom ops, which only its own `SessionOptions` can supply."""

from contextlib import suppress

from .._formats.onnx.reader import reading
from .._model.source import Source
from .._onnxruntime import ON_HOST, import_onnxruntime, message_of
from ..errors import ModelError, UnsupportedError
from .placeholder import unoptimized

#: ONNX Runtime's own. It lists them all in each model that it saves.
_OWN_DOMAINS = {
    "",
    "ai.onnx",
    "ai.onnx.ml",
    "ai.onnx.preview.training",
    "ai.onnx.training",
    "com.microsoft",
    "com.microsoft.experimental",
    "com.microsoft.nchwc",
    "com.ms.internal.nhwc",
    "org.pytorch.aten",
}


def refuse_custom_ops(source: str | bytes) -> None:
    """Raise UnsupportedError if the ONNX model `source`, a path or bytes, needs custom ops.

    Only the user's `SessionOptions` could supply those, and aioqnn cannot use them. A domain that
    ONNX Runtime does not own may also hold functions that the model defines itself. So a model that
    names one is loaded on the CPU without those options, and any failure of that load is put down
    to custom ops.
    """
    if _domains(source) <= _OWN_DOMAINS:
        return
    runtime, cpu = import_onnxruntime(), ["CPUExecutionProvider"]
    try:
        runtime.InferenceSession(source, unoptimized(), cpu, enable_fallback=False, **ON_HOST)
    except Exception as error:  # its errors have no base class of their own
        raise UnsupportedError(
            f"it needs the custom ops of its SessionOptions. Without them: {message_of(error)}."
        ) from None


def _domains(source: str | bytes) -> set[str]:
    with suppress(ModelError), Source.of(source).open() as view, reading(view, "") as model:
        return {opset.text(1) for opset in model.message.messages(8)}
    return set()
