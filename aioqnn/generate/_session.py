"""`Session`: one conversation's tokens and cache."""

import operator
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any

import numpy as np

from .._execute.arrays import Array, from_storage
from .._runtime.choices import ProfileLevel
from .._shortcut import limited
from .._tasks.workers import compute_to_end, offload
from .._telemetry.generation import GenerationRecord
from ..backend import Backend, engine_of
from ..errors import ClosedError, ExecutionError, InputError
from ..graph import Graph, let_go
from ..signal import CancelToken
from ._cache import Cache, size_of
from ._decoder import LOGITS, Decoder


class Session:
    """The tokens so far, and their cache. It comes from `Generator.session`.

    One task uses it at a time. Its cache is allocated on first use, and freed when it is dropped.
    """

    def __init__(self, backend: Backend, decoder: Decoder, profile: ProfileLevel | None) -> None:
        self._backend, self._decoder, self._profile = backend, decoder, profile
        self._tokens: list[int] = []  # the last may not be in the cache yet
        self._cache: Cache | None = None
        self._in_use = self._running = False
        self._reader: Graph | None = None  # whose call, given up, may still be reading the cache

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
            cached = self._cache.length if self._cache else 0
            try:
                return await self._logits(limit, None)
            except BaseException:
                del self._tokens[before:]
                self._forget_past(cached)
                raise

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens."""
        self._check_free()
        if not _is_whole(count) or not 0 <= count <= len(self._tokens):
            raise InputError(
                f"count is {count!r}. Give a whole number from 0 to {len(self._tokens)}, which is "
                "how many tokens the session has."
            )
        del self._tokens[len(self._tokens) - count :]
        self._forget_past(len(self._tokens))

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
        if max_tokens is not None and not (_is_whole(max_tokens) and max_tokens >= 0):
            raise InputError(f"max_tokens is {max_tokens!r}. Give a whole number, or None.")
        if sample is not None and not callable(sample):
            raise InputError(
                f"sample is a {type(sample).__name__}. Give a function from logits to an id, such "
                "as aioqnn.Sampler(temperature=0.8)."
            )
        stops = (
            self._decoder.stop_tokens if stop is None else frozenset(self._checked(stop, "stop"))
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
        async def next_token() -> int | None:
            if record.given == most:
                record.reason = "length"
                return None
            self._check_room(1)
            token = sample(await self._logits(limit, record))
            if not (_is_whole(token) and 0 <= token < self._decoder.vocab_size):
                raise InputError(
                    f"sample gave a {type(token).__name__} that is no id. It must give a whole "
                    f"number below {self._decoder.vocab_size}."
                )
            if tokens.closed:
                raise ClosedError("the generation was closed before this token came.")
            record.chose()
            if token in stops:
                record.reason = "stop"
                return None
            record.given += 1
            self._tokens.append(int(token))
            return int(token)

        limit = limit_of(timeout, cancel)
        with self._using(ids) as added:
            record = engine_of(self._backend).recorder.generation(self._decoder.name, added, most)
            tokens = _Tokens(next_token, record)
            try:
                yield tokens
            finally:
                tokens.closed = True
                record.finish()

    @contextmanager
    def _using(self, ids: Iterable[int]) -> Iterator[int]:
        """Add the ids, and give how many they were."""
        engine_of(self._backend).check()
        self._check_free()
        added = self._checked(ids, "ids")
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
        if self._in_use or self._running:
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

    def _checked(self, ids: Any, what: str) -> list[int]:
        try:
            if isinstance(ids, str | bytes):
                raise TypeError
            numbers = [operator.index(one) for one in ids]
        except TypeError:
            raise InputError(
                f"{what} is a {type(ids).__name__} that holds no token ids. Give a flat list of "
                "whole numbers, as tokenizer.encode(text).ids does."
            ) from None
        size = self._decoder.vocab_size
        if numbers and not 0 <= min(numbers) <= max(numbers) < size:
            place = next(at for at, one in enumerate(numbers) if not 0 <= one < size)
            raise InputError(
                f"{what}[{place}] is {numbers[place]}, and the ids of {self._decoder.name} run "
                f"from 0 to {size - 1}. Use the model's own tokenizer."
            )
        return numbers

    def _forget_past(self, length: int) -> None:
        if self._cache is not None:
            self._cache.length = min(self._cache.length, length)

    async def _logits(self, limit: CancelToken | None, record: GenerationRecord | None) -> Array:
        """Run the tokens that the cache lacks, and at least the last one."""
        self._running = True
        try:
            if self._cache is None:
                buffer = await self._backend.shared_array(size_of(self._decoder), np.uint8)
                self._cache = await offload(Cache, self._decoder, buffer)
            self._forget_past(len(self._tokens) - 1)
            while (logits := await self._step(self._cache, limit, record)) is None:
                pass
            return logits
        finally:
            self._running = False

    async def _step(
        self, cache: Cache, limit: CancelToken | None, record: GenerationRecord | None
    ) -> Array | None:
        """One call. The device only reads the cache, so a call that is given up does no harm."""
        if self._reader is not None:
            with limited(limit or CancelToken(), f"the call to {self._decoder.name}"):
                await let_go(self._reader)
        decoder, position = self._decoder, cache.length
        step = decoder.step_for(position, waiting := len(self._tokens) - position)
        ids, is_last = self._tokens[position : position + step.width], waiting <= step.width
        if cache.is_slow_to_arrange(step):
            past = await compute_to_end(cache.arrange, step)
        else:
            past = cache.arrange(step)
        graph = step.graph if is_last else step.headless or step.graph
        inputs = {**step.inputs(ids, position), **past}
        call = graph.execute(inputs, raw=True, cancel=limit, profile=self._profile)
        self._reader = graph
        outputs = await (record.step(call) if record else call)
        self._reader = None
        cache.extend(outputs, len(ids))
        if not is_last:
            return None
        rows = outputs[LOGITS].reshape(-1, outputs[LOGITS].shape[-1])
        row = rows[min(len(ids), len(rows)) - 1].reshape((1,) * (outputs[LOGITS].ndim - 1) + (-1,))
        real = from_storage(row, graph.outputs[LOGITS]).reshape(-1)
        logits = np.array(real[: decoder.vocab_size], np.float32)
        if not np.isfinite(logits.max()):
            raise ExecutionError(
                f"{decoder.name} gave logits that are not finite: a value has left the backend's "
                'range. Open an ONNX export with fallback="cpu", or quantize the model.'
            )
        return logits


class _Tokens:
    """After an error it can be asked again, and tries the same token again."""

    def __init__(self, next_token: Callable[[], Any], record: GenerationRecord) -> None:
        self._next_token, self._record = next_token, record
        self.closed = self._asked = False

    def __aiter__(self) -> "_Tokens":
        return self

    async def __anext__(self) -> int:
        if self._record.reason is not None:
            raise StopAsyncIteration
        if self.closed:
            raise ClosedError("the generation is closed. Read it inside its `async with` block.")
        if self._asked:
            raise InputError("another task is waiting for this generation's next token.")
        self._asked = True
        try:
            token: int | None = await self._next_token()
        except BaseException as error:
            self._record.failed(error)
            raise
        finally:
            self._asked = False
        if token is None:
            raise StopAsyncIteration
        return token


def limit_of(timeout: float | None, cancel: CancelToken | None) -> CancelToken | None:
    if not isinstance(cancel, CancelToken | None):
        raise InputError(f"cancel is {cancel!r}. Give an aioqnn.CancelToken, or None.")
    return cancel if timeout is None else (cancel or CancelToken()).child(timeout)


def _is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _likeliest(logits: Array) -> int:
    return int(logits.argmax())
