"""Lays out the backends' custom config structs: a 32-bit option, then a union."""

import struct

# Room for every such struct, also once a later SDK has given its union a larger member.
SIZE = 128

_SOC, _ARCHITECTURE, _SIGNED_PROCESS = 0, 1, 2


def tagged(option: int, offset: int, layout: str, *values: object) -> bytes:
    """Pack a config struct: `option`, then `values` at the union's `offset`, without alignment."""
    return struct.pack(f"<I{offset - 4}x{layout}", option, *values)


class WithString(bytes):
    """A struct whose union is a pointer to a string, which it keeps alive."""

    _string: object

    def __new__(cls, option: int, text: bytes) -> "WithString":
        from .._qnn.abi import ffi

        string = ffi.new("char[]", text)
        self = super().__new__(cls, padded(tagged(option, 8, "Q", int(ffi.cast("size_t", string)))))
        self._string = string
        return self


def padded(data: bytes) -> bytes:
    return data if len(data) >= SIZE else data.ljust(SIZE, b"\0")


def htp_device(
    api_version: tuple[int, int, int],
    soc: int | None,
    device_id: int = 0,
    architecture: int | None = None,
    signed_process: bool | None = None,
) -> list[bytes]:
    """HTP's device configs. With the union at the wrong offset, QNN ignores some in silence."""
    offset = 8 if api_version >= (2, 36, 0) else 4
    structs = []
    if soc is not None:
        structs.append(tagged(_SOC, 4, "II", soc, soc))  # one number fits both layouts at once
    if architecture is not None:
        structs.append(tagged(_ARCHITECTURE, offset, "II", device_id, architecture))
    if signed_process is not None:
        structs.append(tagged(_SIGNED_PROCESS, offset, "I?", device_id, signed_process))
    return structs
