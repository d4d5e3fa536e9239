"""The parent's side of compiling and checking plain ONNX."""

from pathlib import Path
from typing import NamedTuple

from .._cache import fingerprint
from .._cache.contents import model_of
from .._cache.entry import Contents
from .._model.evidence import Evidence
from .._model.model import Stages, Target
from .._model.report import AccuracyReport
from .._model.source import Source
from .._subprocess.journal import Journal
from .._subprocess.messages.job import Job
from .._subprocess.messages.portable import portable
from .._subprocess.messages.record import Cached, Outcome, Record, Request, where_of
from ..errors import QnnError
from .onnx_job import import_compiler
from .row_notes import noting_rows, probed_rows

_FINGERPRINT = "fingerprint"


class Checked(NamedTuple):
    contents: Contents  # for the cache to keep
    record: Record
    compiled: bool
    error: QnnError | None = None  # as in `Outcome`


def record_in(found: Contents) -> Record | None:
    """None if another version of the rewrites, the check or the compiler made the entry."""
    is_current = fingerprint.holds(found.notes.get(_FINGERPRINT))
    return Record.in_notes(found.notes) if is_current else None


def checked(
    job: Job, request: Request | None, found: Contents | None, scratch: Path, stages: Stages
) -> Checked:
    """Check what the cache has, and compile only if it has nothing or that has to change."""
    cached, library = None, job.target.system_library
    if found:
        model = portable(model_of(found, job.source.name, library), scratch)
        cached = Cached(model, Record.in_notes(found.notes) or Record())
    journal, doing = Journal(scratch, job.options.progress), "check" if found else "compile"
    job = job._replace(options=job.options._replace(verify=None))  # the request has its arrays
    outcome, rows, modules = journal.run(f"{doing} {job.label}", _in_child, job, request, cached)
    stages += outcome.stages
    contents = outcome.contents or found
    assert contents
    notes = {**noting_rows(found.notes if found else {}, rows), **outcome.to_keep.as_notes()}
    modules += found.notes[_FINGERPRINT]["modules"] if found else []
    notes[_FINGERPRINT] = fingerprint.taken(modules)
    is_new = outcome.contents is not None
    return Checked(contents._replace(notes=notes), outcome.record, is_new, outcome.error)


def unchecked(job: Job, request: Request, found: Checked, why: QnnError) -> Checked:
    """What the cache has runs without the packages and the process that a check takes."""
    note = f"The check cannot run here: {why.args[0]}"
    report = AccuracyReport("", where_of(job.target), "sample inputs", notes=(note,))
    return found._replace(record=found.record.having(request.key, report))


def _in_child(
    journal: Journal, job: Job, request: Request | None, cached: Cached | None
) -> tuple[Outcome, Evidence | None, list[str]]:
    stages = Stages()
    with stages.timing("compile.import"):
        import_compiler(job.label)
        from .._compiler.pipeline import compile_and_check
    outcome = compile_and_check(journal, job, request, cached, stages)
    rows = None
    if request is not None:
        with outcome.stages.timing("compile.compare"):
            rows = probed_rows(journal, job, request.inputs)
    return outcome, rows, fingerprint.modules_in_use()


def report_of(
    record: Record, request: Request | None, source: Source, target: Target
) -> AccuracyReport:
    return record.report(request, source.name, where_of(target))
