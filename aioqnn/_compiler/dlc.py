"""Compiles DLC files and model libraries, and test-runs context binaries, by calling QNN itself."""

from pathlib import Path
from typing import Any

from .._formats.binary import check_fits, describe
from .._model.interface import GraphInterface, native_interfaces
from .._model.model import Stages, Target, open_to_load
from .._model.source import Source
from .._qnn import handles, packages
from .._qnn.converters import Composer
from .._qnn.library import Library, open_library
from .._qnn.system import open_system
from .._qnn.trial import printing_log, run_on_zeros
from ..errors import GraphError, ModelError

_started: dict[str, tuple[Library, Any, Any]] = {}


def start(target: Target) -> tuple[Library, Any, Any]:
    """Open the target's backend, and return its library, its backend handle and its device handle.

    A later call for the same library gets the same three, and its target's settings and op packages
    are ignored. Nothing is freed, since the child process soon ends.
    """
    if target.library in _started:  # an op package cannot be registered twice
        return _started[target.library]
    library, settings = open_library(target.library), target.settings
    log = printing_log(library)
    backend = handles.create_backend(library, log, settings.backend_configs())
    configs = settings.device_configs(library.api_version, target.soc)
    device = handles.create_device(library, log, configs)
    for package in target.op_packages:
        packages.register(
            library, backend, package.path, package.interface_provider, package.target
        )
    return _started.setdefault(target.library, (library, backend, device))


def compose(
    path: Path, is_dlc: bool, label: str, target: Target, output: Path
) -> tuple[tuple[GraphInterface, ...], Stages]:
    """Compile the file at `path` to a context binary for `target`, and write that to `output`.

    The file is a DLC file if `is_dlc`. Otherwise it is a model library, which is a shared library
    from Qualcomm's converters that builds the model's graphs. `label` names it in errors. Returns
    the inputs, outputs and ops of each graph, and the times that building and finalizing the graphs
    took.
    """
    stages, system = Stages(), open_system(target.system_library)
    with stages.timing("compile.compose"):
        library, backend, device = start(target)
        context = handles.create_context(
            library, backend, device, target.settings.context_configs()
        )
        composer = Composer(library, backend, context, target.settings.graph_configs())
        if is_dlc:
            graphs = composer.dlc(system, str(path), label)
        else:
            graphs = composer.model_library(str(path), label)
    with stages.timing("compile.finalize"):
        for graph in graphs:
            try:
                handles.finalize_graph(library, graph.handle, label)
            except GraphError as error:
                raise ModelError(error.args[0], code=error.code) from None
        binary = handles.context_binary(library, context)
        output.write_bytes(binary)
    ops = {
        graph.name: {name: (name, kind) for name, kind in graph.op_types.items()}
        for graph in graphs
    }
    return native_interfaces(system.binary_info(binary), ops), stages


def try_binary(source: Source, label: str, system_library: str, target: Target | None) -> None:
    """Try out the context binary `source` in the child process, where a crash does no harm.

    Its description is read with the QnnSystem library at the path `system_library`. Given a
    `target`, it is also loaded there, and each graph runs on zeros. A failure raises an error that
    names it as `label`.
    """
    info = describe(source, label, system_library)
    if target is None:
        return
    check_fits(info, label, target)
    library, backend, device = start(target)
    with open_to_load(source, info) as view:
        context = handles.context_from_binary(library, backend, device, view, name=label)
    for graph in info.graphs:
        run_on_zeros(library, handles.retrieve_graph(library, context, graph.name), graph)
