"""Gets a compiled model from the cache, or has a child process compile and check it."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, assert_never

from .._cache import entry
from .._cache import folder as cache
from .._cache.contents import model_of
from .._cache.entry import Contents
from .._formats.onnx.dims import check_not_empty, checked_dims
from .._formats.onnx.interface import dtype_of
from .._formats.onnx.reader import OnnxModel, Value
from .._formats.onnx.sizes import check_sizes, sized_tensors
from .._formats.recognise import UncompiledFormat, check_not_a_stand_in
from .._model.evidence import NOT_CHECKED, Evidence
from .._model.interface import refusing_nan
from .._model.links import name_in_hub
from .._model.model import Model, Stages, Target
from .._model.options import ModelOptions
from .._model.parts import SplitModel
from .._model.report import AccuracyReport
from .._model.source import Source
from .._subprocess import run as child
from .._subprocess.journal import Journal
from .._subprocess.limit import Later
from .._subprocess.messages.portable import portable
from .._subprocess.messages.record import Cached, CheckRequest, Record, where_of
from .._subprocess.messages.spec import BINARY, CompileSpec
from .._words import DOWNLOAD_AGAIN
from ..errors import BackendNotFoundError, InputError, ModelError, QnnError, UnsupportedError
from .cached import Miss, cached

#: The sizes in bytes of the models that the CPU opens while other work goes on. A smaller one would
#: gain nothing, and for a larger one the two together could run out of memory.
MEDIUM_SIZES = range(1 << 20, 256 << 20)

_ROWS = "rows"  # the entry's note on whether the rows of a batch are independent


class CompileInput(NamedTuple):
    """A model that has to be compiled: its `source`, and its `format`, such as "ONNX" or "DLC".

    The other fields are read from the file of a plain ONNX model, and are empty for other formats.
    `inputs` and `outputs` describe those tensors, and `not_numeric` those among them that are not
    tensors of numbers. `quantized_inputs` names the inputs that the model quantizes itself.

    `weights` has the files of its external weights, by the names that the model gives them.
    `tensors` lists the tensors that must be under QNN's limit of 4 GiB, as `check_sizes` takes
    them. `ops` has the name and op type of each node of the main graph but the Constants, by its
    name.
    """

    source: Source
    format: UncompiledFormat
    inputs: Sequence[Value] = ()
    weights: Mapping[str, Source] = {}
    quantized_inputs: Collection[str] = ()
    tensors: Sequence[tuple[str, Value, int]] = ()
    not_numeric: Sequence[Value] = ()
    outputs: Sequence[Value] = ()
    ops: Mapping[str, tuple[str, str]] = {}

    @classmethod
    def of_onnx(cls, source: Source, model: OnnxModel) -> "CompileInput":
        """Describe the plain ONNX `model`, read from `source`, and find its files of weights.

        Raises `ModelError` if one of those files is missing, too short, or only a placeholder.
        """
        weights = {}
        for name, size in model.weight_files().items():
            weights[name] = file = source.beside(name, "weights")
            if file.size < size:
                raise ModelError(
                    f"{file.label} has {file.size:,} bytes, and {source.label} needs {size:,} "
                    f"there: it is truncated, or a Git LFS pointer. {DOWNLOAD_AGAIN}"
                )
            with file.open() as view:
                check_not_a_stand_in(view, file.label)
        inputs, quantized = model.inputs, model.quantized_inputs()
        tensors = sized_tensors(model, model.inner_values())
        ops = {
            (name := node.name or str(node)): (name, node.op_type)
            for node in model.nodes
            if node.op_type != "Constant"
        }
        described = inputs, weights, quantized, tensors, model.not_numeric(), model.outputs, ops
        return cls(source, "ONNX", *described)

    @property
    def files(self) -> list[Source]:
        return [self.source, *self.weights.values()]

    @property
    def size(self) -> int:
        """The size in bytes of the model's file and its weights."""
        return sum(file.size for file in self.files)


class Compiled(NamedTuple):
    """A compiled model as the cache holds it (`contents`), with the `record` of its checks.

    `is_new` is True if this load compiled it, rather than finding it in the cache. `modules` names
    the Python modules that the child process ran, if any, so that the entry can be ignored once
    their code changes. `error` is what cut the accuracy check short, if anything did, and is raised
    once the model has been stored.
    """

    contents: Contents
    record: Record
    is_new: bool = False
    modules: list[str] | None = None
    error: QnnError | None = None


