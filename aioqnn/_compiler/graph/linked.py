"""Gives ONNX Runtime a model whose external weights may be behind links.

It needs the onnx package only for those, since running a compiled model otherwise does not.
"""

from collections.abc import Collection
from pathlib import Path

from ..._model.source import Source
from ...errors import UnsupportedError


def with_weights_folder(
    part: Source, whole: Source, files: Collection[str]
) -> tuple[Source, Path | None]:
    """`part` as ONNX Runtime can load it, and the folder of its external weights if it has any.

    `part` is all or some of the model `whole`, which keeps its weights in `files`.
    """
    if not (files and whole.path):
        return part, None
    folder, names = whole.real_files(files, "weights")
    if all(name == real for name, real in names.items()):
        return part, folder
    try:
        from onnx import load_model_from_string

        from .weights import locate
    except ImportError:
        raise UnsupportedError(
            f"{whole.label} has weights behind links, and reading those takes "
            "`pip install onnx` (aioqnn's qnn extra)."
        ) from None
    proto = load_model_from_string(b"".join(part.chunks()))
    folder = locate(proto, whole)
    return Source.of(proto.SerializeToString()), folder
