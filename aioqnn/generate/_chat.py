"""Turns a language model's tokens into the text of a `Reply`, and checks a chat's arguments."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from ..errors import InputError
from ._tokenizer import check_text

#: Each stop string is looked for after each token, on the event loop.
MOST_STOPS, MOST_STOP_LENGTH = 64, 256
#: A token's text depends on those before it: the first of a text loses its leading space.
_CONTEXT_TOKENS = 4


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """Check a caller's chat `messages`, and return a shallow copy of each in a list.

    It raises `InputError` unless they are a list or tuple of at least one mapping, each with a
    "role" and a "content" that are strings. The strings may be empty.
    """
    example = 'such as [{"role": "user", "content": "Hello"}]'
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a list of at least one message, {example}.")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise InputError(
                f"messages[{index}] is a {type(message).__name__}. Give a list {example}."
            )
        for key in ("role", "content"):
            if not isinstance(message.get(key), str):
                raise InputError(f'messages[{index}] needs a "{key}" that is a string.')
    return [dict(message) for message in messages]


def checked_stops(stop: str | Iterable[str] | None) -> list[str]:
    stops = [stop] if isinstance(stop, str) else [] if stop is None else stop
    if not isinstance(stops, list | tuple | set | frozenset) or len(stops) > MOST_STOPS:
        raise InputError(f"stop must be a string, or a list of at most {MOST_STOPS} strings.")
    if any(len(check_text(one, "an item of stop")) > MOST_STOP_LENGTH for one in stops):
        raise InputError(f"a stop string may have at most {MOST_STOP_LENGTH} characters.")
    return [one for one in stops if one]


class TextDecoder:
    """Turns tokens into text one at a time, and holds back a character until its last byte comes.

    The streaming decoder of the tokenizers library cannot be flushed, and raises on some invalid
    UTF-8.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int] = ()) -> None:
        """Start a text, with `decode` as the tokenizer's function from ids to text.

        `before` holds the prompt's ids if the text is to follow straight on from the prompt, so
        that a leading space is kept.
        """
        self._decode, self._ids = decode, list(before[-_CONTEXT_TOKENS:])
        # Bytes from the middle of a character would make invalid all the bytes that follow them.
        while len(self._ids) > 1 and decode(self._ids).startswith("\ufffd"):
            del self._ids[0]
        self._given_ids, self._given = len(self._ids), len(decode(self._ids))

    def add(self, token: int) -> str:
        """Take the next `token`, and give the new text, which is empty inside a character."""
        self._ids.append(token)
        text = self._decode(self._ids)
        if len(text) <= self._given or text.endswith("\ufffd"):
            return ""
        new = text[self._given :]
        del self._ids[: self._given_ids]
        self._given_ids, self._given = len(self._ids), len(self._decode(self._ids))
        return new

    def flush(self) -> str:
        """Give the text that is still held back, once the last token has come."""
        return self._decode(self._ids)[self._given :]


class StopStrings:
    """Cuts streamed text at the first of the strings in `stops`.

    The `held` attribute is text that is kept back because it may start a stop string, and `found`
    says whether one has come.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.held, self.found = stops, "", False
        self._starts = {stop[:size] for stop in stops for size in range(1, len(stop))}

    def add(self, piece: str) -> str:
        """Take the next `piece` of text, and give what surely comes before any stop string."""
        if not self._stops:
            return piece
        text = self.held + piece
        # The one that ends first counts, so that the cut is the same however the text is split.
        hits = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            self.held, self.found = "", True
            return text[: min(hits)[1]]
        free = next((at for at in range(len(text)) if text[at:] in self._starts), len(text))
        self.held = text[free:]
        return text[:free]


class Reply:
    """An async iterator of the pieces of text in a model's answer. It comes from `Session.chat`.

    Its `text` attribute joins the pieces so far. `finish_reason` is None until the answer ends, and
    then "stop" or "length". `prompt_tokens` counts the prompt's tokens, `cached_tokens` those of
    them that did not have to run again, and `completion_tokens` the answer's.
    """

    def __init__(
        self,
        tokens: AsyncIterator[int],
        decoder: TextDecoder,
        stops: Sequence[str],
        max_tokens: int,
        prompt_tokens: int,
        cached_tokens: int,
    ) -> None:
        self._tokens, self._decoder, self._stops = tokens, decoder, StopStrings(stops)
        self._max_tokens = max_tokens
        #: All the pieces that have been given so far.
        self.text = ""
        #: "stop" after an end token or a stop string, "length" at `max_tokens` or a full context.
        self.finish_reason: Literal["stop", "length"] | None = None
        self.prompt_tokens = prompt_tokens
        #: How many of the prompt's tokens the session had run before, and did not run again.
        self.cached_tokens = cached_tokens
        #: How many tokens have been written, without the end token.
        self.completion_tokens = 0

    def __aiter__(self) -> "Reply":
        return self

    async def __anext__(self) -> str:
        while self.finish_reason is None:
            token = await anext(self._tokens, None)
            if token is None:
                piece = self._stops.add(self._decoder.flush()) + self._stops.held
                self.finish_reason = (
                    "length" if self.completion_tokens == self._max_tokens else "stop"
                )
            else:
                self.completion_tokens += 1
                piece = self._stops.add(self._decoder.add(token))
            if self._stops.found:
                self.finish_reason = "stop"
            if piece:
                self.text += piece
                return piece
        raise StopAsyncIteration

    def __repr__(self) -> str:
        return f"<Reply of {self.completion_tokens} tokens: {self.finish_reason or 'unfinished'}>"
