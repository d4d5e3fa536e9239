"""Compiles and runs the pieces of a model that are cut out while searching for a faulty node."""

import shutil
from pathlib import Path

import onnx

from ..._cache.contents import contents_of, model_of
from ..._cache.entry import Contents
from ..._formats.onnx.names import users_name
from ..._model.arrays import Tensors
from ..._model.model import Model
from ..._model.parts import SplitModel
from ..._model.source import Source
from ..._subprocess.journal import Failure, Journal
from ..._subprocess.messages.portable import portable
from ..._subprocess.messages.spec import BINARY, Built, CompileSpec
from ...errors import QnnError
from ..partition.placing import place_prepared
from ..simplify import Prepared
from .device import DeviceRunner


class SubgraphRunner:
    """Compiles and runs pieces of a model, for the search for a faulty node.

    `spec` says how to compile the whole model, and `prepared` is that model after its
    rewrites. `runner` runs each piece on the backend, and `journal` records each compile and run in
    case it crashes. The nodes that `host` names stay on the host, as they do in the whole model.
    """

    def __init__(
        self,
        journal: Journal,
        spec: CompileSpec,
        prepared: Prepared,
        runner: DeviceRunner,
        host: set[str],
    ) -> None:
        self._journal, self._prepared, self._runner = journal, prepared, runner
        self._spec = spec._replace(options=spec.options._replace(fallback="cpu"), every_part=True)
        self._on_host = host

    def __call__(self, key: object, proto: onnx.ModelProto, inputs: Tensors) -> Tensors | Failure:
        """Compile the model `proto` and run it on `inputs`. Returns its outputs, or a `Failure`.

        The failure's kind is "untried" if the model could not be compiled or loaded, even when the
        compiler crashed. `key` identifies the compile and the run as steps in the journal.
        """
        journal = self._journal
        made = journal.step((key, "compile"), lambda folder: self._compiled(proto, folder / "made"))
        if isinstance(made, Failure):
            return made._replace(kind="untried")
        result = journal.step((key, "run"), lambda _: self._runner.run(made[0], inputs))
        shutil.rmtree(made[1], ignore_errors=True)
        if journal.result((key, "run")) is None:  # it was not recorded, and would need those files
            journal.forget((key, "compile"))
        return result

    def _compiled(
        self, proto: onnx.ModelProto, folder: Path
    ) -> tuple[Model | SplitModel, Path] | Failure:
        # A Dequantize is copied to wherever it is read.
        nodes = [node.name for node in proto.graph.node if node.op_type != "DequantizeLinear"]
        spec = self._spec._replace(host={n: "" for n in nodes if users_name(n) in self._on_host})
        prepared, log = self._prepared._replace(proto=proto), self._journal.folder / "log"
        folder.mkdir()
        try:
            contents = contents_built(spec, place_prepared(spec, prepared, folder, log), folder)
            return portable(model_of(contents, "probe", spec.target.system_library), folder), folder
        except QnnError as error:
            return Failure("untried", str(error))


def contents_built(spec: CompileSpec, built: Built, folder: Path) -> Contents:
    """Gather the files that a compile wrote in `folder` into the contents of a cache entry.

    `spec` is what was compiled, and `built` is the compile's result.
    """
    if built.graph is None:
        return contents_of(built.file, spec.label, spec.target.system_library)
    return Contents(Source.of_file(folder / BINARY), (built.graph,))
