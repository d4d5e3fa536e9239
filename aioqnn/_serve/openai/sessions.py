"""A language model's sessions, kept so that a conversation's next turn finds its cache."""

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
    """A model's reusable sessions: as many as fit in `memory` bytes, from 1 to `MOST_SESSIONS`.

    Those that are in use count too, so a request waits when all are.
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
        """The session that holds this conversation, or else the one unused for longest."""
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
    """How many of a session's tokens the prompt reuses, or 0 if it is another conversation's.

    Conversations with one system prompt share many tokens, and must not take each other's session.
    So a chat has to repeat the session's last request. From its second turn on, it may have edited
    the last message. A prompt with no messages has to share half of the session's tokens.
    """
    if bool(messages) != bool(kept.messages):
        return 0
    needed = len(kept.messages) - (len(kept.messages) > 2)
    if common_prefix(kept.messages, messages) < needed:
        return 0
    tokens = kept.session.tokens
    common = common_prefix(tokens, prompt)
    return common if messages or 2 * common >= len(tokens) else 0
