"""Taking a body in and sending one out: within the limits, and a slice at a time."""

import asyncio
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from .answers import Answer, Piece
from .protocol import JSON_LENGTH, MIB, Limits, Refusal

#: The most bytes that the loop copies in one turn.
SLICE = MIB
_WINDOWS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_QUICK_JSON = 16 * 1024


class Body(NamedTuple):
    """A request's body, as it was sent."""

    chunks: list[bytes]
    json_length: int | None
    encoding: str | None
    limits: Limits

    @property
    def is_quick(self) -> bool:
        """Whether it costs less to parse on the loop than to hand to a thread."""
        size = sum(map(len, self.chunks))
        text = size if self.json_length is None else self.json_length
        return not self.encoding and size <= SLICE and text <= _QUICK_JSON

    def content(self) -> memoryview:
        if self.encoding:
            return memoryview(self._decompressed(self.encoding))
        # With its tensors aligned, the device reads them where they are.
        padding = -(self.json_length or 0) % 16
        return memoryview(b"".join([bytes(padding), *self.chunks]))[padding:]

    def _decompressed(self, encoding: str) -> bytes:
        decoder = zlib.decompressobj(_WINDOWS[encoding])
        try:
            content = decoder.decompress(b"".join(self.chunks), self.most + 1)
        except zlib.error as error:
            raise Refusal(f"the body is not valid {encoding}: {error}.") from None
        self.check_size(len(content))
        if not decoder.eof or decoder.unused_data:
            raise Refusal(f"the body is not one whole stream of {encoding}.")
        return content

    @property
    def most(self) -> int:
        limits = self.limits
        return min(limits.json, limits.body) if self.json_length is None else limits.body

    def check_size(self, size: int) -> None:
        if size > self.limits.body:
            raise Refusal(
                f"the body is over the limit of {self.limits.body} bytes, which the server's "
                "--max-body sets.",
                413,
            )
        if (size if self.json_length is None else self.json_length) > self.limits.json:
            raise Refusal(
                f"the JSON is over the limit of {self.limits.json} bytes. Send tensors as binary.",
                413,
            )


async def read(receive: Receive, headers: Mapping[bytes, bytes], limits: Limits) -> Body:
    encoding = _text(headers, "content-encoding")
    if encoding not in ("", "identity", *_WINDOWS):
        raise Refusal("Content-Encoding must be gzip or deflate, or be left out.", 415)
    body = Body(
        [], _length(headers, JSON_LENGTH), encoding if encoding in _WINDOWS else None, limits
    )
    body.check_size(announced := _length(headers, "content-length") or 0)
    size, more = 0, True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunk, more = message.get("body", b""), message.get("more_body", False)
        size += len(chunk)
        if size > announced:  # a body in chunks tells no length beforehand
            body.check_size(size)
        body.chunks.append(chunk)
    return body


def _text(headers: Mapping[bytes, bytes], name: str) -> str:
    return headers.get(name.encode(), b"").decode("latin-1").lower()


def _length(headers: Mapping[bytes, bytes], name: str) -> int | None:
    text = headers.get(name.encode())
    if text is not None and not (text.isdigit() and len(text) <= 20):
        raise Refusal(f"{name.title()} must be a number of bytes.")
    return None if text is None else int(text)


def encoding_asked(headers: Mapping[bytes, bytes]) -> str | None:
    """HTTP libraries list several unasked, and to compress a tensor costs more than to send it."""
    encoding = _text(headers, "accept-encoding")
    return encoding if encoding in _WINDOWS else None


def compressed(answer: Answer, encoding: str) -> Answer:
    encoder = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WINDOWS[encoding])
    return Answer([*map(encoder.compress, answer.pieces), encoder.flush()], answer.json_length)


async def write(send: Send, answer: Answer, encoding: str | None) -> None:
    left = sum(map(len, answer.pieces))
    headers = {b"content-length": b"%d" % left, b"content-type": b"application/json"}
    if answer.json_length is not None:
        headers[b"content-type"] = b"application/octet-stream"
        headers[JSON_LENGTH.encode()] = b"%d" % answer.json_length
    if encoding:
        headers[b"content-encoding"] = encoding.encode()
    await send({"type": "http.response.start", "status": 200, "headers": [*headers.items()]})
    for data in _slices(answer.pieces) if left > SLICE else [b"".join(answer.pieces)]:
        left -= len(data)
        await send({"type": "http.response.body", "body": data, "more_body": left > 0})
        if left:
            await asyncio.sleep(0)


def _slices(pieces: Iterable[Piece]) -> Iterator[bytes]:
    held: list[Piece] = []
    size = 0
    for piece in pieces:
        for start in range(0, len(piece), SLICE):
            part = piece[start : start + SLICE]
            if size + len(part) > SLICE:
                yield b"".join(held)
                held, size = [], 0
            held.append(part)
            size += len(part)
    yield b"".join(held)
