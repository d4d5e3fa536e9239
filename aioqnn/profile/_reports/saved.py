"""Writes and reads the JSON format in which a profile is saved.

Of its keys, only ``names``, ``tables`` and ``calls`` are read back. ``summary`` is worked out from
them, and is there for scripts that want figures without knowing QNN's events. Each of ``tables``
has the names, types and shapes of ops, and a call may refer to one by its index. A call that does
not takes its ops' names and types from ``names``.
"""

import base64
import json
import math
from collections.abc import Sequence
from typing import Any

from ..._qnn.events import RawEvent
from ...errors import InputError
from .. import _statistics as statistics
from .._data import LABELS, PADDING, CallRows, ProfileData
from .._details import NO_DETAIL, Details, OpTable, table_of
from .._findings import findings
from .._op import FIGURES, OpStatistics

FORMAT = "aioqnn.profile"
VERSION = 1


def dumps(profile: ProfileData) -> str:
    summary = _labels(profile) | {
        "runs": len(profile.runs),
        "duration": profile.duration,
        "duration_p95": statistics.percentile((run.duration for run in profile.runs), 0.95),
        "cycles": profile.cycles,
        "ops": _dump_rows(profile.by_op(fused=False), OpStatistics._fields[:-1]),
        "types": _dump_rows(profile.by_type(fused=False), FIGURES),
        "fused_ops": _dump_rows(profile.by_op(), OpStatistics._fields),
        "fused_types": _dump_rows(profile.by_type(), FIGURES),
        "findings": [finding._asdict() for finding in findings(profile)],
    }
    tables = {id(call._names): call._names for call in profile._calls}
    numbers = {key: number for number, key in enumerate(tables)}
    document = {
        "format": FORMAT,
        "version": VERSION,
        "summary": summary,
        "names": {node: known for table in tables.values() for node, known in table.items()},
        "tables": [_dump_table(table_of(table)) for table in tables.values()],
        "calls": [
            _labels(call)
            | {"table": numbers[id(call._names)]}
            | {"elapsed_us": call._elapsed, "events": list(map(_dump_event, call._rows))}
            for call in profile._calls
        ],
    }
    return json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n"


def _labels(profile: ProfileData) -> dict[str, Any]:
    known = [label for label in (*PADDING, "queued") if getattr(profile, label) is not None]
    return {label: getattr(profile, label) for label in (*LABELS, *known)}


def _dump_rows(rows: Sequence[OpStatistics], fields: Sequence[str]) -> list[dict[str, Any]]:
    return [{name: getattr(row, name) for name in fields} for row in rows]


def _dump_table(table: OpTable) -> dict[str, Any]:
    own = {node: one for node in table if (one := table.details.get(node)) is not NO_DETAIL}
    parts = {name: _dump_table(part) for name, part in table.parts.items()}
    return {"names": table, "details": Details.of(own).text, "parts": parts}


def _dump_event(row: RawEvent) -> list[Any]:
    value = row.value if math.isfinite(row.value) else str(row.value)
    fields: list[Any] = [row.depth, row.type, row.unit, value, row.timestamp, row.identifier]
    if row.data is not None:
        fields += [base64.b64encode(row.data).decode(), row.file_name]
    return fields


def loads(text: str) -> list[CallRows]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: it is not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):  # nested too deeply, or a number too long
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(
            "it is JSON, but not a profile from Profile.save or `aioqnn profile --json`."
        )
    if document.get("version") != VERSION:
        raise InputError(
            f"its format has version {str(document.get('version'))[:20]}, and this aioqnn reads "
            f"version {VERSION}. Upgrade aioqnn."
        )
    place = "names"
    try:
        names = _load_names(document["names"])
        place = "tables"
        tables = [_load_table(one) for one in _checked(document.get("tables", []), list)]
        place, calls = "calls", []
        for index, call in enumerate(_checked(document["calls"], list)):
            place = f"calls[{index}]"
            kinds = dict.fromkeys(LABELS, (str, None)) | {"emulated": (bool, None)}
            labels = {label: _checked(call[label], *kinds[label]) for label in LABELS}
            _checked(labels["operation"], str)
            labels["size"] = _checked(call.get("size"), str, None)
            labels["padding"] = padding = _checked(call.get("padding"), float, int, None)
            labels["queued"] = queued = _checked(call.get("queued"), float, int, None)
            if not (0 <= (padding or 0) <= 1 and 0 <= (queued or 0) < 2**64):
                raise ValueError("a number is out of range")
            rows = [_load_event(*_checked(row, list)) for row in _checked(call["events"], list)]
            elapsed = None if call["elapsed_us"] is None else _whole(call["elapsed_us"])
            own = tables[_whole(call["table"])] if "table" in call else names
            calls.append(CallRows(rows, labels, own, elapsed))
        if not calls:
            raise ValueError("there is none")
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(f"it is damaged in {place} ({cause}). Save it again.") from None
    return calls


def _load_names(saved: Any) -> dict[str, tuple[str, str | None]]:
    return {
        _checked(node, str): (_checked(name, str), _checked(op_type, str, None))
        for node, (name, op_type) in _checked(saved, dict).items()
    }


def _load_table(saved: Any) -> OpTable:
    parts = {name: _load_table(part) for name, part in _checked(saved["parts"], dict).items()}
    return OpTable(_load_names(saved["names"]), Details(_checked(saved["details"], str)), parts)


def _load_event(*fields: Any) -> RawEvent:
    if len(fields) not in (6, 8):
        raise ValueError(f"an event has {len(fields)} fields")
    depth, kind, unit, value, timestamp, name = fields[:6]
    data, file_name = fields[6:] or (None, None)
    if value in ("nan", "inf", "-inf"):
        value = float(value)
    elif type(_checked(value, int, float, bool)) is int:
        _whole(abs(value))
    return RawEvent(
        _whole(depth),
        _whole(kind),
        _whole(unit),
        value,
        _whole(timestamp),
        _checked(name, str),
        None if data is None else base64.b64decode(_checked(data, str), validate=True),
        _checked(file_name, str, None),
    )


def _checked(value: Any, *kinds: type | None) -> Any:
    if (None if value is None else type(value)) not in kinds:
        raise TypeError(f"{type(value).__name__} is the wrong type of value here")
    if type(value) is str and not value.isascii():
        return value.encode(errors="replace").decode()  # JSON can spell half a character
    return value


def _whole(value: Any) -> int:
    if not 0 <= _checked(value, int) < 2**64:
        raise ValueError("a number is out of range")
    return int(value)
