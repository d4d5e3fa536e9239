"""``aioqnn compile``: compiles a model for a chosen SoC, and writes it to a file or a folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from rich import filesize
from typer import Option

from aioqnn._model.host_work import log_host_work
from aioqnn._model.model import Model, Target
from aioqnn._model.options import ModelOptions
from aioqnn._model.parts import SplitModel, binaries_of
from aioqnn._model.sizes import Dims, Size, SizedModel
from aioqnn._prepare.ahead import Compiled, compile_ahead, each_size, float16_inputs
from aioqnn._prepare.export import (
    export,
    listed_files,
    manifest_beside,
    remove_outdated,
    write_manifest,
)
from aioqnn._prepare.progress import following
from aioqnn._prepare.target import make_target
from aioqnn._qnn.socs import soc_name
from aioqnn._tasks.workers import offload
from aioqnn.cli import running, terminal
from aioqnn.cli.input_files import Arrays
from aioqnn.cli.input_sets import batches_of_one, inputs_of, read_sets
from aioqnn.cli.output_files import make_folder
from aioqnn.cli.parameters import (
    HiddenInputOption,
    InputListOption,
    InputsArgument,
    JsonOption,
    Loading,
    ModelArgument,
    with_loading,
)
from aioqnn.cli.served_tasks import recognise
from aioqnn.errors import InputError, ModelError

_OTHER_FORMATS = (".dlc", ".so", ".dll", ".tflite", ".pte", ".zip")
_NO_FALLBACK = (
    "A bare context binary cannot hold nodes for the host, so to use the fallback, end the "
    "output's name in .onnx."
)
_ONLY_SAMPLES = (
    "it was checked on sample inputs alone, and no call of a compiled model is checked. Give real "
    "inputs after the model's name, to have it checked on those."
)
_NO_LIMITS = (
    "a bare context binary has no place for the limits of its inputs, so it cannot refuse those "
    "that are too large or too small for float16. An output whose name ends in .onnx does."
)


class _Destination(NamedTuple):
    path: Path  # of the one file, or the name that the files of several sizes start with
    is_folder: bool

    @property
    def as_onnx(self) -> bool:
        return self.path.suffix.lower() == ".onnx"


class _Written(NamedTuple):
    models: Sequence[Model | SplitModel]
    files: Sequence[Path]
    manifest: Path | None


@with_loading(without=("performance",))
def compile(
    model: ModelArgument,
    inputs: InputsArgument = None,
    more_inputs: HiddenInputOption = None,
    input_list: InputListOption = None,
    output: Annotated[
        str | None,  # a Path would drop the slash that tells of a folder
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A folder gets the model with all its sizes. A name that ends in .onnx gets an "
            "EPContext model, and one in .bin the bare context binary.  "
            "[default: <MODEL's stem>_ctx.onnx]",
        ),
    ] = None,
    embed: Annotated[
        bool | None,
        Option(
            "--embed/--no-embed",
            show_default=False,
            help="Whether an EPContext model holds its binary, or has it beside it as "
            "<stem>_qnn.bin.  [default: it holds up to 1 GB]",
        ),
    ] = None,
    context_length: Annotated[
        int | None, Option(min=2, help="For a language model: the most tokens in all.")
    ] = None,
    *,
    loading: Loading,
    as_json: JsonOption = False,
) -> None:
    """Compile a model ahead of time, and save it for a device.

    Its results are compared with the CPU's on the INPUT files, or on samples if none are given.
    """
    given, files = loading.arguments(), [*(inputs or ()), *(more_inputs or ())]
    is_language_model = context_length is not None or recognise(model) == "generate"
    to = _destination(model, output or (f"{model.stem}_ctx/" if is_language_model else None))
    if embed is not None and not to.as_onnx:
        raise InputError("--embed and --no-embed are for an output whose name ends in .onnx.")
    if (files or input_list) and given["verify"] is False:
        raise InputError("inputs are for the check, which --no-verify leaves out. Drop one.")
    if is_language_model and (files or input_list or given["dims"] or given["pad"]):
        raise InputError(
            "a language model is checked on text of its own, and sized by --context-length. "
            "Leave out the inputs, --dim and --pad."
        )
    if is_language_model and not to.is_folder:
        raise InputError("a language model is several files. Give --output a folder.")

    async def calls_at(dims: Mapping[str, Any] | None) -> list[Arrays]:
        """Read the command's input files, and return the arrays of each call, or [] if it has none.

        `dims` sizes the model's open dimensions, which decides how a large array splits into calls.
        """
        if not (files or input_list):
            return []
        sets = read_sets(await inputs_of(model, dims), files, input_list)
        _check_not_among(to.path, sets.files, "an input of this command")
        return sets.calls

    async def work() -> dict[str, Any]:
        target = await make_target(loading.backend, loading.soc, given["options"])
        batch = {}
        if files or input_list:  # one row a call, so that the result takes a batch of any size
            ones = await batches_of_one(model)
            batch = {name: 1 for name in ones if name not in (given["dims"] or {})}
        calls = await calls_at(dims := batch | (given["dims"] or {}))
        fallback = given["fallback"] if to.as_onnx else None  # a bare binary has no host parts
        options = ModelOptions(fallback, calls or given["verify"], given["rewrite"])
        with terminal.progress(f"Compiling {model.name} for {target.describe()}"):
            async with following(terminal.tell_step) as steps:
                options = options._replace(progress=steps)
                if is_language_model:
                    from aioqnn.generate._compile import compile_language_model

                    arguments = model, to.path.parent, target, context_length, options, embed
                    return _report(_Written(*await compile_language_model(*arguments)), target, to)
                compiled = await _compiled(model, target, loading, dims, options, to)
                if batch and not _runs_in_slices(compiled):
                    options = options._replace(verify=await calls_at(dims := given["dims"]))
                    compiled = await _compiled(model, target, loading, dims, options, to)
            written = await _write(compiled, model, to, embed)
        if compiled.cache and compiled.accuracy and compiled.accuracy.outputs:
            if not calls:
                terminal.note("note", _ONLY_SAMPLES)
            if not to.as_onnx and any(map(float16_inputs, each_size(compiled).values())):
                terminal.note("note", _NO_LIMITS)
        return _report(written, target, to)

    with _making(to.path.parent):
        report = running.run(work())
    if as_json:
        terminal.print_json(report)
    else:
        _print_text(report, to, is_language_model)


async def _compiled(
    model: Path,
    target: Target,
    loading: Loading,
    dims: Dims,
    options: ModelOptions,
    to: _Destination,
) -> Compiled:
    """Compile and check `model` for `target` at the sizes in `dims`, and return the result.

    `options` says how: the fallback, the check and the rewrites. `loading` holds the command's
    other options, such as --pad and --soc. Nothing is written yet, and `to`, the destination,
    matters only for its format: a bare context binary can hold neither nodes for the host nor
    limits on inputs.

    A model that came compiled is returned as it is, or refused if the command asks for another SoC
    or other compile settings.
    """
    given = loading.arguments()
    try:
        compiled = await compile_ahead(
            model, target, dims or None, given["pad"], options, measures_limits=to.as_onnx
        )
    except ModelError as error:
        if to.as_onnx or 'fallback="cpu"' not in error.args[0]:
            raise
        message = f"{error.args[0]} {_NO_FALLBACK}"
        raise ModelError(message, code=error.code, log=error.log) from None
    log_host_work(compiled, model.name)
    if given["options"] and not compiled.cache:
        raise InputError(
            f"{model} is already compiled, so --optimization and --vtcm-mb cannot change "
            "it. Start from its source."
        )
    made_for = _soc_of([*each_size(compiled).values()])
    if loading.soc and not compiled.cache and made_for != target.soc_name:
        raise ModelError(
            f"{model} is already compiled, for {made_for or 'a SoC that it does not name'}"
            f", and cannot be compiled again for {target.soc_name}. Start from its source."
        )
    return compiled


def _runs_in_slices(compiled: Compiled) -> bool:
    """Whether the `compiled` model can run a batch of any length, by splitting it into calls.

    That is so if the accuracy check showed, at each of its sizes, that the rows of a batch do not
    affect each other.
    """
    sizes = each_size(compiled).values()
    graphs = (one if isinstance(one, SplitModel) else one.graphs[0] for one in sizes)
    return all(graph.rows and graph.rows.harmless for graph in graphs)


async def _write(compiled: Compiled, model: Path, to: _Destination, embed: bool | None) -> _Written:
    """Save `compiled` at the destination `to`, and return the models and files that were written.

    Each size gets its own file, such as ``model_ctx_64.onnx``. ONNX files that are several sizes,
    or go to a folder, also get a manifest: a JSON file that lists them, so that they load as one
    model. If it replaces an earlier manifest, the files that only that one listed are deleted.

    `model` is the original's path, and a file that would overwrite it raises InputError. `embed`
    says whether an EPContext model holds its context binary or has it in a file beside it. With
    None, it holds up to 1 GB.
    """
    models, path = each_size(compiled), to.path
    paths = {
        size: path.with_stem(f"{path.stem}_{'x'.join(map(str, size))}") if size else path
        for size in models
    }
    for one in paths.values():
        _check_file(one, model)
    is_several = to.is_folder or isinstance(compiled, SizedModel)
    manifest = manifest_beside(path) if to.as_onnx and is_several else None
    earlier = await offload(listed_files, manifest) if manifest else set()
    if manifest:  # one of an earlier compile must never list files of this one
        await offload(manifest.unlink, True)
    written: dict[Size, Sequence[Path]] = {}
    for size, its in models.items():
        written[size] = await export(
            its, paths[size], format="onnx" if to.as_onnx else "binary", embed=embed
        )
    if manifest:
        await write_manifest(manifest, model.stem, compiled, written)
        sources = [model, *(file for one in models.values() for file in one.origins)]
        await offload(remove_outdated, path.parent, earlier, sources)
    return _Written([*models.values()], [one for its in written.values() for one in its], manifest)


def _soc_of(models: Sequence[Model | SplitModel]) -> str | None:
    info = next((binary.info for one in models for binary in binaries_of(one)), None)
    return soc_name(info.soc) if info and info.soc else None


def _report(written: _Written, target: Target, to: _Destination) -> dict[str, Any]:
    models, files, manifest = written
    binaries = [binary for one in models for binary in binaries_of(one)]
    kind = "EPContext ONNX" if to.as_onnx else "context binary"
    size = sum(one.binary.size for one in binaries)
    if not binaries:  # all of it runs on the host
        kind, size = "ONNX", sum(file.stat().st_size for file in files)
    caches = {one.cache for one in models}
    return {
        "files": list(map(str, files)),
        "manifest": manifest and str(manifest),
        "format": kind,
        "size": size,
        "backend": target.backend,
        "soc": _soc_of(models),
        "sdk": binaries[0].info.build_id if binaries else target.build_id,
        "cache": "miss" if "miss" in caches else caches.pop(),
    }


def _print_text(report: dict[str, Any], to: _Destination, is_language_model: bool) -> None:
    wrote = f"Wrote {' and '.join(report['files'])}"
    if report["format"] == "ONNX":
        terminal.say(
            f"{wrote}: plain ONNX, since nothing was compiled. All of it runs on the host."
        )
    else:
        terminal.say(
            f"{wrote}: {report['format']}, {filesize.decimal(report['size'])}, for "
            f"{report['soc'] or report['backend']}, by SDK {report['sdk']}."
        )
    if report["manifest"]:
        whole = to.path.parent if to.is_folder else report["manifest"]
        opener = "open_generator" if is_language_model else "open_graph"
        terminal.say(f"To load it as one model, give {whole} to aioqnn.{opener}.")


def _destination(model: Path, output: str | None) -> _Destination:
    """Work out the file to write for the compiled `model`, and whether the user named a folder.

    `output` is the value of --output. It names a folder if it is one already, ends in a slash, or
    is a new name with no suffix. The file is then ``<stem>_ctx.onnx`` there, and with no `output`
    it is that in the current folder. A name that cannot be used raises InputError now, so that the
    mistake does not cost a long compile.
    """
    path = Path(os.path.expanduser(output or ""))
    has_no_suffix = not path.suffix and not path.exists()
    is_folder = bool(output and (output.endswith(("/", os.sep)) or path.is_dir() or has_no_suffix))
    if is_folder or not output:
        path /= f"{model.stem}_ctx.onnx"
    _check_file(path, model)
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"aioqnn does not write {path.suffix} files. Name a folder, which you may then zip, or "
            "end the name in .onnx for an EPContext model, or in .bin for a context binary."
        )
    return _Destination(path, is_folder)


def _check_file(path: Path, model: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --output a file's name, such as model.bin.")
    _check_not_among(path, [model], "the model itself")


def _check_not_among(path: Path, others: Sequence[Path], what: str) -> None:
    if path.exists() and any(one.exists() and path.samefile(one) for one in others):
        raise InputError(f"{path} is {what}. Give --output another name.")


@contextmanager
def _making(folder: Path) -> Iterator[None]:
    """Create `folder` and its parents, and remove the new ones if the block fails with them empty.

    Creating it before the compile makes a bad path fail early.
    """
    new = [one for one in (folder, *folder.parents) if not os.path.exists(one)]

    def remove() -> None:
        with suppress(OSError):
            for one in new:
                one.rmdir()

    with terminal.undone_on_failure(remove):
        make_folder(folder)
        yield
