"""Reading request bodies within the size limits, and writing response bodies in slices."""

import asyncio
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from .limits import MIB, Limits
from .refusal import Refusal

#: The header that says how many of a body's bytes are JSON. The rest are tensors.
JSON_LENGTH = "inference-header-content-length"
#: The most bytes that the loop copies in one turn.
SLICE = MIB
_WBITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_QUICK_JSON = 16 * 1024
_JSON_LENGTH = JSON_LENGTH.encode()
_BINARY = b"content-type", b"application/octet-stream"

Piece = bytes | memoryview


class Answer(NamedTuple):
    """The body of a successful response, as `pieces` of bytes that are sent in order.

    If binary tensors follow its JSON, `json_length` is the number of bytes of that JSON, and the
    tensors' pieces are views of the output arrays. Otherwise `json_length` is None, and
    `content_type` is the body's media type.
    """

    pieces: list[Piece]
    json_length: int | None = None
    content_type: bytes = b"application/json"


class Body:
    """The body of one HTTP request, which is read, checked against `limits` and decompressed.

    It is made from the request's `headers`, before any of the body has arrived. A body that is too
    large, or in an unknown compression, raises `Refusal`. `json_length` is the number of bytes of
    JSON that come before binary tensors, or None if the headers give none. `answer_encoding` is the
    compression, if any, that the client wants for the response.
    """

    __slots__ = ("answer_encoding", "chunks", "encoding", "json_length", "limits", "size")

    def __init__(self, headers: Iterable[tuple[bytes, bytes]], limits: Limits) -> None:
        get = dict(headers).get
        sent = get(b"content-encoding", b"").decode("latin-1").lower()
        asked = get(b"accept-encoding", b"").decode("latin-1").lower()
        if sent not in ("", "identity", *_WBITS):
            raise Refusal("Content-Encoding must be gzip or deflate, or be left out.", 415)
        self.size = _length(get(b"content-length"), "content-length") or 0
        self.json_length = _length(get(_JSON_LENGTH), JSON_LENGTH)
        self.encoding = sent if sent in _WBITS else None
        # Compress only for a client that names one encoding. Libraries list several by default,
        # and compressing a tensor costs more than sending it.
        self.answer_encoding = asked if asked in _WBITS else None
        self.limits = limits
        self.chunks: list[bytes] = []
        self._check_size(self.size)

    async def read(self, receive: Receive) -> None:
        size, more = 0, True
        while more:
            message = await receive()
            if message["type"] != "http.request":
                raise ClientDisconnect
            chunk, more = message.get("body", b""), message.get("more_body", False)
            size += len(chunk)
            if size > self.size:  # a chunked body has no Content-Length
                self._check_size(size)
                self.size = size
            self.chunks.append(chunk)

    def is_quick(self) -> bool:
        """Whether the body is so small that parsing it on the event loop beats using a thread.

        A compressed body never counts as small.
        """
        text = self.size if self.json_length is None else self.json_length
        return not self.encoding and self.size <= SLICE and text <= _QUICK_JSON

    def take(self) -> memoryview:
        """Return the whole body, decompressed. This can be called only once.

        The received chunks are dropped, so that a waiting request holds one copy of its body.
        Raises `Refusal` if a compressed body is damaged, or is over the size limit once it is
        decompressed.
        """
        chunks, self.chunks = self.chunks, []
        if self.encoding:
            return memoryview(self._decompressed(b"".join(chunks), self.encoding))
        # Align the tensors, so that the device can read them without a copy.
        padding = -(self.json_length or 0) % 16
        return memoryview(b"".join([bytes(padding), *chunks]))[padding:]

    def _decompressed(self, data: bytes, encoding: str) -> bytes:
        decoder = zlib.decompressobj(_WBITS[encoding])
        try:
            content = decoder.decompress(data, self.most + 1)
        except zlib.error as error:
            raise Refusal(f"the body is not valid {encoding}: {error}.") from None
        self._check_size(len(content))
        if not decoder.eof or decoder.unused_data:
            raise Refusal(f"the body is not one whole stream of {encoding}.")
        return content

    @property
    def most(self) -> int:
        """The most bytes that this body may have, also once it is decompressed.

        That is the server's limit on a body, or its lower limit on JSON if no binary tensors
        follow.
        """
        limits = self.limits
        return min(limits.json, limits.body) if self.json_length is None else limits.body

    def _check_size(self, size: int) -> None:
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


def _length(text: bytes | None, name: str) -> int | None:
    """Parse `text`, the value of the header `name`, as a number of bytes, or refuse the request.

    A missing header is given as None, and gives None.
    """
    if text is not None and not (text.isdigit() and len(text) <= 20):
        raise Refusal(f"{name.title()} must be a number of bytes.")
    return None if text is None else int(text)


def compressed(answer: Answer, encoding: str) -> Answer:
    encoder = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WBITS[encoding])
    return answer._replace(pieces=[*map(encoder.compress, answer.pieces), encoder.flush()])


async def write(send: Send, answer: Answer, encoding: str | None) -> None:
    """Send `answer` with status 200, letting other tasks run between the slices of a large one.

    `encoding` names the compression that has already been applied to it, or is None.
    """
    left = sum(map(len, answer.pieces))
    headers = [(b"content-length", b"%d" % left)]
    if answer.json_length is None:
        headers.append((b"content-type", answer.content_type))
    else:
        headers += _BINARY, (_JSON_LENGTH, b"%d" % answer.json_length)
    if encoding:
        headers.append((b"content-encoding", encoding.encode()))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for data in _slices(answer.pieces) if left > SLICE else [b"".join(answer.pieces)]:
        left -= len(data)
        await send({"type": "http.response.body", "body": data, "more_body": left > 0})
        if left:
            await asyncio.sleep(0)


def _slices(pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Join and split `pieces` into byte strings of at most `SLICE` bytes (1 MiB), in order."""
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
