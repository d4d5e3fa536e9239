"""`Session`: one conversation's tokens and cache."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager

from .._execute.arrays import Array
from .._runtime.choices import ProfileLevel
from ..backend import Backend, engine_of
from ..errors import InputError
from ..signal import CancelToken
from ._arguments import ids_of, is_whole, limit_of
from ._decoder import Decoder
from ._generation import Generation
from ._stepper import Stepper


class Session:
    """The tokens so far, and their cache. It comes from `Generator.session`.

    One task uses it at a time. Its cache is allocated on first use, and freed when it is dropped.
    """

    def __init__(self, backend: Backend, decoder: Decoder, profile: ProfileLevel | None) -> None:
        self._backend, self._decoder = backend, decoder
        self._tokens: list[int] = []  # the last may not be in the cache yet
        self._stepper = Stepper(backend, decoder, profile)
        self._in_use = False

    @property
    def tokens(self) -> list[int]:
        """A copy of the ids that were fed and generated."""
        return self._tokens.copy()

    def __repr__(self) -> str:
        decoder = self._decoder
        return (
            f"<Session of {decoder.name}: {len(self._tokens)} of {decoder.context_length} tokens>"
        )

    async def feed(
        self, ids: Iterable[int], *, timeout: float | None = None, cancel: CancelToken | None = None
    ) -> Array:
        """Add tokens, and give the logits of the one that comes next, as 1-D float32.

        If it is cancelled or fails, the session is as it was.
        """
        limit, before = limit_of(timeout, cancel), len(self._tokens)
        with self._using(ids):
            cached = self._stepper.cached  # so that another try takes the same steps
            try:
                return await self._stepper.logits(self._tokens, limit, None)
            except BaseException:
                del self._tokens[before:]
                self._stepper.forget_past(cached)
                raise

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens."""
        self._check_free()
        if not is_whole(count) or not 0 <= count <= len(self._tokens):
            raise InputError(
                f"count is {count!r}. Give a whole number from 0 to {len(self._tokens)}, which is "
                "how many tokens the session has."
            )
        del self._tokens[len(self._tokens) - count :]
        self._stepper.forget_past(len(self._tokens))

    def generate(
        self,
        ids: Iterable[int],
        *,
        max_tokens: int | None = None,
        sample: Callable[[Array], int] | None = None,
        stop: Iterable[int] | None = None,
        timeout: float | None = None,
        cancel: CancelToken | None = None,
    ) -> AbstractAsyncContextManager[AsyncIterator[int]]:
        """Add `ids`, and give the tokens that follow them, each made when it is asked for.

            async with session.generate(prompt_ids, max_tokens=200) as tokens:
                async for token_id in tokens:
                    ...

        `sample` chooses an id from logits, by default the likeliest. An id in `stop`, by default
        the folder's, ends the generation and is neither given nor kept. `timeout` covers it all.
        However it ends, the session holds `ids` and the tokens that were given, and
        ``generate([])`` goes on from there.
        """
        if max_tokens is not None and not (is_whole(max_tokens) and max_tokens >= 0):
            raise InputError(f"max_tokens is {max_tokens!r}. Give a whole number, or None.")
        if sample is not None and not callable(sample):
            raise InputError(
                f"sample is a {type(sample).__name__}. Give a function from logits to an id, such "
                "as aioqnn.Sampler(temperature=0.8)."
            )
        stops = (
            self._decoder.stop_tokens
            if stop is None
            else frozenset(ids_of(stop, "stop", self._decoder))
        )
        return self._generating(ids, max_tokens, sample or _likeliest, stops, timeout, cancel)

    @asynccontextmanager
    async def _generating(
        self,
        ids: Iterable[int],
        most: int | None,
        sample: Callable[[Array], int],
        stops: frozenset[int],
        timeout: float | None,
        cancel: CancelToken | None,
    ) -> AsyncIterator[AsyncIterator[int]]:
        async def logits() -> Array:
            self._check_room(1)
            return await self._stepper.logits(self._tokens, limit, record)

        limit = limit_of(timeout, cancel)
        with self._using(ids) as added:
            record = engine_of(self._backend).recorder.generation(self._decoder.name, added, most)
            tokens = Generation(self._tokens, logits, sample, stops, most, record)
            try:
                yield tokens
            finally:
                tokens.close()

    @contextmanager
    def _using(self, ids: Iterable[int]) -> Iterator[int]:
        """Add the ids, and mark the session as in use for the block. Gives how many were added."""
        engine_of(self._backend).check()
        self._check_free()
        added = ids_of(ids, "ids", self._decoder)
        if not added and not self._tokens:
            raise InputError("ids is empty, and so is the session. Give at least one token.")
        self._check_room(len(added))
        self._in_use = True
        try:
            self._tokens += added
            yield len(added)
        finally:
            self._in_use = False

    def _check_free(self) -> None:
        if self._in_use or self._stepper.running:
            raise InputError(
                "this session is in use, by a feed or inside a generate block. Wait for that to "
                "end, or give each task a session of its own."
            )

    def _check_room(self, count: int) -> None:
        decoder, held = self._decoder, len(self._tokens)
        if held + count > decoder.context_length:
            raise InputError(
                f"the context of {decoder.name} is full: it takes {decoder.context_length} tokens, "
                f"and the session has {held} and needs {count} more. It is as it was: rewind it, "
                "start another, or open the model with a larger context_length."
            )


def _likeliest(logits: Array) -> int:
    return int(logits.argmax())
