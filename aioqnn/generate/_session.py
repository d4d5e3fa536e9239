"""`Session` holds one conversation with a language model, and generates its next tokens."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any

from .._borrowing import limited
from .._model.arrays import Array
from .._runtime.choices import ProfileLevel
from .._tasks.workers import offload
from .._telemetry.generation import GenerationRecord
from ..backend import Backend, engine_of
from ..device import suggesting
from ..errors import InputError
from ..signal import CancelToken
from ._arguments import ids_of, is_whole, limit_of
from ._chat import Reply, TextDecoder, checked_messages, checked_stops
from ._decoder import Decoder
from ._generation import Generation
from ._logits import as_float32
from ._sampler import Sampling
from ._stepper import Stepper
from ._tokenizer import LazyTokenizer, Tokenizer


class Session:
    """One conversation with a language model: its tokens so far, and their KV cache.

    It comes from `Generator.session`, and one task uses it at a time. The cache is allocated on
    first use, and freed when the session is dropped.
    """

    def __init__(
        self,
        backend: Backend,
        decoder: Decoder,
        profile: ProfileLevel | None,
        tokenizer: LazyTokenizer,
    ) -> None:
        self._backend, self._decoder, self._tokenizer = backend, decoder, tokenizer
        self._tokens: list[int] = []  # the last may not be in the cache yet
        self._stepper = Stepper(backend, decoder, profile)
        self._in_use = False

    @property
    def tokens(self) -> list[int]:
        """A copy of the session's token ids, both those that were fed and those generated."""
        return self._tokens.copy()

    def __repr__(self) -> str:
        decoder = self._decoder
        return (
            f"<Session of {decoder.name}: {len(self._tokens)} of {decoder.context_length} tokens>"
        )

    async def feed(
        self, ids: Iterable[int], *, timeout: float | None = None, cancel: CancelToken | None = None
    ) -> Array:
        """Add the tokens `ids` to the session, and give the next token's logits as 1-D float32.

        `ids` may be empty if the session has tokens already. Ids that do not fit in the context
        raise `InputError`. If the call fails, passes its `timeout` in seconds or is cancelled, the
        session is left as it was.
        """
        limit, before = limit_of(timeout, cancel), len(self._tokens)
        with self._using(ids):
            cached = self._stepper.cached  # so that another try takes the same steps
            try:
                async with suggesting(self._backend.device, self._decoder.performance):
                    return await self._logits(limit, None)
            except BaseException:
                del self._tokens[before:]
                self._stepper.forget_past(cached)
                raise

    def rewind(self, count: int) -> None:
        """Remove the last `count` tokens from the session, as if they had never been added.

        Raises `InputError` if the session has fewer, or is in use by a feed or a generation.
        """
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
        """Add the tokens `ids` to the session, and generate up to `max_tokens` more, one at a time.

            async with session.generate(prompt_ids, max_tokens=200) as tokens:
                async for token_id in tokens:
                    ...

        Each token is made when it is asked for. `sample` chooses an id from logits, by default the
        likeliest. An id in `stop`, by default the model's `stop_tokens`, ends the generation and is
        neither given nor kept. Asking for a token when the context is full raises `InputError`.
        `timeout`, in seconds, and `cancel` cover the whole generation. However it ends, the session
        holds `ids` and the tokens that were given, and ``generate([])`` goes on from there.
        """
        _check_options(max_tokens, sample)
        stops = (
            self._decoder.stop_tokens
            if stop is None
            else frozenset(ids_of(stop, "stop", self._decoder))
        )
        return self._generating(ids, max_tokens, sample or _likeliest, stops, timeout, cancel)

    @asynccontextmanager
    async def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        sample: Callable[[Array], int] | None = None,
        stop: str | Sequence[str] = (),
        timeout: float | None = None,
        cancel: CancelToken | None = None,
    ) -> AsyncIterator[Reply]:
        """Give the assistant's next turn in a conversation, as pieces of text.

            messages = [{"role": "user", "content": "What is an NPU?"}]
            async with session.chat(messages, max_tokens=200) as reply:
                async for text in reply:
                    print(text, end="")

        `messages` is the whole conversation, and the model's chat template makes a prompt of it.
        The session keeps the first tokens that it has in common with that prompt, drops its others,
        and runs the rest of the prompt. `sample` chooses an id from logits, by default with the
        sampling settings in the model's folder. The reply ends at one of the model's end tokens,
        before a string in `stop`, at `max_tokens`, or when the context is full. `timeout`, in
        seconds, and `cancel` cover the whole reply.
        """
        _check_options(max_tokens, sample)
        messages, stops = checked_messages(messages), checked_stops(stop)
        limit = limit_of(timeout, cancel)
        engine_of(self._backend).check()
        with limited(limit or CancelToken(), f"the chat with {self._decoder.name}"):
            tokenizer = await offload(self._tokenizer.get)
            ids = await offload(tokenizer.encode_chat, messages, self._decoder.context_length)
        choose = tokenizer.sampling if sample is None else sample
        async with replying(self, tokenizer, ids, max_tokens, choose, stops, limit) as reply:
            yield reply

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
            return await self._logits(limit, record)

        limit = limit_of(timeout, cancel)
        with self._using(ids) as added:
            record = engine_of(self._backend).recorder.generation(self._decoder.name, added, most)
            tokens = Generation(self._tokens, logits, sample, stops, most, record)
            try:
                async with suggesting(self._backend.device, self._decoder.performance):
                    yield tokens
            finally:
                tokens.close()

    async def _logits(self, limit: CancelToken | None, record: GenerationRecord | None) -> Array:
        """Give the logits of the token that follows the session's, as a new float32 array.

        `limit`, if given, cancels the calls, and `record` has the span that they belong to.
        """
        logits = await self._stepper.logits(self._tokens, limit, record)
        return as_float32(logits, self._decoder.name)

    @contextmanager
    def _using(self, ids: Iterable[int]) -> Iterator[int]:
        """Add the tokens `ids` to the session, and mark it as in use for the block.

        It yields how many tokens were added, and they stay after the block. It raises `InputError`
        if the session is in use already, if the ids are invalid or do not fit the context, or if
        the session would have no token.
        """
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