def compiled(
    given: CompileInput,
    target: Target,
    dims: Mapping[str, int] | None,
    options: ModelOptions,
    digest: str | None,
    rebuild: bool,
    stages: Stages,
) -> Model | SplitModel | Later[Model | SplitModel]:
    """Get a compiled model from the cache, or else return the work of making it. This blocks.

    The model is `given`, compiled with `options` for `target`, with its open dimensions fixed to
    `dims`. If it still has to be compiled or checked, the result is a `Later`: deferred work that
    `in_turn` runs once few enough child processes are running.

    `digest` is the source's SHA-256, or None if that is not known yet. With `rebuild`, the cache's
    entry is ignored. The time of each step is added to `stages`.
    """
    source, is_onnx = given.source, given.format == "ONNX"
    if given.format == "model library" and source.path is None:
        raise InputError("a model library is loaded by its path, and this one was given as bytes.")
    for value in given.not_numeric:  # before a compile, whose error would advise the fallback
        dtype_of(source.label, value)
    if not options.policy.uses_host:
        check_not_empty(source.label, given.inputs)
    sizes = checked_dims(source.label, given.inputs, dims)
    check_sizes(source.label, given.tensors, sizes)
    spec = CompileSpec(source, source.label, sizes, target, options)
    with stages.timing("hash"):
        key = cache_key(given, digest or cache.sha256_of(source), spec)
    request = CheckRequest.of(spec, given.inputs) if is_onnx else None

    def read(found: Contents) -> Model | SplitModel | None:
        record = Record.in_notes(found.notes)
        if not record.answers(request):
            return None
        return _model(given, target, request, Compiled(found, record), stages)

    def make(miss: Miss) -> Model | SplitModel:
        try:
            result = _compile_and_keep(given, spec, request, miss, stages)
        except (BackendNotFoundError, UnsupportedError) as error:
            if not (miss.found and request) or request.policy.check == "required":
                raise
            # A cached model still loads on a machine that lacks what a check needs.
            note = f"The check cannot run here: {error.args[0]}"
            report = AccuracyReport("", where_of(target), "sample inputs", notes=(note,))
            record = Record.in_notes(miss.found.notes).with_report(request.key, report)
            result = Compiled(miss.found, record)
        return _model(given, target, request, result, stages)

    return cached(key, make, read, stages=stages, fingerprinted=is_onnx, rebuild=rebuild)


def cache_key(given: CompileInput, digest: str, spec: CompileSpec) -> list[object]:
    """The key in the cache for the model `given`, once compiled: a JSON value of all it depends on.

    That is `digest`, the SHA-256 of the model's file, and the SHA-256 of each file of its weights.
    From `spec`, it is also the target, the dims, and the ``fallback=`` and ``rewrite=`` options.
    This may read those files, and so blocks.
    """

    def content(path: str | os.PathLike[str]) -> str:
        return cache.sha256_of(Source.of(path)) if os.path.isfile(path) else os.fspath(path)

    target = spec.target
    return [
        entry.VERSION,
        digest,
        {name: cache.sha256_of(file) for name, file in given.weights.items()},
        (target.backend_id, target.build_id or content(target.library), target.soc),
        target.settings.compile_key(),
        [(content(one.path), one.interface_provider, one.target) for one in target.op_packages],
        spec.dims,
        spec.options.fallback,
        spec.options.rewrite,
    ]


def _model(
    given: CompileInput,
    target: Target,
    request: CheckRequest | None,
    result: Compiled,
    stages: Stages,
) -> Model | SplitModel:
    """Turn `result`, the cache's entry for the model `given`, into a model that is ready to load.

    `target` gives the library that reads its context binaries, and the backend's description for
    the report. The model carries the timings in `stages`. A plain ONNX model also carries the
    report of the accuracy check that `request` asked for. `request` is None if no check was wanted.
    """
    name, quantized = given.source.name, given.quantized_inputs
    model = model_of(result.contents, name, target.system_library)
    rows = rules = accuracy = None
    if given.format == "ONNX":
        accuracy = result.record.report(request, name, where_of(target))
        rules = result.record.rules or None
        rows = _rows_in(result.contents.notes)
        if not request and rows.harmless is not False:
            rows = NOT_CHECKED  # verify=False allows the same calls whatever was checked before
    if isinstance(model, SplitModel):
        model = model._replace(inputs=refusing_nan(model.inputs, quantized), rows=rows, rules=rules)
    else:
        graphs = tuple(
            one._replace(inputs=refusing_nan(one.inputs, quantized), rows=rows, rules=rules)
            for one in model.graphs
        )
        model = model._replace(graphs=graphs)
    return model._replace(
        cache="miss" if result.is_new else "hit",
        stages=tuple(stages),
        origins=tuple(file.path for file in given.files if file.path),
        accuracy=accuracy,
    )


