"""Makes a compiled model fit to be sent to a child process, which can read only files by path."""

from pathlib import Path

from ..._model.model import Model
from ..._model.parts import HostPart, SplitModel
from ..._model.source import Source


def portable(model: Model | SplitModel, scratch: Path) -> Model | SplitModel:
    """Return a copy of a compiled model that can be pickled and opened in a child process.

    Bytes that are in memory, or in a file that is held open and may be gone from its path, are
    written to the folder `scratch`. The EPContext file of a model of parts is left out.
    """

    def copied(source: Source) -> Source:
        if source.path and not source.descriptor:
            return source
        path = scratch / f"given-{len(list(scratch.glob('given-*')))}"
        with path.open("wb") as file:
            file.writelines(source.chunks())
        return Source.of_file(path)

    if isinstance(model, Model):
        return model._replace(binary=copied(model.binary))
    binaries = tuple(one._replace(binary=copied(one.binary)) for one in model.binaries)
    parts = tuple(
        part._replace(onnx=copied(part.onnx)) if isinstance(part, HostPart) else part
        for part in model.parts
    )
    return model._replace(binaries=binaries, parts=parts, wrapper=copied(Source.of(b"")))
