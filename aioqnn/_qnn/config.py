"""Config lists, which backends, devices, contexts, graphs, profiles and signals all take."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .abi import CData, ffi


class Config(NamedTuple):
    """One setting.

    An int is stored in place, bytes are pointed at (a custom config, or a string with its
    terminator), and a tuple of strings becomes a NULL-terminated array.
    """

    option: int
    value: int | bytes | tuple[str, ...] = 0


@contextmanager
def packed(configs: Sequence[Config]) -> Iterator[CData]:
    """Give the NULL-terminated array of pointers that QNN wants, valid inside the block."""
    if not configs:
        yield ffi.NULL
        return
    keep = []
    structs = ffi.new("QnnContext_Config_t[]", len(configs))
    for struct, (option, value) in zip(structs, configs, strict=True):
        struct.option = option
        if isinstance(value, int):
            struct._number = value
            continue
        if isinstance(value, bytes):
            keep.append(ffi.new("char[]", value))
        else:
            strings = [ffi.new("char[]", item.encode()) for item in value]
            keep += [*strings, ffi.new("char *[]", [*strings, ffi.NULL])]
        struct.customConfig = keep[-1]
    yield ffi.new("void *[]", [*(structs + index for index in range(len(configs))), ffi.NULL])
