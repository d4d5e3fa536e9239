"""The async iterator of token ids that `Session.generate` gives."""

from collections.abc import Awaitable, Callable

from .._model.arrays import Array
from .._telemetry.generation import GenerationRecord
from ..errors import ClosedError, InputError, QnnError
from ._arguments import is_whole


class Generation:
    """An async iterator of the token ids that a language model generates.

    `tokens` is the session's list of ids so far, to which each chosen token is added. `logits` is
    an async function that runs the model on that list, and `sample` chooses an id from the result.
    The iteration ends at an id in `stops`, which is neither given nor added, or after `most` tokens
    if that is not None. `record` records the generation's span and metrics.

    If getting a token raises an error, the caller may go on iterating, which tries that token
    again.
    """

    def __init__(
        self,
        tokens: list[int],
        logits: Callable[[], Awaitable[Array]],
        sample: Callable[[Array], int],
        stops: frozenset[int],
        most: int | None,
        record: GenerationRecord,
    ) -> None:
        self._tokens, self._sample, self._stops, self._most = tokens, sample, stops, most
        self._logits: Callable[[], Awaitable[Array]] | None = logits
        self._record, self._asked = record, False

    def close(self) -> None:
        self._logits = None  # a caller's variable outlives the block, and must not hold the cache
        self._record.finish()

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> int:
        record = self._record
        if record.reason is not None:
            raise StopAsyncIteration
        logits = await self._next_logits()
        token = self._choose(logits)
        record.chose()
        if token in self._stops:
            record.reason = "stop"
            raise StopAsyncIteration
        record.given += 1
        self._tokens.append(token)
        return token

    async def _next_logits(self) -> Array:
        if self._logits is None:
            raise ClosedError("the generation is closed. Read it inside its `async with` block.")
        if self._asked:
            raise InputError("another task is waiting for this generation's next token.")
        if self._record.given == self._most:
            self._record.reason = "length"
            raise StopAsyncIteration
        self._asked = True
        try:
            logits = await self._logits()
        except Exception as error:
            self._record.failed(error)
            raise
        finally:
            self._asked = False
        if self._is_closed():
            raise ClosedError("the generation was closed before this token came.")
        return logits

    def _is_closed(self) -> bool:
        return self._logits is None

    def _choose(self, logits: Array) -> int:
        size = len(logits)
        try:
            token = self._sample(logits)
            if not (is_whole(token) and 0 <= token < size):
                raise InputError(
                    f"sample gave a {type(token).__name__} that is no id. It must give a whole "
                    f"number below {size}."
                )
        except Exception as error:  # its message may quote tokens, so keep that out of the trace
            self._record.failed(QnnError(f"sample failed with {type(error).__name__}."))
            raise
        return int(token)
