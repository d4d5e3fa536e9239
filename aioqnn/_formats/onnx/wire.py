"""Reads protobuf's wire format without copying the data, and encodes single fields.

The protobuf library would copy every weight and embedded binary, holding the GIL as it does. This
reader only notes where they lie, and its work is bounded whatever the input.
"""

from collections.abc import Container, Iterator
from typing import Any, TypeAlias

#: Where a field's bytes start and end.
Span: TypeAlias = tuple[int, int]

Piece: TypeAlias = bytes | memoryview

MAX_FIELDS = 5_000_000
MAX_FIELDS_IN_MESSAGE = 500_000
MAX_DEPTH = 100  # protobuf's own limit
MAX_TEXT = 1 << 16

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


class DamagedError(Exception):
    """The bytes are not a valid protobuf message, or not a valid ONNX model.

    The exception's text says what is wrong, and follows "damaged: " in the error that the user
    gets.
    """


class LimitError(Exception):
    """An ONNX file is over one of the reader's limits, such as on its nodes or its nesting.

    The exception's text names the limit, and follows "has more than " in the error that the user
    gets.
    """


def _varint(view: memoryview, at: int, end: int) -> tuple[int, int]:
    """Decode the protobuf varint that starts at the offset `at` of the bytes in `view`.

    Returns its value and the offset after it. It raises `DamagedError` if the varint does not end
    by the offset `end`.
    """
    value = shift = 0
    while at < end and shift < 70:
        byte = view[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value & 0xFFFF_FFFF_FFFF_FFFF, at
        shift += 7
    raise DamagedError(f"the number at byte {at} does not end")


def _encoded(number: int) -> bytes:
    number &= 0xFFFF_FFFF_FFFF_FFFF  # a negative one is written in two's complement
    low = number & 0x7F
    return bytes([low]) if number < 0x80 else bytes([low | 0x80]) + _encoded(number >> 7)


def field(number: int, *value: Piece | int) -> list[Piece]:
    """Encode the protobuf field `number`, as pieces of bytes for the caller to join.

    `value` is either one integer, or the pieces of a string, of bytes or of a nested message.
    """
    if value and isinstance(value[0], int):
        return [_encoded(number << 3 | _VARINT), _encoded(value[0])]
    pieces = [piece for piece in value if not isinstance(piece, int)]
    return [_encoded(number << 3 | _BYTES), _encoded(sum(map(len, pieces))), *pieces]


class Message:
    """A protobuf message, whose fields are read by number without copying the bytes.

    It lies in `view`, between the two offsets in `span`. `parent` is the message that holds it,
    with which it shares the limits on size and depth. A field of an unexpected wire type counts as
    absent.
    """

    __slots__ = ("_budget", "_depth", "_fields", "span", "view")

    def __init__(self, view: memoryview, span: Span, parent: "Message | None" = None) -> None:
        self.view, self.span = view, span
        self._budget: list[int] = parent._budget if parent else [MAX_FIELDS]
        self._depth: int = parent._depth + 1 if parent else 0
        if self._depth > MAX_DEPTH:
            raise LimitError(f"{MAX_DEPTH} levels of nesting")
        fields: dict[int, list[Any]] = {}
        self._fields = fields
        (at, end), count = span, 0
        while at < end:
            tag, after = _varint(view, at, end)
            kind = tag & 7
            if tag < 8 or kind not in (_VARINT, _FIXED64, _BYTES, _FIXED32):
                raise DamagedError(f"byte {at} does not start a field")
            value: int | Span
            if kind == _VARINT:
                value, at = _varint(view, after, end)
            else:
                size = 8 if kind == _FIXED64 else 4
                if kind == _BYTES:
                    size, after = _varint(view, after, end)
                if after + size > end:
                    raise DamagedError(f"the field at byte {at} lacks {after + size - end:,} bytes")
                at = after + size
                value = after, at
            fields.setdefault(tag, []).append(value)
            count += 1
            if count > MAX_FIELDS_IN_MESSAGE:
                raise LimitError(f"{MAX_FIELDS_IN_MESSAGE:,} fields in one message")
        self._spend(count)

    def _spend(self, fields: int) -> None:
        """Count this many `fields` against the limit on the fields parsed in the whole file.

        It raises `LimitError` past that limit, which bounds the work that a hostile file can cause.
        """
        self._budget[0] -= fields
        if self._budget[0] < 0:
            raise LimitError(f"{MAX_FIELDS:,} fields")

    def whole(self) -> memoryview:
        """The message's encoded bytes."""
        return self.view[self.span[0] : self.span[1]]

    def without(self, numbers: Container[int]) -> list[Piece]:
        """Encode this message again as pieces of bytes, without the fields in `numbers`."""
        pieces: list[Piece] = []
        for tag, values in self._fields.items():
            for value in () if tag >> 3 in numbers else values:
                data = _encoded(value) if isinstance(value, int) else self.view[slice(*value)]
                pieces += field(tag >> 3, data) if tag & 7 == _BYTES else [_encoded(tag), data]
        return pieces

    def spans(self, number: int) -> list[Span]:
        """The start and end offsets of each value of a bytes, string or message field.

        `number` is the field's number in its protobuf message.
        """
        return self._fields.get(number << 3 | _BYTES, [])

    def messages(self, number: int) -> Iterator["Message"]:
        return (Message(self.view, span, self) for span in self.spans(number))

    def message(self, number: int) -> "Message | None":
        """The last nested message in the field `number`, or None if that field is absent."""
        spans = self.spans(number)
        return Message(self.view, spans[-1], self) if spans else None

    def texts(self, number: int, most: int = MAX_TEXT) -> list[str]:
        spans = self.spans(number)
        if any(end - start > most for start, end in spans):
            raise LimitError(f"{most:,} bytes in a name or other text")
        return [str(self.view[start:end], "utf-8", "replace") for start, end in spans]

    def text(self, number: int, most: int = MAX_TEXT) -> str:
        return (self.texts(number, most) or [""])[-1]

    def integers(self, number: int) -> list[int]:
        """The values of the repeated signed integer field `number`, whether it is packed or not."""
        values = list(self._fields.get(number << 3 | _VARINT, ()))
        for at, end in self.spans(number):
            self._spend(end - at)
            while at < end:
                value, at = _varint(self.view, at, end)
                values.append(value)
        return [value - (value >> 63 << 64) for value in values]

    def integer(self, number: int, default: int = 0) -> int:
        return (self.integers(number) or [default])[-1]

    def data(self, number: int) -> bytes:
        """Copy the raw bytes of field `number`, which holds bytes or repeated 32-bit values."""
        spans = self.spans(number) + self._fields.get(number << 3 | _FIXED32, [])
        self._spend(sum(end - start for start, end in spans) // 4)
        return b"".join(self.view[start:end] for start, end in spans)
