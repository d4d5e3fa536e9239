"""Keeps what was shown of a model's rows in its cache entry, so that a later load pays nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._compiler.graph.cpu import Tensors
from .._model.evidence import NOT_CHECKED, Evidence
from .._subprocess.journal import Failure, Journal
from .._subprocess.messages.job import Job

_NOTE = "rows"
_UNKNOWN = Evidence(None, "its cache entry does not say")


def probed_rows(journal: Journal, job: Job, given: Sequence[Tensors]) -> Evidence:
    """The child's side. A crash of the CPU costs the model its batch multiples, and no more."""
    from .._compiler.padding.rows import probe_rows

    found = journal.step(_NOTE, lambda _: probe_rows(job.source, job.label, job.dims, given))
    if isinstance(found, Failure):
        return Evidence(None, f"the check of that failed ({found.text})")
    return found


def noting_rows(notes: Mapping[str, Any], found: Evidence | None) -> dict[str, Any]:
    """An entry's notes with what was `found`. Harm that any inputs have shown is not forgotten."""
    if found is None or rows_in(notes, checked=True).harmless is False:
        return dict(notes)
    return {**notes, _NOTE: found.to_text()}


def rows_in(notes: Mapping[str, Any], *, checked: bool) -> Evidence:
    """A load that is not `checked` allows the same calls whether or not an earlier one was."""
    found = Evidence.from_text(notes.get(_NOTE, ""), _UNKNOWN)
    return found if checked or found.harmless is False else NOT_CHECKED
