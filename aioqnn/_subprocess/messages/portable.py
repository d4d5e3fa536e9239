"""Hands a model from one process to another."""

from pathlib import Path

from ..._model.model import Model
from ..._model.parts import HostPart, SplitModel
from ..._model.source import Source


def portable(model: Model | SplitModel, scratch: Path) -> Model | SplitModel:
    """Copy to `scratch` whatever bytes of a model a child process could not open by path."""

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
