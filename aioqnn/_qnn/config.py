"""Builds the lists of settings (configs) that QNN's functions take when they create a handle.

Backends, devices, contexts, graphs, profiles and signals all use the same layout.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .abi import CData, ffi


class Config(NamedTuple):
    """One setting for a QNN handle: QNN's number for the `option`, and its `value`.

    An int is stored in the C struct itself. Bytes are passed by pointer, and are a backend's custom
    config or a string with its terminator. A tuple of strings becomes a NULL-terminated array.
    """

    option: int
    value: int | bytes | tuple[str, ...] = 0


@contextmanager
def packed(configs: Sequence[Config]) -> Iterator[CData]:
    """Convert `configs` to the NULL-terminated C array of pointers that QNN's functions take.

    The array is valid only inside the block. It is NULL if there are no configs.
    """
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
