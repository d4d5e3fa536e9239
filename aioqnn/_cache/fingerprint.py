"""Tells whether a cache entry was made by the same code and compiler as are installed now.

The process that compiles and checks a model reports which of aioqnn's modules it has imported. The
entry keeps a *fingerprint*: their names, a digest of their source, and the versions of the
compiler's packages. So a change to a rewrite or to the check reaches cached models with no version
to raise by hand, and a change to the server or a command costs no compile. Comparing a fingerprint
imports none of those modules.
"""

import functools
import hashlib
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .._version import __version__

VERSION = 1

_PACKAGE = __name__.partition(".")[0]
_COMPILER = ("onnx", "onnxruntime", "onnxruntime_qnn")

# The modules and digests that have been found to hold, so that a process reads the source once.
_held: set[tuple[tuple[str, ...], str]] = set()


def modules_in_use() -> list[str]:
    """The names of aioqnn's modules that this process has imported.

    A child process calls it after its work, so that the cache knows which code made the result.
    """
    return [name for name in [*sys.modules] if name.partition(".")[0] == _PACKAGE]


def modules_in(*packages: str) -> list[str]:
    """List the full names of the modules in these `packages` of aioqnn, without importing them.

    A package is given by its folder's name, such as "_compiler".
    """
    root = Path(sys.modules[_PACKAGE].__path__[0])
    files = (file for package in packages for file in (root / package).rglob("*.py"))
    return [".".join((_PACKAGE, *file.relative_to(root).with_suffix("").parts)) for file in files]


def taken(modules: Iterable[str]) -> dict[str, Any]:
    """Make a fingerprint, by which `holds` can tell later whether the installed code has changed.

    It is a dict for JSON. It has the names in `modules`, a digest of their source code, and the
    versions of aioqnn and of the compiler's packages.
    """
    names = sorted(set(modules))
    return {
        "version": VERSION,
        "release": __version__,
        "modules": names,
        "source": _digest(names),
        "compiler": _compiler(),
    }


def holds(saved: Any) -> bool:
    """Whether the code and compiler that made a cached result are the ones that are installed now.

    `saved` is the fingerprint that was stored with the result: a digest of the source of the aioqnn
    modules that it names, and the versions of the compiler's packages. Anything that is no
    fingerprint of this version, such as None, gives False.

    If one of the compiler's packages is not installed, only the source is compared. A frozen
    program has no source, and compares aioqnn's version in its place.
    """
    if not isinstance(saved, dict) or saved.get("version") != VERSION:
        return False
    if _compiler() not in (None, saved["compiler"]):
        return False
    if not _source_of(_PACKAGE):
        return bool(saved["release"] == __version__)
    key = tuple(saved["modules"]), saved["source"]
    if key not in _held and _digest(saved["modules"]) == saved["source"]:
        _held.add(key)
    return key in _held


@functools.cache
def _compiler() -> list[str] | None:
    """The names of the compiler packages' ``.dist-info`` folders, which include their versions.

    The packages are onnx, onnxruntime and onnxruntime_qnn. Returns None if one is absent, or if
    none has such a folder. Importing `importlib.metadata` to read the versions would take longer
    than loading a small model from the cache does.
    """
    names = []
    for package in _COMPILER:
        if not (spec := find_spec(package)) or not spec.origin:
            return None
        site = Path(spec.origin).parents[1]
        names += sorted(folder.name for folder in site.glob(f"{package}-*.dist-info"))
    return names or None


def _digest(modules: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for name in modules:
        digest.update(hashlib.sha256(_source_of(name)).digest())
    return digest.hexdigest()


def _source_of(module: str) -> bytes:
    """A module's source code. It is empty for a module that is native, or is no longer there."""
    path = Path(sys.modules[_PACKAGE].__path__[0], *module.split(".")[1:])
    try:
        return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()
    except OSError:
        return b""
