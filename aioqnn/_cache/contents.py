"""Converts the compiler's output to the contents of a cache entry, and such contents to a model."""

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
    """Read the EPContext file that the compiler wrote at `path`, and return what to cache of it.

    For a model of one part, that is its context binary and a description of its graph. For several
    parts, it is the file itself and the binaries that it names. `label` names the model in errors.
    `system_library` is the path of QNN's System library, which reads binaries.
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
    """Turn the `contents` of a cache entry into a model called `name` that is ready to load.

    It is a `Model` if the entry holds one context binary, and a `SplitModel` if it holds an
    EPContext model of several parts. `system_library` is the path of QNN's System library, which
    reads the graphs in a context binary.
    """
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
