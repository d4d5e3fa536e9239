"""`Profile`: the events of one call, or of many, with their reports."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from .._qnn.events import RawEvent
from ._data import CallRows, ProfileData
from ._ops import Names
from ._tracing import Tracing

if TYPE_CHECKING:
    from ._findings import Finding


class Profile(ProfileData):
    """Where the time of a call went.

        outputs = await graph.execute(inputs, profile="detailed")
        print(outputs.profile)
        slowest = max(outputs.profile.ops, key=lambda op: op.duration)

    Profiles come from `Outputs.profile`, `Context.profile`, `Profile.aggregate` and
    `Profile.load`. A label that a file does not give, ``emulated`` included, is ``None``.
    """

    # Reports import their modules when used: most programs never print a profile.

    def findings(self) -> "tuple[Finding, ...]":
        """What is worth changing, largest first: ``kind``, ``share``, ``cause`` and ``remedy``."""
        from ._findings import findings

        return findings(self)

    def table(self, limit: int | None = 20) -> str:
        """The `limit` heaviest ops as text, which is also what ``print`` shows."""
        from ._reports.text import report

        return report(self, limit)

    def waterfall(self, limit: int | None = 20, *, width: int = 100) -> str:
        """The `limit` heaviest ops in the order that they ran, as bars for a terminal."""
        from ._reports.text import waterfall

        return waterfall(self, limit, width)

    def _repr_html_(self) -> str:
        from ._reports.html import fragment

        return fragment(self)

    def to_html(self) -> str:
        """One self-contained page, with a flame graph and tables that sort."""
        from ._reports.html import page

        return page(self)

    def to_csv(self) -> str:
        """The rows of `by_op`, for a spreadsheet."""
        from ._reports.exports import ops_csv

        return ops_csv(self)

    def to_chrome_trace(self) -> str:
        """Every call and op as JSON for Perfetto or ``chrome://tracing``."""
        from ._reports.exports import chrome_trace

        return chrome_trace(self)

    def emit_spans(self, tracing: Tracing | None = None) -> None:
        """Make spans of a profile from a file: a trace for each call, the last ending now.

        This waits for the exporter, so that no span is dropped.
        """
        from ._reports.exports import emit_spans

        emit_spans(self, tracing or Tracing())

    def to_json(self) -> str:
        """Everything in the profile, in the versioned form that `load` reads."""
        from ._reports.saved import dumps

        return dumps(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_json` to a file, atomically."""
        from ._reports.files import write

        write(Path(path), self.to_json())

    def save_objects(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each opaque object, such as an optrace, to a new file, and give their paths."""
        from ._reports.files import save_objects

        return save_objects(self, Path(folder))

    @staticmethod
    def load(path: str | os.PathLike[str], *, graph: str | None = None) -> "Profile":
        """Read a saved profile, or the CSV of ONNX Runtime's QNN provider or qnn-profile-viewer.

        `graph` chooses among the graphs of a capture that has several.
        """
        from ._reports.files import load

        calls = [profile_of_rows(call) for call in load(Path(path), graph)]
        return calls[0] if len(calls) == 1 else Profile.aggregate(calls)

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        runs = f", {len(self.runs)} runs" if self._members else ""
        return f"<Profile of {self.operation} {self.model!r}: {len(self.ops)} ops{runs}>"


def profile_of_call(
    read: Callable[..., Iterable[RawEvent]],
    *,
    model: str,
    graph: str,
    backend: str,
    soc: str | None,
    emulated: bool,
    ops: Names | None = None,
) -> Profile:
    """Make the `Profile` of a call, without reading its events yet.

    Every profiled call comes here, so `read` runs only when the events are wanted. ``read(True)``
    may leave out all ops but the first.
    """
    profile = Profile()
    profile._read = read
    profile.model, profile.graph, profile.backend = model, graph, backend
    profile.soc, profile.emulated = soc, emulated
    if ops:
        profile._names = ops
    return profile


def profile_of_rows(call: CallRows) -> Profile:
    profile = Profile()
    profile._read, profile._names, profile._elapsed = call.rows.copy, call.names, call.elapsed
    vars(profile).update(call.labels)
    return profile
