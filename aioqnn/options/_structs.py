"""Lays out the backends' custom config structs: a 32-bit option, then a union."""

import struct

# Room for every such struct, also once a later SDK has given its union a larger member.
SIZE = 128

_SOC, _ARCHITECTURE, _SIGNED_PROCESS = 0, 1, 2


def tagged(option: int, offset: int, layout: str, *values: object) -> bytes:
    """Pack a QNN custom config struct: the 32-bit number `option`, then a union at byte `offset`.

    The union holds `values`, packed by the `struct` format `layout` with no alignment between them.
    """
    return struct.pack(f"<I{offset - 4}x{layout}", option, *values)


class WithString(bytes):
    """The bytes of a QNN custom config struct whose value is a pointer to a C string.

    It is made from QNN's number for the `option`, and the string's `text`. The object keeps that
    string alive.
    """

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
    """Pack the HTP's custom device configs: one struct for each setting that is not None.

    `soc` is QNN's number for the chip, and `architecture` is its NPU's Hexagon version, such as 73.
    `signed_process` asks for a process on the NPU that runs signed code. The last two apply to the
    NPU `device_id`. QNN's `api_version` decides the offset of the structs' union. With the wrong
    offset, QNN silently ignores some of them.
    """
    offset = 8 if api_version >= (2, 36, 0) else 4
    structs = []
    if soc is not None:
        structs.append(tagged(_SOC, 4, "II", soc, soc))  # one number fits both layouts at once
    if architecture is not None:
        structs.append(tagged(_ARCHITECTURE, offset, "II", device_id, architecture))
    if signed_process is not None:
        structs.append(tagged(_SIGNED_PROCESS, offset, "I?", device_id, signed_process))
    return structs
