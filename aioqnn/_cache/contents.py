"""Converts the compiler's output to the contents of a cache entry, and those to a model."""

from pathlib import Path

from .._formats.binary import describe
from .._formats.onnx.epcontext import Binaries, read_wrapper
from .._formats.onnx.reader import reading
from .._formats.onnx.split import read_split
from .._model.interface import named
from .._model.model import Model
from .._model.parts import SplitModel
from .._model.source import Source
from .entry import Contents


def contents_of(path: Path, label: str, system_library: str) -> Contents:
    """What the cache should keep of the EPContext file at `path`, compiled from the model `label`.

    For a model of one part that is only its context binary.
    """
    source = Source.of_file(path)
    binaries = Binaries(source, label)
    with source.open() as view, reading(view, source.label) as model:
        wrapper = read_wrapper(model, binaries)
    if wrapper is None:
        return Contents(source, files=binaries.files)
    info = describe(wrapper.binary, f"the binary compiled from {label}", system_library)
    return Contents(wrapper.binary, (wrapper.interface(info),))


def model_of(contents: Contents, name: str, system_library: str) -> Model | SplitModel:
    """Describe the contents of a cache entry as a model that is ready to load."""
    main = contents.main
    if contents.files is None:
        info = describe(main, main.label, system_library)
        return Model(name, main, info, named(contents.graphs, name))
    with main.open() as view, reading(view, main.label) as model:
        split = read_split(
            model,
            Binaries(main, name, contents.files),
            lambda binary: describe(binary, binary.label, system_library),
        )
    return split._replace(name=name)
