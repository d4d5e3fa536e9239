"""The saved form of a profile.

Only ``names`` and ``calls`` are read back. ``summary`` is worked out from them, and is there for
scripts that want figures without knowing QNN's events.
"""

import base64
import json
import math
from typing import Any

from ..._qnn.events import RawEvent
from ...errors import InputError
from .. import _statistics as statistics
from .._data import LABELS, PADDING, CallRows, ProfileData

FORMAT = "aioqnn.profile"
VERSION = 1


def dumps(profile: ProfileData) -> str:
    summary = _labels(profile) | {
        "runs": len(profile.runs),
        "duration": profile.duration,
        "duration_p95": statistics.percentile((run.duration for run in profile.runs), 0.95),
        "cycles": profile.cycles,
        "ops": [row._asdict() for row in profile.by_op()],
        "types": [row._asdict() for row in profile.by_type()],
    }
    tables = {id(part._names): part._names for part in profile._parts}
    document = {
        "format": FORMAT,
        "version": VERSION,
        "summary": summary,
        "names": {node: known for table in tables.values() for node, known in table.items()},
        "calls": [
            _labels(part)
            | {"elapsed_us": part._elapsed, "events": list(map(_dump_event, part._rows))}
            for part in profile._parts
        ],
    }
    return json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n"


def _labels(profile: ProfileData) -> dict[str, Any]:
    known = [label for label in PADDING if getattr(profile, label) is not None]
    return {label: getattr(profile, label) for label in (*LABELS, *known)}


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
        names = {
            _checked(node, str): (_checked(name, str), _checked(op_type, str, None))
            for node, (name, op_type) in _checked(document["names"], dict).items()
        }
        place, calls = "calls", []
        for index, call in enumerate(_checked(document["calls"], list)):
            place = f"calls[{index}]"
            kinds = dict.fromkeys(LABELS, (str, None)) | {"emulated": (bool, None)}
            labels = {label: _checked(call[label], *kinds[label]) for label in LABELS}
            _checked(labels["operation"], str)
            labels["size"] = _checked(call.get("size"), str, None)
            labels["padding"] = padding = _checked(call.get("padding"), float, int, None)
            if not 0 <= (padding or 0) <= 1:
                raise ValueError("a number is out of range")
            rows = [_load_event(*_checked(row, list)) for row in _checked(call["events"], list)]
            elapsed = None if call["elapsed_us"] is None else _whole(call["elapsed_us"])
            calls.append(CallRows(rows, labels, names, elapsed))
        if not calls:
            raise ValueError("there is none")
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(f"it is damaged in {place} ({cause}). Save it again.") from None
    return calls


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
