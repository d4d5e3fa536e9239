"""Turns whatever model a user gave into a context binary that is ready to load."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from .._formats.binary import check_fits, describe, ends_in_zeros
from .._formats.recognise import Format, recognise
from .._model.interface import InputLimits, named, native_interfaces
from .._model.model import Model, Stage, Stages, Target
from .._model.options import DEFAULTS, ModelOptions, Policy
from .._model.parts import HostPart, SplitModel
from .._model.source import ModelSource, Source
from .._qnn.system import BinaryInfo
from .._subprocess.limit import Later, in_turn
from .._tasks.workers import offload
from .._words import DOWNLOAD_AGAIN, listed
from ..errors import InputError, ModelError
from .limits import limited
from .locate import model_in

if TYPE_CHECKING:
    from .._formats.manifest import Manifest
    from .._formats.onnx.epcontext import CheckNotes, Wrapper
    from .compile import CompileInput

# The modules for ONNX, the cache and child processes are imported where they are needed, on the
# worker thread: `import aioqnn` and loading a context binary pay for none of them.

# A good binary is padded to a page, after data that may itself end in a few zeros.
_SUSPECT_ZEROS = 4096 + 128
_SUSPECT_ZEROS_IN_WEIGHTS = 1 << 16  # more than a bias of zeros takes
_UNFINISHED = "ends in a long run of zeros, as an unfinished download does"
_TRIAL_SECONDS = 300
_TO_DESCRIBE = ModelOptions(verify=False).policy  # for a model that is described and never run

Prepared: TypeAlias = Model | SplitModel | Later[Model | SplitModel]


async def prepare(
    source: "ModelSource | Found",
    target: Target,
    *,
    dims: Mapping[str, int] | None = None,
    sha256: str | None = None,
    options: ModelOptions = DEFAULTS,
    rebuild: bool = False,
) -> Model | SplitModel:
    """Make a model ready to load on `target`: validate it, and compile and check it if need be.

    `source` is what the user gave, such as a path or bytes, or a model that `identify` has found
    already. `sha256` is the checksum that the file must have, and is unused in the second case.
    `dims` gives one length to each open dimension, and raises `InputError` unless the model is
    plain ONNX or an EPContext file of several parts. `options` say whether nodes may run on the
    host, and how the accuracy is checked. With `rebuild`, the model's cache entry is ignored.

    The result is a `Model` if it is one context binary, and a `SplitModel` if it has several parts
    or runs wholly on the host. A fault that the check finds is in its accuracy report, and is not
    raised.
    """

    def work() -> Prepared:
        found = source if isinstance(source, Found) else identify(source, target, sha256, options)
        if dims and (found.format != "ONNX" or found.wrapper or found.manifest):
            raise InputError(
                f"dims is for ONNX models that are yet to be compiled, and the shapes of "
                f"{found.source.label} are fixed. Leave it out."
            )
        if found.compile_input:
            from .compile import compiled

            given, stages = found.compile_input, Stages(found.stages)
            return compiled(given, target, dims, options, found.digest, rebuild, stages)
        return found.model(target.system_library, target, dims, options.policy)

    return await in_turn(await offload(work))


def identify(
    source: ModelSource, target: Target, sha256: str | None, options: ModelOptions
) -> "Found":
    """Find the model's file in `source`, and recognise its format. This blocks.

    `source` is a path, bytes, a folder, a ZIP archive or an ``hf://`` name. Returns the model's
    file and format, with the other files that belong to it. Nothing is compiled. `target` is used
    only to name the chip in errors.

    It raises `ModelError` if `sha256` is given and the file does not match it. It also does for a
    file that looks like an unfinished download, unless `options` turn checks off or only report
    faults. It raises `InputError` if they require an accuracy check of a model that is not plain
    ONNX.
    """
    given, digest = model_in(source, sha256, stages := Stages())
    found, policy = examine(given, target.soc_name), options.policy
    found.digest, found.stages, found.is_vouched = digest, stages, sha256 is not None
    if policy.check == "required" and not found.plain_onnx:
        raise InputError(
            f"verify=True runs a model's ONNX nodes on the CPU, and {given.label} is not plain "
            "ONNX. Leave it out, and compare it with the model that it was made from: "
            "aioqnn.check(model, reference=source), or `aioqnn check --reference`."
        )
    if policy.check != "never":
        found.check_finished(only_warn=policy.reports_only)
    return found


class Found:
    """A model whose format has been recognised, with the other files that belong to it.

    `source` is the model's file, and `format` is such as "context binary", "ONNX" or "DLC".
    `weights` has the files of its external weights.

    A model that has yet to be compiled has `compile_input`, which describes it for the compiler.
    One that came compiled has its context binaries in `binaries` instead. An EPContext model, whose
    format is "ONNX", also has `notes`, which are the accuracy report and the inputs' limits from
    its metadata. If it is of one part, `wrapper` describes that part.
    """

    def __init__(
        self,
        source: Source,
        format: Format,
        *,
        wrapper: "Wrapper | None" = None,
        binaries: Sequence[Source] = (),
        compile_input: "CompileInput | None" = None,
        weights: Sequence[Source] = (),
        notes: "CheckNotes | None" = None,
    ) -> None:
        self.source, self.format, self.wrapper = source, format, wrapper
        self.compile_input = compile_input
        #: `compile_input` if the model is plain ONNX, and otherwise None.
        self.plain_onnx = compile_input if format == "ONNX" else None
        self.binaries = [source] if format == "context binary" else binaries
        self.weights, self.notes = weights, notes
        #: For a compiled folder: the manifest's file and its content. The other attributes then
        #: describe the model's largest size.
        self.manifest: tuple[Source, Manifest] | None = None
        #: From `identify`: its SHA-256 if known, whether the user gave that, and the steps so far.
        self.digest: str | None = None
        self.is_vouched = False
        self.stages: Sequence[Stage] = ()

    def check_finished(self, *, only_warn: bool = False) -> None:
        """Raise `ModelError` if one of the model's files looks like an unfinished download.

        The sign is a context binary or a file of weights that ends in many zeros. With `only_warn`
        it warns instead. If the user gave a SHA-256, the file or ZIP that it is for is not checked,
        but the files beside it still are.
        """
        files = [(one, _SUSPECT_ZEROS) for one in self.binaries]
        files += [(one, _SUSPECT_ZEROS_IN_WEIGHTS) for one in self.weights]
        for file, zeros in files:
            is_covered = file.path == self.source.path
            with file.open() as view:
                if (self.is_vouched and is_covered) or not ends_in_zeros(view, zeros):
                    continue
            message = f"{self._label(file)} {_UNFINISHED}. {DOWNLOAD_AGAIN}"
            if not only_warn:
                proof = "sha256= or verify=False" if is_covered else "verify=False"
                raise ModelError(f"{message} If you know that it is whole, pass {proof}.")
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def model(
        self,
        system_library: str,
        target: Target | None,
        dims: Mapping[str, int] | None = None,
        policy: Policy = _TO_DESCRIBE,
    ) -> Prepared:
        """Read a model that came compiled, and return it ready to load.

        It raises `ModelError` if the model does not fit `target`, which is None for a model that is
        only inspected. `system_library` is the path of QNN's System library, which reads context
        binaries. `dims` gives lengths to the open dimensions of host parts. `policy` says whether
        host parts are allowed, and whether inputs get float16's limits.

        If a binary looks damaged, this returns a `Later`: deferred work that first tries the binary
        in a child process, and then gives the model.
        """
        suspects = [one for one in self.binaries if self._is_suspect(one, target)]

        def info_of(binary: Source) -> BinaryInfo:
            info = describe(binary, self._label(binary), system_library)
            if target:
                check_fits(info, self._label(binary), target)
            return info

        def read() -> Model | SplitModel:
            for binary in suspects:
                _try_first(binary, self._label(binary), system_library, target)
            name, wrapper = self.source.name, self.wrapper
            if self.format == "ONNX" and not wrapper:
                return _split(self.source, info_of, dims, policy.uses_host, target is not None)
            info = info_of(binary := self.binaries[0])
            graphs = [wrapper.interface(info)] if wrapper else native_interfaces(info, {})
            return Model(name, binary, info, named(graphs, name))

        def described() -> Model | SplitModel:
            report, limits, is_unreadable = self.notes or (None, InputLimits(), False)
            model = read()._replace(accuracy=report, stages=tuple(self.stages))
            if policy.check == "never":
                return model
            if is_unreadable:
                raise ModelError(
                    f"{self.source.label} has a record of the inputs that it can compute, which is "
                    "damaged or from a later aioqnn. Run `pip install -U aioqnn`, or compile it "
                    "again. To run it with no limits on its inputs, load it with verify=False."
                )
            return limited(model, limits)

        return Later(self, described) if suspects else described()

    def _label(self, binary: Source) -> str:
        """The name that errors use for `binary`, which is one of this model's context binaries.

        It is the file's path, or "the binary in" and the path if an EPContext model embeds it.
        """
        is_own = (binary.path, binary.member) == (self.source.path, self.source.member)
        is_embedded = self.format == "ONNX" and is_own
        return f"the binary in {binary.label}" if is_embedded else binary.label

    def _is_suspect(self, binary: Source, target: Target | None) -> bool:
        """Whether the context binary `binary` ends in many zeros, as an unfinished download does.

        A child process should then try to load it first. It is False for a file whose SHA-256 the
        user gave. Raises `ModelError` if an EPContext model holds something that is no context
        binary. `target` is used only to name the chip in errors.
        """
        label, soc = self._label(binary), target.soc_name if target else None
        with binary.open() as view:
            if self.format == "ONNX" and (kind := recognise(view, label, soc)) != "context binary":
                raise ModelError(
                    f"{self.source.label} should wrap a context binary, and {label} is of another "
                    f"format: {kind}. Load that file, or the original model."
                )
            is_whole = self.is_vouched and binary.path == self.source.path
            return not is_whole and ends_in_zeros(view, _SUSPECT_ZEROS)


def _split(
    source: Source,
    describe: Callable[[Source], BinaryInfo],
    dims: Mapping[str, int] | None,
    on_host: bool,
    to_run: bool,
) -> SplitModel:
    """Read the EPContext model of several parts in `source`.

    `describe` reads the description of each context binary in it. `dims` gives sizes to its open
    dimensions. Host parts are refused unless `on_host` is true. `to_run` is False if the model is
    only inspected, and will not be loaded.
    """
    from .._formats.onnx.epcontext import Binaries
    from .._formats.onnx.reader import reading
    from .._formats.onnx.split import read_split

    with source.open() as view, reading(view, source.label) as model:
        weights = [source.beside(name, "weights").path for name in model.weight_files()]
        if weights and source.member:
            raise ModelError(
                f"{source.label} has parts for the CPU with weights in other files. Unpack the "
                "archive, and load the folder."
            )
        split = read_split(model, Binaries(source, source.label), describe, dims, to_run=to_run)
    hosts = [part for part in split.parts if isinstance(part, HostPart)]
    if hosts and not on_host:
        nodes = [f'{kind} "{name}"' for part in hosts for name, kind in part.ops.values()]
        raise ModelError(
            f"{source.label} has parts that run on the CPU: {listed(nodes, 5) or hosts[0].reason}. "
            'Allow that with fallback="cpu".'
        )
    return split._replace(origins=(*split.origins, *filter(None, weights)))


def examine(source: Source, soc: str | None, *, is_compiled: bool = False) -> Found:
    """Recognise the format of the model file `source`, and find its other files. This blocks.

    Those are its weights and context binaries. For the manifest of a folder that ``aioqnn compile``
    wrote, the result describes the model's largest size, and has the manifest too.

    `soc` is the name of the chip in use, if known, and only appears in errors. With `is_compiled`,
    the source must be an EPContext model, as the files in such a folder are.
    """
    with source.open() as view:
        kind = recognise(view, source.label, soc)
        if is_compiled and kind != "ONNX":
            raise ModelError(f"{source.label} should be an EPContext model. {DOWNLOAD_AGAIN}")
        if kind == "context binary":
            return Found(source, kind)
        if kind == "manifest":
            return _examine_manifest(source, soc)
        if kind != "ONNX":
            from .compile import CompileInput

            return Found(source, kind, compile_input=CompileInput(source, kind))
        from .._formats.onnx.epcontext import Binaries, CheckNotes, contexts_in, read_wrapper
        from .._formats.onnx.reader import reading

        with reading(view, source.label) as model:
            if is_compiled or contexts_in(model):
                wrapper = read_wrapper(model, binaries := Binaries(source, source.label))
                weights = [source.beside(name, "weights") for name in model.weight_files()]
                return Found(
                    source,
                    kind,
                    wrapper=wrapper,
                    binaries=binaries.found,
                    weights=weights,
                    notes=CheckNotes.of(model),
                )
            from .compile import CompileInput

            compile_input = CompileInput.of_onnx(source, model)
            return Found(
                source, kind, compile_input=compile_input, weights=[*compile_input.weights.values()]
            )


def _examine_manifest(source: Source, soc: str | None) -> Found:
    """Read `source`, the manifest of a folder that ``aioqnn compile`` wrote, and find its model.

    The result describes the file of the model's largest size, and has the manifest in its attribute
    `manifest`. `soc` is the name of the chip in use, if known, and only appears in errors.
    """
    from .._formats.manifest import file_of, read_manifest

    manifest = read_manifest(source)
    found = examine(file_of(source, manifest.models[max(manifest.models)]), soc, is_compiled=True)
    found.manifest = source, manifest
    return found


def _try_first(binary: Source, label: str, system_library: str, target: Target | None) -> None:
    """Load a binary that looks damaged in a child process, where a crash of QNN does no harm.

    Raises `ModelError`, which calls the binary `label`, if that fails. With no `target`, the child
    only reads its description, with the QNN System library at the path `system_library`.
    """
    from .._subprocess import run as child

    suspicion = f"{label} {_UNFINISHED}"
    with child.scratch_folder() as scratch:
        arguments = binary.on_disk(scratch), label, system_library, target
        try:
            function = "aioqnn._compiler.dlc:try_binary"
            child.run(scratch, "load it", function, *arguments, timeout=_TRIAL_SECONDS)
        except ModelError as error:
            cause = str(error.args[0]).removesuffix(f" {DOWNLOAD_AGAIN}")
            message = f"{suspicion}, and {cause} {DOWNLOAD_AGAIN}"
            raise ModelError(message, code=error.code, log=error.log) from None
