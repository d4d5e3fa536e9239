"""The format of a cache entry: one file with a context binary, a description in JSON, and a footer.

The binary comes first so that it maps on a page boundary. A single file can be replaced atomically,
so no reader sees half of an entry. For a model of several parts, its EPContext model and all of its
context binaries take the one binary's place, and the description says where each is.
"""

import hashlib
import json
import struct
from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._atomic import replacing
from .._model.interface import GraphInterface, Port
from .._model.parts import ops_from_json
from .._model.source import Source
from ..errors import ModelError
from ..profile._details import table_of
from ..tensor import Quantization, TensorInfo
from .digests import sha256_of

#: It is part of the key, so that two versions of aioqnn can share a folder.
VERSION = 1
PARTS_VERSION = 1
MAX_DESCRIPTION = 64 << 20

_PAGE = 4096
_MAGIC = b"aioqnn\r\n"
_FOOTER = struct.Struct("<32sQ8s")  # the SHA-256 of all before it, the JSON's size, the magic


class Contents(NamedTuple):
    """What a cache entry holds, which is usually a compiled model.

    `main` is the source of a context binary, and `graphs` describes the graphs in it. If `files` is
    not None, `main` is instead an EPContext model, and `files` has the context binaries that it
    refers to, by name. `notes` is any JSON to keep with them, such as the results of accuracy
    checks.

    Other things are cached in this form too. An unpacked ZIP has all its files in `files`, and the
    result of a check of padding is JSON in `main`.
    """

    main: Source
    graphs: tuple[GraphInterface, ...] = ()
    files: Mapping[str, Source] | None = None
    notes: Mapping[str, Any] = {}

    @property
    def size(self) -> int:
        return sum(source.size for source in (self.main, *(self.files or {}).values()))


def write(path: Path, contents: Contents, about: dict[str, Any]) -> str:
    """Write `contents` atomically as the cache entry at `path`, and return the entry's SHA-256.

    `about` has the facts that `aioqnn cache` lists, such as the model's name and backend.
    """
    pieces, places, end = [contents.main], {}, contents.main.size
    for name, source in (contents.files or {}).items():
        gap = -end % _PAGE
        pieces += Source.of(bytes(gap)), source
        places[name] = end + gap, source.size
        end += gap + source.size
    if contents.files is not None:
        about = about | {
            "parts": {"version": PARTS_VERSION, "model": contents.main.size, "files": places}
        }
    if contents.notes:
        about = about | {"notes": contents.notes}
    described = [
        {
            **graph._asdict(),
            "inputs": [_port_to_json(port) for port in graph.inputs],
            "outputs": [_port_to_json(port) for port in graph.outputs],
            "details": table_of(graph.ops).details.text,
        }
        for graph in contents.graphs
    ]
    text = json.dumps({"version": VERSION, **about, "graphs": described}).encode()
    digest = hashlib.sha256()
    with replacing(path, durable=False) as file:
        for part in (*pieces, Source.of(text)):
            for chunk in part.chunks():
                digest.update(chunk)
                file.write(chunk)
        file.write(_FOOTER.pack(digest.digest(), len(text), _MAGIC))
    return digest.hexdigest()


def describe(entry: Source) -> tuple[Source, dict[str, Any], str]:
    """Split a cache entry's file into its model's bytes, its description and its stored SHA-256.

    The description is the parsed JSON. It raises `ModelError` if that or the footer is damaged, or
    if the entry's format is of another version. It does not compare the SHA-256 with the bytes.
    """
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


def read(path: Path, checksum: str | None = None) -> Contents:
    """Read the cache entry at `path`. It raises `ModelError` if the entry is missing or damaged.

    The entry's bytes are verified against the SHA-256 that is stored in it. `checksum` is their
    SHA-256 if `write` has just returned it, which saves computing it again. The contents keep the
    file open, so they can still be read after the entry is evicted.
    """
    entry = Source.of_file(path).held(ours=True)
    body, description, noted = describe(entry)
    if (checksum or sha256_of(entry.part(0, entry.size - _FOOTER.size), path.parent)) != noted:
        raise _damaged(entry)
    notes = description.get("notes", {})
    if parts := description.get("parts"):
        if parts["version"] != PARTS_VERSION:
            raise _damaged(entry)
        files = {name: body.part(*place) for name, place in parts["files"].items()}
        return Contents(body.part(0, parts["model"]), (), files, notes)
    graphs = tuple(
        GraphInterface(
            graph["name"],
            graph["native_name"],
            tuple(_port_from_json(**port) for port in graph["inputs"]),
            tuple(_port_from_json(**port) for port in graph["outputs"]),
            ops_from_json(graph["ops"], graph.get("details")),
        )
        for graph in description["graphs"]
    )
    return Contents(body, graphs, None, notes)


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
