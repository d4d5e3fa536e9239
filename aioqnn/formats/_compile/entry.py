"""One file of the cache: the context binary, then its description as JSON, then a footer.

The binary comes first so that it maps on a page boundary. One file is replaced in one step,
so no reader can see half of an entry.
"""

import hashlib
import json
import struct
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from ..._atomic import replacing
from ...errors import ModelError
from ...tensor import Quantization, TensorInfo
from .._model.interface import GraphInterface, Port
from .._model.source import Source

#: It is part of the key, so that two versions of aioqnn can share a folder.
VERSION = 1
MAX_DESCRIPTION = 64 << 20

_MAGIC = b"aioqnn\r\n"
_FOOTER = struct.Struct("<32sQ8s")  # the SHA-256 of all before it, the JSON's size, the magic


def write(
    path: Path, binary: Source, graphs: Sequence[GraphInterface], about: dict[str, Any]
) -> str:
    """Give the entry's checksum."""
    described = [
        {
            **graph._asdict(),
            "inputs": [_port_to_json(port) for port in graph.inputs],
            "outputs": [_port_to_json(port) for port in graph.outputs],
        }
        for graph in graphs
    ]
    text = json.dumps({"version": VERSION, **about, "graphs": described}).encode()
    digest = hashlib.sha256()
    with replacing(path) as file:
        for part in (binary, Source.of(text)):
            for chunk in part.chunks():
                digest.update(chunk)
                file.write(chunk)
        file.write(_FOOTER.pack(digest.digest(), len(text), _MAGIC))
    return digest.hexdigest()


def describe(entry: Source) -> tuple[Source, dict[str, Any], str]:
    """The binary, the description and the checksum, which is not verified."""
    with entry.open() as view:
        body = len(view) - _FOOTER.size
        digest, size, magic = _FOOTER.unpack_from(view, body) if body > 0 else (b"", 0, b"")
        if magic != _MAGIC or size > min(body, MAX_DESCRIPTION):
            raise _damaged(entry)
        text = bytes(view[body - size : body])
    try:
        description = json.loads(text)
    except (ValueError, RecursionError):
        raise _damaged(entry) from None
    if not isinstance(description, dict) or description.get("version") != VERSION:
        raise _damaged(entry)
    return entry.part(0, body - size), description, digest.hex()


def read(path: Path) -> tuple[Source, tuple[GraphInterface, ...]]:
    """The binary and its graphs, once the checksum has held."""
    entry = Source.of_file(path).held(ours=True)
    binary, description, checksum = describe(entry)
    if entry.part(0, entry.size - _FOOTER.size).sha256() != checksum:
        raise _damaged(entry)
    return binary, tuple(
        GraphInterface(
            graph["name"],
            graph["native_name"],
            tuple(_port_from_json(**port) for port in graph["inputs"]),
            tuple(_port_from_json(**port) for port in graph["outputs"]),
            {key: (name, kind) for key, (name, kind) in graph["ops"].items()},
        )
        for graph in description["graphs"]
    )


def _damaged(entry: Source) -> ModelError:
    return ModelError(f"the cache entry {entry.label} is damaged.")


def _port_to_json(port: Port) -> dict[str, Any]:
    info = port.info
    return {
        "name": info.name,
        "native": port.native,
        "shape": info.shape,
        "dtypes": (info.dtype.name, info.storage_dtype.name),
        "quantization": info.quantization and astuple(info.quantization),
    }


def _port_from_json(
    name: str, native: str | None, shape: list[int], dtypes: list[str], quantization: Any
) -> Port:
    dtype, storage = map(np.dtype, dtypes)
    quantized = Quantization(*quantization) if quantization else None
    return Port(TensorInfo(name, tuple(shape), dtype, storage, quantized), native)
