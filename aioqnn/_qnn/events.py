"""Copies the events out of a QNN profile handle, before its next use replaces them."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .abi import CData, ffi, text
from .library import Library
from .tensors import PLAIN_TYPES

NODE = 404  # the type of an op's event
UNIT_OBJECT = 5
MAX_DEPTH = 32  # so that a backend that nests events in a circle cannot hang us

_UINT_64 = 0x0164


class RawEvent(NamedTuple):
    """One event of a QNN profile, such as the time that an op took, copied to Python values.

    A profile is a flat list of these, in which each event is followed by its children. `depth` is 0
    for an event that has no parent, and one more at each level below.

    `type` is QNN's number for what was measured, and `unit` is its number for the unit of `value`.
    `identifier` is the event's name, such as an op's. `timestamp` is in microseconds, and is 0 if
    the backend gives none. An event may carry an opaque object in place of a value: then `data` is
    its content, and `file_name` is the name that the backend suggests for saving it.
    """

    depth: int
    type: int
    unit: int
    value: int | float
    timestamp: int
    identifier: str
    data: bytes | None = None
    file_name: str | None = None


def _scalar(data_type: int, bits: int) -> int | float:
    """Interpret the 64 `bits` of a QNN scalar as a number of QNN's `data_type`.

    If NumPy has no plain type for that, `bits` is returned as it is.
    """
    if data_type not in PLAIN_TYPES or data_type == _UINT_64:
        return bits
    value: int | float = np.frombuffer(bits.to_bytes(8, "little"), PLAIN_TYPES[data_type])[0].item()
    return value


def _read_event(library: Library, event: int, depth: int) -> RawEvent | None:
    """Copy the profile event whose id is `event`, or return None if QNN cannot give its data.

    `depth` is how many parents it has, and is only stored in the result.
    """
    extended = ffi.new("QnnProfile_ExtendedEventData_t *")
    if library.status("profileGetExtendedEventData", event, extended) == 0:
        data = extended.v1
        value = _scalar(data.value.dataType, data.value.uint64Value)
        found = RawEvent(depth, data.type, data.unit, value, data.timestamp, text(data.identifier))
        if data.unit != UNIT_OBJECT:
            return found
        blob = data.backendOpaqueObject.opaqueObject
        content = ffi.buffer(blob.data, blob.len)[:] if blob.data else b""
        return found._replace(
            value=0, data=content, file_name=text(data.backendOpaqueObject.fileName) or None
        )
    data = ffi.new("QnnProfile_EventData_t *")
    if library.status("profileGetEventData", event, data) == 0:
        return RawEvent(depth, data.type, data.unit, data.value, 0, text(data.identifier))
    return None


def read_events(library: Library, profile: CData) -> list[RawEvent]:
    """Read every event from a profile handle. It skips what it cannot read, and never raises."""
    events: list[RawEvent] = []
    ids, count = ffi.new("uint64_t **"), ffi.new("uint32_t *")

    def walk(function: str, parent: CData | int, depth: int) -> None:
        if depth == MAX_DEPTH or library.status(function, parent, ids, count) or not ids[0]:
            return
        for event in ffi.unpack(ids[0], count[0]):
            if found := _read_event(library, event, depth):
                events.append(found)
                walk("profileGetSubEvents", event, depth + 1)

    walk("profileGetEvents", profile, 0)
    return events


# The layout in which the C core writes an event (`record` in _dispatch/c/events.c): depth, type,
# unit, the value's data type, its bits, the timestamp, then the lengths of the three strings that
# follow.
_RECORD = struct.Struct("<4I2Q2IQ")


def decode_events(blob: bytes, outline: bool = False) -> Iterator[RawEvent]:
    """Decode the profile events that the C core has copied from QNN into `blob`, in their order.

    `outline` is for a quick look at a profile that has an event for each op of the model. It skips
    the events of all ops but the first, and the children of that one. Events that are not about an
    op, such as the time of the whole call, are still given.
    """
    end, seen_op, op_depth = 0, False, MAX_DEPTH
    while end < len(blob):
        depth, kind, unit, data_type, bits, at, name, file, size = _RECORD.unpack_from(blob, end)
        start = end + _RECORD.size
        end = start + name + file + size
        if outline:
            if depth > op_depth:
                continue  # a detail of an op
            op_depth = depth if kind == NODE else MAX_DEPTH
            if kind == NODE and seen_op:
                continue
            seen_op |= kind == NODE
        identifier = blob[start : start + name].decode("utf-8", "replace")
        if unit == UNIT_OBJECT:
            file_name = blob[start + name : end - size].decode("utf-8", "replace") or None
            data = blob[end - size : end]
            yield RawEvent(depth, kind, unit, 0, at, identifier, data, file_name)
        else:
            yield RawEvent(depth, kind, unit, _scalar(data_type, bits), at, identifier)
