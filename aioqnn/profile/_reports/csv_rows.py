"""Parses the rows of a profiling CSV into events, even after a spreadsheet has saved it again.

ONNX Runtime's QNN provider and qnn-profile-viewer write the same columns.
"""

import csv
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from ..._qnn.events import RawEvent
from ...errors import InputError
from .. import _events as events
from .._ops import HTP_IDENTIFIER

MAX_LINE = 65_536  # characters
_MAX_TITLE_LINES = 100

_REQUIRED = ("message", "time", "unit of measurement", "event level", "event identifier")
_IDENTIFIER, SOURCE, _TIMESTAMP = "event identifier", "onnx source ops", "msg timestamp"
_DEPTHS = {"ROOT": 0, "SUB-EVENT": 1}
_UNITS = {name.upper(): unit for unit, name in events.UNIT_NAMES.items()} | {
    "UNKNOWN": events.NO_UNIT,
    "BACKEND": events.BACKEND,
}
_TYPES = {
    "INIT": events.INIT,
    "FINALIZE": events.FINALIZE,
    "EXECUTE": events.EXECUTE,
    "NODE": events.NODE,
    "EXECUTE DEVICE": events.EXECUTE_DEVICE,
    "DE-INIT": events.DEINIT,
    "BACKEND": events.BACKEND,
}
# The file calls all of HTP's own events "BACKEND", so only their names tell them apart.
HTP_TYPES = {
    "accelerator (execute) time (cycles)": events.ACCELERATOR_CYCLES,
    "accelerator (execute) time": events.ACCELERATOR_TIME,
    "accelerator (execute excluding wait) time": events.ACCELERATOR_BUSY_TIME,
}

_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,'\u2019\s])[0-9]{3}(?:\1[0-9]{3})*([.,]0+)?")
_DECIMAL = re.compile(r"[+-]?[0-9]{1,20}([.,][0-9]{1,20})?([eE][+-]?[0-9]{1,2})?")
_KEYWORD = re.compile(r"[A-Za-z][A-Za-z _-]*")


class Line(NamedTuple):
    number: int
    cells: dict[str, str]  # by column, in lower case


def lines_in(text: str) -> Iterator[Line]:
    for number, header, cells in _lines(text):
        try:
            yield Line(number, _record(header, cells))
        except ValueError as error:
            raise InputError(f"line {number}: {error}.") from None


def event_on(line: Line) -> RawEvent:
    try:
        return _event(line.cells)
    except ValueError as error:
        raise InputError(f"line {line.number}: {error}.") from None