@asynccontextmanager
async def replying(
    session: Session,
    tokenizer: Tokenizer,
    prompt: list[int],
    max_tokens: int | None,
    sample: Callable[[Array], int] | Sampling,
    stops: Sequence[str] = (),
    cancel: CancelToken | None = None,
    *,
    continues_text: bool = False,
) -> AsyncIterator[Reply]:
    """A context manager that gives a `Reply`, which streams the text that follows `prompt`.

    `prompt` is token ids, and must fit the context. `session` keeps the first tokens that it has in
    common with the prompt, drops its others, and runs the rest of the prompt. `sample` is a
    function that chooses each token from logits, or the settings for one, and `tokenizer` turns the
    tokens into text.

    The text ends at an end token, before any string in `stops`, after `max_tokens` tokens, or when
    the context is full. `cancel` can cancel the work. With `continues_text` the reply follows
    straight on from the prompt, and may start with a space.
    """
    decoder, tokens, stepper = session._decoder, session._tokens, session._stepper  # noqa: SLF001
    if isinstance(sample, Sampling):
        sample = sample.sampler(tokens)
    common = common_prefix(tokens, ids_of(prompt, "the prompt's ids", decoder))
    session.rewind(len(tokens) - common)
    cached, room = min(stepper.cached, len(prompt) - 1), decoder.context_length - len(prompt)
    most = room if max_tokens is None else min(max_tokens, room)
    ends = decoder.stop_tokens | tokenizer.end_tokens | tokenizer.special_ids(stops)
    text = TextDecoder(tokenizer.decode, prompt if continues_text else ())
    async with session.generate(
        prompt[common:],
        max_tokens=most,
        sample=sample,
        stop=[token for token in ends if 0 <= token < decoder.vocab_size],
        cancel=cancel,
    ) as generation:
        yield Reply(generation, text, stops, most, len(prompt), cached)


def common_prefix(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the longest prefix that two sequences have in common."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def _check_options(max_tokens: int | None, sample: object) -> None:
    if max_tokens is not None and not (is_whole(max_tokens) and max_tokens >= 0):
        raise InputError(f"max_tokens is {max_tokens!r}. Give a whole number, or None.")
    if sample is not None and not callable(sample):
        raise InputError(
            f"sample is a {type(sample).__name__}. Give a function from logits to an id, such "
            "as aioqnn.Sampler(temperature=0.8)."
        )


def _likeliest(logits: Array) -> int:
    return int(logits.argmax())
