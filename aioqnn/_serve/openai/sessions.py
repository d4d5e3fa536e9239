"""A pool of a language model's sessions, so that a conversation's next turn reuses its KV cache."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ..._borrowing import limited
from ...generate import Generator, Session
from ...generate._session import common_prefix
from ...signal import CancelToken

MOST_SESSIONS = 8


@dataclass(eq=False)
class _Kept:
    session: Session
    messages: Sequence[int] = ()  # the hash of each message of its last request


class SessionPool:
    """The sessions of the language model `generator`, which requests borrow in turn.

    A session is the state of one conversation, with its KV cache. The pool holds as many as fit in
    `memory` bytes, at least 1 and at most `MOST_SESSIONS`. A request waits when all are in use.
    """

    def __init__(self, generator: Generator, memory: int) -> None:
        self.size = min(max(memory // generator.session_bytes, 1), MOST_SESSIONS)
        self._free = asyncio.Semaphore(self.size)
        # The one that has gone unused for longest is first. A new session has no cache yet.
        self._idle = [_Kept(generator.session()) for _ in range(self.size)]

    @asynccontextmanager
    async def session_for(
        self, prompt: list[int], messages: Sequence[object], cancel: CancelToken
    ) -> AsyncIterator[Session]:
        """Lend the session whose KV cache holds this conversation, or else the least recently used.

        Only idle sessions are considered. `prompt` is the request's token ids, and `messages` its
        chat messages, which are empty for a plain completion. If every session is in use, this
        waits until one is free, and raises if `cancel` is cancelled first.
        """
        with limited(cancel, "the wait for a session"):
            await self._free.acquire()
        hashes = [hash(repr(message)) for message in messages]
        kept = max(self._idle, key=lambda one: _reusable(one, prompt, hashes))
        self._idle.remove(kept)
        kept.messages = hashes
        try:
            yield kept.session
        finally:
            self._idle.append(kept)
            self._free.release()


def _reusable(kept: _Kept, prompt: list[int], messages: Sequence[int]) -> int:
    """Count the tokens at the start of `prompt` that the idle session `kept` has in its KV cache.

    Returns 0 if the session belongs to another conversation. `messages` holds a hash of each of the
    request's chat messages, and is empty for a plain completion.

    Conversations with one system prompt share many tokens, and must not take each other's session.
    So a chat's messages have to begin with those of the session's last request. If that had more
    than two, its last one may differ, as after an edit. A plain completion matches only a session
    that last served one, and has to begin with at least half of that session's tokens.
    """
    if bool(messages) != bool(kept.messages):
        return 0
    needed = len(kept.messages) - (len(kept.messages) > 2)
    if common_prefix(kept.messages, messages) < needed:
        return 0
    tokens = kept.session.tokens
    common = common_prefix(tokens, prompt)
    return common if messages or 2 * common >= len(tokens) else 0
