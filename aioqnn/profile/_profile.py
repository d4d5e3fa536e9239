"""`Profile`, which holds the profiling events of one call or of many, and makes reports of them."""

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
    """Shows where the time of a call went, op by op.

        outputs = await graph.execute(inputs, profile="detailed")
        print(outputs.profile)
        slowest = max(outputs.profile.ops, key=lambda op: op.duration)

    Profiles come from `Outputs.profile`, `Context.profile`, `Profile.aggregate` and `Profile.load`.
    In a profile from a file, attributes such as ``soc`` and ``emulated`` are ``None`` if the file
    does not give them.
    """

    # Reports import their modules when used: most programs never print a profile.

    def findings(self) -> "tuple[Finding, ...]":
        """Advice on how to make the model faster: up to five findings, the largest share first.

        Each finding has a ``cause`` of slowness, a short name for it (``kind``), its ``share`` of
        the time or of the padded size from 0 to 1, and a ``remedy``. Causes with a small share are
        left out, so the result may be empty.
        """
        from ._findings import findings

        return findings(self)

    def table(self, limit: int | None = 20) -> str:
        """A text report with a table of the `limit` costliest ops, or of all if `limit` is None.

        A headline comes before the table, and notes and advice follow it. A profile with no ops,
        such as a load's, lists its events instead. This is also what ``print(profile)`` shows.
        """
        from ._reports.text import report

        return report(self, limit)

    def waterfall(self, limit: int | None = 20, *, width: int = 100) -> str:
        """A text chart with a bar for each of the `limit` costliest ops, in the order they ran.

        With a `limit` of None, every op is shown. `width` is the chart's width in characters. A
        profile with no ops, such as a load's, gives the text of `table` instead, which lists its
        events.
        """
        from ._reports.text import waterfall

        return waterfall(self, limit, width)

    def _repr_html_(self) -> str:
        from ._reports.html import fragment

        return fragment(self)

    def to_html(self) -> str:
        """The profile as one self-contained HTML page, with a flame graph and sortable tables."""
        from ._reports.html import page

        return page(self)

    def to_csv(self) -> str:
        """The profile as CSV text, with a row for each op and its median and p95 cost.

        The percentiles are taken over the execute calls. Ops that the backend fused each have their
        own row, and the ``group`` column has their joint type, such as ``Conv2d+Relu``.
        """
        from ._reports.exports import ops_csv

        return ops_csv(self)

    def to_chrome_trace(self) -> str:
        """Every call and op as JSON for Perfetto or ``chrome://tracing``."""
        from ._reports.exports import chrome_trace

        return chrome_trace(self)

    def emit_spans(self, tracing: Tracing | None = None) -> None:
        """Send the profile to OpenTelemetry as spans, with a trace for each call.

        This is meant for a profile that was loaded from a file. The calls are laid one after
        another, and the last ends now. `tracing` gives the tracer provider, which defaults to the
        global one, and the limit on op spans for each call. Its limits per second do not apply.

        After every 512 spans this waits for the exporter, so that its queue does not overflow. It
        stops doing so once a flush fails or takes over five seconds. The last spans may still be
        queued when it returns.
        """
        from ._reports.exports import emit_spans

        emit_spans(self, tracing or Tracing())

    def to_json(self) -> str:
        """The whole profile as JSON text, in the versioned format that `Profile.load` reads."""
        from ._reports.saved import dumps

        return dumps(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the profile atomically to `path`, as JSON that `Profile.load` can read."""
        from ._reports.files import write

        write(Path(path), self.to_json())

    def save_objects(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each binary object in the profile to a file in `folder`, and return the paths.

        Such an object is opaque data that the backend attached to an event, such as an optrace,
        which is QNN's own trace of its ops. No existing file is overwritten.
        """
        from ._reports.files import save_objects

        return save_objects(self, Path(folder))

    @staticmethod
    def load(path: str | os.PathLike[str], *, graph: str | None = None) -> "Profile":
        """Read a saved profile, or the CSV of ONNX Runtime's QNN provider or qnn-profile-viewer.

        If the file at `path` holds several calls, the result is their aggregate. If it holds runs
        of several graphs, `graph` must name the one to read. `graph` is ignored if the file names
        no graph. Raises `InputError` if the file is not a profile, is damaged or is over 256 MiB,
        or if `graph` is needed and missing, or is not one of the file's graphs.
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
    """Make the `Profile` of one call, without reading its events yet.

    `read` is a function that returns the call's events. Most profiles are never looked at, so it is
    called only when they are needed. A reader that does not need every op calls ``read(True)``,
    which allows the function to save time by skipping the events of all ops but the first.

    `ops` maps each QNN node's name to a pair: the model's own name for that node, and its op type.
    The other arguments say what ran and where, and become the profile's attributes.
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
