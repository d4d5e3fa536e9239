"""Registers QNN op packages, and lists a backend's ops. Every function here may block."""

import os

from ..errors import BackendNotFoundError, UnsupportedError
from .abi import CData, ffi, text
from .library import Library
from .paths import narrow
from .status import code_of, error_for

BUILT_IN = "qti.aisw"

_ALREADY_THERE = (4007, 4009)


def register(
    library: Library,
    backend: CData,
    path: str | os.PathLike[str],
    interface_provider: str,
    target: str | None = None,
    *,
    again: bool = False,
) -> None:
    """Register an op package, which is a library of custom ops at `path`, with a backend.

    `interface_provider` names the library's entry function, and `target` is the processor that it
    is for, such as "HTP" or "CPU". With `again`, as after an NPU restart, it is no failure if the
    backend still has the package.
    """
    # A bare name is for the loader to find (on the NPU's side, for some targets).
    local = os.path.abspath(path) if os.path.isfile(path) else path
    file = narrow(local, "the op package")
    arguments = file, interface_provider.encode(), target and target.encode()
    status = library.status(
        "backendRegisterOpPackage", backend, *(one or ffi.NULL for one in arguments)
    )
    if status and not (again and code_of(status) in _ALREADY_THERE):
        doing = f'register op package {os.fspath(path)} through "{interface_provider}"'
        raise error_for(status, who=library.who, doing=doing, error=BackendNotFoundError)


def list_operations(library: Library, backend: CData) -> dict[str, tuple[str, ...]]:
    """Map the name of each op package that a backend has to the sorted names of its ops."""
    count, found = ffi.new("uint32_t *"), ffi.new("QnnBackend_OperationName_t **")
    if status := library.status("backendGetSupportedOperations", backend, count, found):
        raise error_for(status, who=library.who, doing="list its ops", error=UnsupportedError)
    packages: dict[str, set[str]] = {}
    for index in range(count[0]):
        operation = found[0][index]
        packages.setdefault(text(operation.packageName), set()).add(text(operation.name))
    return {package: tuple(sorted(names)) for package, names in packages.items()}