def _lines(text: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield the line number, column names and cells of each event's line in a CSV's `text`.

    The column names come from the header, in lower case. Titles, blank lines and comments are
    skipped. Raises `InputError` if there is no header, or if a line is too long or lacks columns.
    """
    header: list[str] = []
    delimiter = ","
    for number, line in enumerate(re.split(r"\r{0,2}\n|\r", text.replace("\ufeff", "")), 1):
        if len(line) > MAX_LINE:
            raise InputError(f"line {number} is longer than {MAX_LINE:,} characters.")
        if "identifier" in line.lower() and (found := _header(line)):
            header, delimiter = found  # it comes again where captures were joined
        elif not header:
            if number > _MAX_TITLE_LINES:
                break
        elif any(map(str.strip, cells := _cells(line, delimiter))):
            if line.startswith("#") and not any(cells[1:]):
                continue
            if len(cells) <= max(map(header.index, _REQUIRED)):
                raise InputError(
                    f"line {number} has {len(cells)} of the header's {len(header)} columns: "
                    f"{line[:80]!r}. If it is cut short or is not an event, delete it."
                )
            yield number, header, cells
    if not header:
        raise InputError(
            "it is neither a saved profile nor a profiling CSV, whose header names "
            "the columns Message, Time, Unit of Measurement, Event Level and Event Identifier."
        )


def _header(line: str) -> tuple[list[str], str] | None:
    for delimiter in ",;\t|":
        names = [" ".join(c.lower().replace("_", " ").split()) for c in _cells(line, delimiter)]
        if all(names.count(name) == 1 for name in _REQUIRED):
            while not names[-1]:
                names.pop()
            return names, delimiter
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    if '"' in line:
        try:
            return next(csv.reader([line], delimiter=delimiter, strict=True, skipinitialspace=True))
        except csv.Error:
            pass  # ONNX Runtime quotes nothing, so this quote is part of a name
    return line.split(delimiter)


def _record(header: list[str], cells: list[str]) -> dict[str, str]:
    """Pair the `cells` of one CSV row with the column names in `header`, and return them as a dict.

    ONNX Runtime quotes nothing, so an op's name with commas in it fills several cells, which are
    joined again here. Raises `ValueError` if the columns are in an order that does not allow that.
    """
    record = dict(zip(header, map(str.strip, cells), strict=False))
    at = header.index(_IDENTIFIER)
    ends = [i for i, cell in enumerate(cells) if _ends_name(cell.strip())]
    if at == len(header) - 1:  # past the end of a name are the user's notes, without a heading
        end = max((i for i in ends if i >= at), default=len(cells))
        record[_IDENTIFIER] = ",".join(cells[at : end + 1]).rstrip(", ").strip()
        return record
    end = ends[0] if ends else at
    sourced = header[at + 1 :] == [SOURCE]
    if end < at or (end > at and not sourced):
        raise ValueError("a name with a comma was split over several cells. Join them")
    record[_IDENTIFIER] = ",".join(cells[at : end + 1]).strip()
    if sourced:
        record[SOURCE] = ",".join(cells[end + 1 :]).rstrip(", ").strip()
    return record


def _ends_name(cell: str) -> bool:
    return cell.lower() in HTP_TYPES or bool(HTP_IDENTIFIER.fullmatch(cell))


def _event(record: dict[str, str]) -> RawEvent:
    message, value, unit_name, level, identifier = (record[name] for name in _REQUIRED)
    depth, unit = _DEPTHS.get(level.upper()), _UNITS.get(unit_name.upper())
    if depth is None:
        raise ValueError(f"Event Level must be ROOT or SUB-EVENT, and is {level[:80]!r}")
    if unit is None:
        raise ValueError(f"the unit must be one of {', '.join(_UNITS)}, and is {unit_name[:80]!r}")
    if not _KEYWORD.fullmatch(message):
        raise ValueError(f"Message must be an event's type, such as NODE, and is {message[:80]!r}")
    kind = _TYPES.get(message.upper(), events.UNTYPED)
    if kind != events.NODE:
        kind = HTP_TYPES.get(identifier.lower(), kind)
    number = _number(value)
    if number is not None and abs(number) >= 2**64:
        number = None
    if unit < events.OBJECT and (number is None or number < 0):
        raise ValueError(
            f"Time must be a count with all of its digits, and is {value[:80]!r}. "
            "In a spreadsheet, format that column as plain numbers"
        )
    timestamp = events.amount(_number(record.get(_TIMESTAMP, "")) or 0)
    return RawEvent(depth, kind, unit, number or 0, timestamp, identifier)


def _number(text: str) -> int | float | None:
    if text.isascii() and text.isdigit() and len(text) <= 20:
        return int(text)
    # QNN counts in whole numbers, so "1.234" and "1,234" can only be a spreadsheet's 1234.
    if grouped := len(text) <= 40 and _GROUPED.fullmatch(text):
        return int(text.removesuffix(grouped[2] or "").replace(grouped[1], ""))
    if not _DECIMAL.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    if int(number.as_tuple().exponent) > 0:  # 3.76E+06: digits were lost
        return None
    return int(number) if number == int(number) else float(number)


def order_error(number: int, sign: str) -> InputError:
    return InputError(
        f"line {number}: {sign}. "
        "The rows must keep their order: save the file unsorted and unfiltered."
    )
