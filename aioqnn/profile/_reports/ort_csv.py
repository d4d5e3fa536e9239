"""Reads the profiling CSV of ONNX Runtime's QNN provider."""

import itertools
from collections.abc import Sequence

from ..._qnn.events import RawEvent
from ...errors import InputError
from .. import _events as events
from .._ops import HTP_IDENTIFIER
from .csv_rows import HTP_TYPES, SOURCE, Line, event_on, order_error

_OF_A_RUN = {events.NODE, *HTP_TYPES.values()}

Call = tuple[str, list[RawEvent]]
"""An operation's name and its events."""


def read(lines: Sequence[Line]) -> tuple[list[Call], dict[str, tuple[str, None]]]:
    """Parse the `lines` of a profiling CSV from ONNX Runtime's QNN provider.

    Returns the calls and a table of names. Each call is its operation, such as "execute" or "load",
    and its events. The table maps a QNN node's name to its ONNX node's name and None, since the
    file gives no op types. It has only the nodes for which the file names a single ONNX node.
    Raises `InputError` if there are no events, or if they are damaged, reordered or cut short.
    """
    rows, line_numbers, names = [], [], {}
    for line in lines:
        rows.append(row := event_on(line))
        line_numbers.append(line.number)
        source, node = line.cells.get(SOURCE), HTP_IDENTIFIER.fullmatch(row.identifier)
        if source and node and ";" not in source:  # for several fused nodes, no one name fits
            names[node[1]] = source, None
    if not rows:
        raise InputError("it has a header and no events. Was profiling_level set for the run?")
    if rows[0].depth:
        raise order_error(line_numbers[0], "a SUB-EVENT comes before any ROOT event")
    return _calls(rows, line_numbers), names


def _calls(rows: list[RawEvent], line_numbers: list[int]) -> list[Call]:
    """Split `rows`, the events of a profiling CSV, into calls.

    Each call is a pair: its operation, such as "execute" or "load", and its events. The file marks
    no boundaries, so they are found from the one event in each call that gives its total time.
    Raises `InputError` if the rows were reordered or the last call is cut short. `line_numbers` has
    each event's line in the file, for those messages.
    """
    roots = [index for index, row in enumerate(rows) if row.depth == 0]
    totals = [index for index in roots if rows[index].type in events.OPERATIONS]
    first = next((row for row in rows if row.type in _OF_A_RUN or row.type == events.EXECUTE), None)
    cut_short = False
    if not totals:
        starts = [index for index in roots if rows[index].identifier == rows[0].identifier]
    elif first is not None and first.type == events.EXECUTE:  # a total leads its call
        starts = [0, *totals[1:]]
    else:  # a total ends its call, as on HTP
        ends = set(totals)
        starts = [0, *(b for a, b in itertools.pairwise(roots) if a in ends)]
        if starts[-1] > totals[-1]:
            cut_short = any(row.type in _OF_A_RUN for row in rows[starts[-1] :])
            if not cut_short:
                starts.pop()

    calls = []
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
        kinds = (events.OPERATIONS.get(row.type) for row in rows[start:end] if row.depth == 0)
        calls.append((next(filter(None, kinds), "execute"), rows[start:end]))
        _check_order(calls[-1], line_numbers[start:end])
    if cut_short:
        raise InputError(
            f"the run that starts on line {line_numbers[starts[-1]]} is cut short at line "
            f"{line_numbers[-1]}. If the rows were sorted, undo that. "
            "Otherwise delete those lines to read the rest."
        )
    return calls


def _check_order(call: Call, line_numbers: list[int]) -> None:
    """Raise `InputError` if the events of one `call` in a profiling CSV were reordered.

    `call` is an operation's name, such as "execute", and its events. The signs are a total that
    comes twice, or an op under an event where none belongs. Rows that were sorted in a spreadsheet
    would still parse, and give wrong figures. `line_numbers` has each event's line in the file, for
    the message.
    """
    operation, rows = call
    seen: set[int] = set()
    parent = rows[0]
    for number, row in zip(line_numbers, rows, strict=True):
        if row.depth == 0:
            if row.type in seen and row.type in HTP_TYPES.values():
                raise order_error(number, f"{row.identifier[:80]!r} comes twice in one run")
            seen.add(row.type)
            parent = row
        elif row.type == events.NODE and row.unit == events.CYCLES:
            strayed = parent.type == events.EXECUTE and events.ACCELERATOR_CYCLES in seen
            if strayed or operation != "execute":
                raise order_error(number, f"an op's cycles come under {parent.identifier[:80]!r}")
