"""Profile events for the backend to serve in place of the emulator's."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
    """With `data`, an opaque object (unit 5), which only profileGetExtendedEventData gives."""

    identifier: str
    type: int
    unit: int
    value: int = 0
    timestamp: int = 0
    data: bytes | None = None
    file_name: str | None = None
    children: Sequence["Event"] = ()


class NativeEvent(ctypes.Structure):
    """The `Event` of src/profiles.c. It keeps its children alive."""

    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("type", "unit")),
        *((name, ctypes.c_uint64) for name in ("value", "timestamp")),
        *((name, ctypes.c_char_p) for name in ("identifier", "file_name", "data")),
        ("size", ctypes.c_uint64),
        ("child_ids", ctypes.POINTER(ctypes.c_uint64)),
        ("child_count", ctypes.c_uint32),
    )

    def __init__(self, event):
        self.children = [NativeEvent(child) for child in event.children]
        ids = (ctypes.c_uint64 * len(self.children))(*map(ctypes.addressof, self.children))
        super().__init__(
            *(event.type, event.unit, event.value, event.timestamp),
            *(event.identifier.encode(), event.file_name and event.file_name.encode()),
            *(event.data, len(event.data or b""), ids, len(ids)),
        )
