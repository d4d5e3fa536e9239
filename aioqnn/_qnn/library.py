"""Loads a QNN backend's library, and calls the functions in its table."""

import functools
import os
import threading
from typing import Any

from ..errors import BackendNotFoundError, QnnError
from . import discovery
from .abi import CData, address, ffi, text, version
from .loader import load
from .status import NOT_SUPPORTED, error_for


def providers(path: str, symbol: str, struct: str) -> list[CData]:
    """Load the QNN library at `path` for good, and return pointers to its providers.

    A provider is a C struct with one version of QNN's API: its number and its table of functions.
    `symbol` names the library's function that lists them, such as "QnnInterface_getProviders", and
    `struct` is their C type. If the library cannot be loaded or lists none, this raises
    `BackendNotFoundError`.
    """
    try:
        library = load(path)
    except OSError as error:
        raise BackendNotFoundError(
            f"{path} cannot be loaded: {error}. Check that it is a QNN library built for "
            f"{discovery.host()}, and that what it depends on is installed."
        ) from None
    found, count = ffi.new(f"{struct} ***"), ffi.new("uint32_t *")
    if not hasattr(library, symbol) or getattr(library, symbol)(found, count) or not found[0]:
        raise BackendNotFoundError(
            f"{path} is not the QNN library that was expected: it gives nothing through {symbol}. "
            'Name a backend such as "htp", or give the path of a library such as libQnnHtp.so.'
        )
    return list(found[0][0 : count[0]])


class Table:
    """Calls a QNN library's functions by name, through its C struct of pointers, `table`.

    `who` names the library in errors. Newer versions add functions at the end, so for an old
    library `last` names the last function that may be read. If it is None, all are read.
    """

    def __init__(self, who: str, table: CData, last: str | None) -> None:
        self.who = who
        self._functions: dict[str, CData] = {}
        for name, _ in ffi.typeof(table).fields:
            if name.startswith("_"):
                break
            self._functions[name] = getattr(table, name)
            if name == last:
                break

    def function(self, name: str) -> CData:
        """The C pointer to QNN's function `name`, or NULL if this library lacks it."""
        return self._functions.get(name, ffi.NULL)

    def status(self, name: str, *args: Any) -> int:
        """Call QNN's function `name` with `args`, and return its status, which is 0 for success.

        A function that this library lacks gives the code for "not supported".
        """
        function = self.function(name)
        return int(function(*args)) if function else NOT_SUPPORTED

    def call(self, name: str, *args: Any, doing: str, error: type[QnnError] = QnnError) -> None:
        """Call QNN's function `name` with `args`, and raise an error if it fails.

        The message says that the library "could not <doing>". The exception is of the class
        `error`, unless the status has a class of its own, as a timeout does.
        """
        if status := self.status(name, *args):
            raise error_for(status, who=self.who, doing=doing, error=error)

    def create(self, name: str, *args: Any, doing: str, error: type[QnnError] = QnnError) -> CData:
        """Call QNN's function `name`, which writes a handle to its last parameter, and return that.

        `args` are the other arguments. A failure raises `error`, or the status's own class of
        error, with a message that the library "could not <doing>".
        """
        handle = ffi.new("void **")
        self.call(name, *args, handle, doing=doing, error=error)
        return handle[0]


_locks: dict[int, threading.Lock] = {}


class Library(Table):
    """A QNN backend's shared library, loaded from `path`, with its functions and its version."""

    def __init__(self, path: str) -> None:
        discovery.expose_skels(path)
        offered = providers(path, "QnnInterface_getProviders", "QnnInterface_t")
        versions = [version(provider.apiVersion.coreApiVersion) for provider in offered]
        usable = [found for found in versions if found[0] == 2]
        if not usable:
            raise BackendNotFoundError(
                f"{path} offers QNN API {versions} and aioqnn needs a version 2. "
                "Install a QAIRT 2.x SDK or the onnxruntime-qnn wheel."
            )
        self.path = path
        self.api_version = max(usable)
        self.provider = offered[versions.index(self.api_version)]
        self.backend_id: int = self.provider.backendId
        names = {number: name for name, number in discovery.BACKEND_IDS.items()}
        self.name = names.get(self.backend_id) or text(self.provider.providerName).lower()
        self.emulated = self.name in ("htp", "dsp", "hta") and discovery.host() in (
            "linux-x86_64",
            "win-amd64",
        )
        self.narrows_int64 = self.name == "htp"  # it computes 64-bit integers in 32 bits
        #: A number that is the same for every path that leads to this loaded library.
        self.identity = address(self.provider)
        #: Held over every call but execute, signalTrigger and power control. Two loads at once can
        #: crash a library even through different backend handles.
        self.lock = _locks.setdefault(self.identity, threading.Lock())
        last = "signalFree" if self.api_version < (2, 27) else None
        super().__init__(f"the {self.name.upper()} backend", self.provider.v2_32, last)
        build = ffi.new("const char **")
        self.build_id = "" if self.status("backendGetBuildId", build) else text(build[0])

    def supports(self, key: int) -> bool:
        """Whether the backend claims the capability with this QnnProperty `key`.

        Its claims can be false.
        """
        return self.status("propertyHasCapability", key) == 0


@functools.cache
def open_library(path: str | os.PathLike[str]) -> Library:
    return Library(os.fspath(path))
