"""Feeds bytes to everything that aioqnn parses itself, which may only raise a `QnnError`.

To fuzz: ``pip install atheris``, then ``python -m tests.formats.parsers FOLDER`` with some small
models in that folder.
"""

from contextlib import suppress

import numpy as np


def parse(data):
    from aioqnn import QnnError
    from aioqnn._cache import entry
    from aioqnn._formats.onnx import dims, reader, sizes
    from aioqnn._model.source import Source
    from aioqnn._prepare import load as prepare
    from aioqnn._qnn.system import BinaryInfo, GraphInfo
    from aioqnn._qnn.tensors import NativeTensor

    source = Source.of(data)
    with suppress(QnnError):
        entry.describe(source)
    with suppress(QnnError):
        found = prepare.examine(source, None)
        if found.plain_onnx:
            with source.open() as view, reader.reading(view, "it") as model:
                model.function_nodes()
            sizes.check_sizes("it", found.plain_onnx.tensors, {"rows": 1})
            dims.checked_dims("it", found.plain_onnx.inputs, {"rows": 1})
        if wrapper := found.wrapper:
            # Stands in for QNN's own parser, with the tensors that the wrapper expects.
            inputs, outputs = (
                tuple(NativeTensor(0, link.native, 0, 0x0408, (1, 3)) for _, link in side if link)
                for side in (wrapper.inputs, wrapper.outputs)
            )
            graphs = (GraphInfo("graph", inputs, outputs),)
            graph = wrapper.interface(BinaryInfo(6, "", (2, 0, 0), None, None, graphs, ()))
            for port in graph.inputs + graph.outputs:
                assert isinstance(port.info.dtype, np.dtype)
                assert all(type(size) is int and size >= 0 for size in port.info.shape)


if __name__ == "__main__":
    import importlib
    import sys

    import atheris

    with atheris.instrument_imports(
        include=["aioqnn._formats", "aioqnn._cache", "aioqnn._prepare"]
    ):
        importlib.import_module("aioqnn._prepare.compile")  # which imports every parser
    atheris.Setup(sys.argv, parse)
    atheris.Fuzz()
