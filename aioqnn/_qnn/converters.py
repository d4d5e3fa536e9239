"""Builds QNN graphs from a DLC file or a model library, which Qualcomm's converters write.

That can crash, so only a child process does it.

Both formats' functions take the backend's table of functions by value, at the size that it had in
the SDK that built them, and that size cannot be asked for. Windows and AArch64 pass such a struct
by address, so a longer one does no harm. On x86-64 Linux it is copied to the stack, and the callee
looks for its remaining arguments after the size that it expects. So the table given here holds the
functions that every SDK has, and is then filled with one value that is valid as any of those
arguments.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..errors import ModelError, UnsupportedError
from . import discovery
from .abi import CData, ffi, text
from .config import Config, packed
from .library import Library
from .paths import narrow
from .status import NOT_SUPPORTED, code_of
from .system import System

# The first function that is left out. DLC files came late, and so can count on a longer table.
_OLDEST_TABLE_END, _OLDEST_DLC_TABLE_END = "errorGetMessage", "contextGetIncrementalBinary"
_TABLE = "QnnInterface_ImplementationV2_32_t"
_WORD = 8


class Composed(NamedTuple):
    """A QNN graph that a DLC file or a model library has built, and that is ready to finalize.

    `name` and `handle` are the graph's name and handle in QNN. `op_types` maps the name of each of
    its nodes to the node's op type. A model library is a shared library, made with Qualcomm's
    tools, whose code builds a model's graphs.
    """

    name: str
    handle: CData
    op_types: dict[str, str]


class Composer:
    """Lets a DLC file or a model library build its graphs, and records their names and ops.

    A model library is a shared library, made with Qualcomm's tools, whose code builds a model's
    graphs. `library` is the backend's loaded library, and `backend` and `context` are QNN handles
    from it. The graphs are made in that context, and each gets the graph settings in `configs`.
    """

    def __init__(
        self, library: Library, backend: CData, context: CData, configs: Sequence[Config]
    ) -> None:
        self._library, self._backend, self._context = library, backend, context
        self._configs = configs
        self._graphs: list[Composed] = []
        self._refused = self._invalid = ""
        hooks: dict[str, Callable[..., int]] = {
            "graphCreate": self._create,
            "backendValidateOpConfig": self._validate,
            "graphAddNode": self._add,
        }
        self._hooks = {
            name: ffi.callback(ffi.typeof(library.function(name)), hook, error=1)
            for name, hook in hooks.items()
            if library.function(name)
        }

    def dlc(self, system: System, path: str, label: str) -> list[Composed]:
        """Build the graphs of the DLC file at `path` in QNN, and return them, ready to finalize.

        `system` is QNN's System library, which reads the file. If the file is damaged or the
        backend refuses a node, this raises `ModelError`, in which `label` names the file. A System
        library that is too old for DLC files raises `UnsupportedError`.
        """
        if not (compose := system.function("systemDlcComposeGraphs")):
            raise UnsupportedError(
                f"{system.path} is too old to read DLC files. Use a newer QAIRT SDK."
            )
        arguments = ffi.NULL, narrow(path, "the DLC file")
        doing = f"read {label} as a DLC file"
        dlc = system.create("systemDlcCreateFromFile", *arguments, doing=doing, error=ModelError)
        # The arguments after the table are two places for results, which the hooks make needless.
        spare = ffi.new("void **")
        table = self._table(self._library.provider, _OLDEST_DLC_TABLE_END, spare)
        status = ffi.cast("_ComposeDlcFn", compose)(
            dlc, ffi.NULL, 0, self._backend, self._context, table[0], 1, spare, spare
        )
        return self._result(status, label)

    def model_library(self, path: str, label: str) -> list[Composed]:
        """Let the model library at `path` build its graphs, and return them, ready to finalize.

        A model library is a shared library, made with Qualcomm's tools, whose code builds a model's
        graphs in QNN. If it cannot be loaded or the backend refuses a node, this raises
        `ModelError`, in which `label` names the library.
        """
        try:
            self._model = model = ffi.dlopen(path)  # kept: the graphs point at its weights
        except OSError as error:
            raise ModelError(
                f"{label} cannot be loaded as a model library: {str(error).split('.  Add')[0]}. "
                f"Use a whole one, built for {discovery.host()}."
            ) from None
        if not hasattr(model, "QnnModel_composeGraphs"):
            raise ModelError(
                f"{label} is a shared library but not a model library: it has no "
                "QnnModel_composeGraphs. A backend's library goes to Backend(...), and an op "
                "package to its op_packages."
            )
        # The arguments after the table are no debugging, no log callback and no log level.
        functions = ffi.addressof(self._library.provider, "v2_32")
        table = self._table(functions, _OLDEST_TABLE_END, ffi.NULL)
        results = ffi.new("void **"), ffi.new("uint32_t *")
        status = model.QnnModel_composeGraphs(
            self._backend, table[0], self._context, ffi.NULL, 0, *results, False, ffi.NULL, 0
        )
        return self._result(status, label)

    def _table(self, start: CData, end: str, filler: CData) -> CData:
        """Copy the backend's table of C functions, for a DLC reader or a model library to call.

        Returns a pointer to the copy, in which the functions that build graphs are replaced by
        hooks that record the calls. The copy begins at `start`, which points to the table or to the
        struct that holds it.

        The function named `end`, and every word after it, is replaced by `filler`. The table is
        passed by value, so a callee from an older SDK, which expects a shorter one, reads those
        words as its later arguments. `filler` must be valid as any of them.
        """
        words = ffi.cast("void **", start)
        first = ffi.cast("void **", ffi.addressof(self._library.provider, "v2_32")) - words
        table = ffi.new("_LongTable *")
        table._words = [filler] * len(table._words)
        table._words[0:first] = words[0:first]
        for name, field in ffi.typeof(_TABLE).fields:
            if name == end:
                break
            function = self._hooks.get(name) or self._library.function(name)
            table._words[first + field.offset // _WORD] = function
        return table

    def _create(self, context: CData, name: CData, given: CData, handle: CData) -> int:
        with packed(self._configs) as ours:
            merged = ffi.new("void *[]", [*_items(given), *_items(ours), ffi.NULL])
            configs = merged if merged[0] else ffi.NULL
            status = self._library.status("graphCreate", context, name, configs, handle)
        if not status:
            self._graphs.append(Composed(text(name), handle[0], {}))
        return status

    def _validate(self, backend: CData, op: CData) -> int:
        status = self._library.status("backendValidateOpConfig", backend, op)
        # Callers differ on whether this is fatal, so it only explains a failure.
        if status and code_of(status) != NOT_SUPPORTED:
            self._invalid = _refusal(op)
        return status

    def _add(self, handle: CData, op: CData) -> int:
        for graph in self._graphs:
            if graph.handle == handle:
                graph.op_types[text(op.v1.name)] = text(op.v1.typeName)
        if status := self._library.status("graphAddNode", handle, op):
            self._refused = _refusal(op)
        return status

    def _result(self, status: int, label: str) -> list[Composed]:
        if status or self._refused or not self._graphs:
            cause = self._refused or self._invalid
            raise ModelError(
                f"{self._library.who} could not compose {label}{cause} (status {status}). Check "
                "that this backend and SDK have the model's ops for its types and shapes, and "
                "give the Backend any op packages that it uses."
            )
        return self._graphs


def _refusal(op: CData) -> str:
    return f': it refused {text(op.v1.typeName)} "{text(op.v1.name)}"'


def _items(array: CData) -> list[CData]:
    """List the pointers in a NULL-terminated C array, which may itself be NULL."""
    pointers, items = ffi.cast("void **", array), list[CData]()
    while pointers and pointers[len(items)]:
        items.append(pointers[len(items)])
    return items
