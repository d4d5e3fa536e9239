"""The backend's record of the calls that it got."""

import json
import struct
from dataclasses import dataclass, field


@dataclass
class Entry:
    """One call.

    `configs` holds (option, bytes): the struct that a custom config (option 0) or a power config
    points at, the text of a name, or else the eight bytes of the config's union.
    `arguments` holds the rest by name, as the `note` calls in src/ give them.
    """

    function: str = ""
    handle: int = 0  # the first argument, where that is a handle
    created: int | None = None
    status: int | None = None  # None until the call ends
    thread: int = 0
    began: float = 0  # seconds, on Linux by the clock of `time.perf_counter`
    ended: float = 0
    tag: float | None = None  # of an execution: its first input's first value
    configs: list = field(default_factory=list)
    arguments: dict = field(default_factory=dict)


def parse(text):
    entries = {}
    for call, name, value in json.loads(f"[{','.join(text.split())}]"):
        entry = entries.setdefault(call, Entry())
        if isinstance(value, str):
            value = bytes.fromhex(value)
        if name == "function":
            entry.function = value.decode()
        elif name == "tag":
            [entry.tag] = struct.unpack("f", value)
        elif name in ("handle", "created", "status", "thread"):
            setattr(entry, name, value)
        elif name in ("began", "ended"):
            setattr(entry, name, value / 1e6)
        elif name.isdigit():
            entry.configs.append((int(name), value))
        else:
            entry.arguments[name] = value
    return list(entries.values())