def _rows_in(notes: Mapping[str, Any]) -> Evidence:
    """Read from a cache entry's `notes` whether the model may run a batch a few rows at a time.

    It may if the rows of a batch do not affect each other. The verdict is yes, no or unknown, and
    it is unknown if the notes do not say.
    """
    return Evidence.from_text(notes.get(_ROWS, ""), Evidence(None, "its cache entry does not say"))


def _compile_and_keep(
    given: CompileInput, spec: CompileSpec, request: CheckRequest | None, miss: Miss, stages: Stages
) -> Compiled:
    """Have a child compile the model `given` as `spec` says, store it in the cache, and return it.

    `miss` is the locked place in the cache to store it at. `request` is the accuracy check to run,
    or None for no check. If that place already holds the model, the child starts by checking that
    one. The time of each step is added to `stages`.

    A crash of the child raises `ModelError`. An error that cut the check short is raised after the
    model has been stored.
    """
    with child.scratch_folder() as scratch:
        with stages.timing("compile"):
            spec = spec._replace(source=spec.source.on_disk(scratch))
            try:
                match given.format:
                    case "ONNX":
                        result = _compile_onnx(given, spec, request, miss.found, scratch, stages)
                    case "DLC" | "model library":
                        result = _compose(spec, given.format == "DLC", scratch, stages)
                    case _:  # so that mypy finds a new format that has no compiler here
                        assert_never(given.format)
            except child.CrashError as error:
                remedy = (
                    "Check that the file is whole and was made for this SDK, or try another SDK."
                )
                raise ModelError(f"{error.args[0]} {remedy}", log=error.log) from None
        for file in given.files:
            file.check_unchanged()  # or the entry would not be what its key says
        about = {
            "name": name_in_hub(given.source.label) or given.source.name,
            "backend": spec.target.backend,
            "sdk": spec.target.build_id,
            "soc": spec.target.soc_name,
            "dims": spec.dims,
        }
        done: Literal["compiled", "checked"] = "compiled" if result.is_new else "checked"
        if not result.is_new:
            stages[:] = [(re.sub("^compile", "check", one[0]), *one[1:]) for one in stages]
        with stages.timing("store"):
            kept = miss.keep(result.contents, about, spec.label, modules=result.modules, done=done)
    if result.error:
        raise result.error
    return result._replace(contents=kept)


def _compile_onnx(
    given: CompileInput,
    spec: CompileSpec,
    request: CheckRequest | None,
    found: Contents | None,
    scratch: Path,
    stages: Stages,
) -> Compiled:
    """Have a child compile the ONNX model `given` as `spec` says, and check its accuracy.

    `request` is the check to run, or None for no check. `found` is the cache's entry for the model,
    if it has one. The child then checks that, and compiles only if it has to. It works in the
    folder `scratch`, and its timings are added to `stages`.

    Returns what to store in the cache, with the record of the checks. Nothing is stored yet.
    """
    earlier, notes = None, dict(found.notes if found else {})
    if found:
        model = model_of(found, spec.source.name, spec.target.system_library)
        earlier = Cached(portable(model, scratch), Record.in_notes(notes))
    doing = f"{'check' if found else 'compile'} {spec.label}"
    spec = spec._replace(options=spec.options._replace(verify=None))  # the request has the inputs
    journal = Journal(
        scratch,
        spec.options.progress,
        is_private=bool(request and request.inputs),
        may_work_ahead=(os.cpu_count() or 1) > 1 and given.size in MEDIUM_SIZES,
    )
    outcome, rows, modules = journal.run(
        doing, "aioqnn._compiler.tasks:compile_onnx", spec, request, earlier
    )
    stages += outcome.stages
    notes |= outcome.to_keep.as_notes()
    if rows and _rows_in(notes).harmless is not False:  # harm that was seen once is never forgotten
        notes[_ROWS] = rows.to_text()
    contents = outcome.contents or found
    assert contents
    is_new = contents is not found
    return Compiled(contents._replace(notes=notes), outcome.record, is_new, modules, outcome.error)


def _compose(spec: CompileSpec, is_dlc: bool, scratch: Path, stages: Stages) -> Compiled:
    """Have a child compile a DLC file, or a model library if not `is_dlc`, to a context binary.

    `spec` has the file and the target. The binary is written in the folder `scratch`, and the
    child's timings are added to `stages`. Returns what to store in the cache, with an empty record
    of checks, since the CPU cannot run such a model.
    """
    arguments = spec.source.path, is_dlc, spec.label, spec.target, scratch / BINARY
    doing = f"compile {spec.label}"
    graphs, timings = child.run(scratch, doing, "aioqnn._compiler.dlc:compose", *arguments)
    stages += timings
    return Compiled(Contents(Source.of_file(scratch / BINARY), graphs), Record(), is_new=True)
