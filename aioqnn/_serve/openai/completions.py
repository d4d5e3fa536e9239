"""The routes /v1/chat/completions and /v1/completions, which answer whole or as a stream."""

import json
import time
import uuid
from collections import Counter
from typing import Any

from ..._tasks.workers import offload
from ...generate import Reply
from ...generate._session import replying
from ..bodies import Answer, Body
from ..endpoint import Exchange
from . import parsing
from .endpoint import OpenAiEndpoint, json_in
from .models import LanguageModel, ServedGenerator
from .parsing import Completion

#: Stands for the text while an event is written once, to be reused for every token.
_HOLE = "\0"


class Completions(OpenAiEndpoint):
    """The route /v1/completions, which generates text to continue each of a request's prompts.

    Its subclass `ChatCompletions` changes only how the request is read and the response is laid
    out.
    """

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def parse(self, body: Body) -> Completion:
        return parsing.completion(json_in(body))

    def encode(self, model: LanguageModel, asked: Completion) -> list[list[int]]:
        """Tokenize each prompt of the request `asked` for `model`, and return each one's token ids.

        A prompt that is token ids already is only checked. One that is too long for the model
        raises. This blocks, so it runs on a worker thread.
        """
        tokenizer, length = model.tokenizer, model.generator.context_length
        return [
            tokenizer.encode_text(one, length)
            if isinstance(one, str)
            else tokenizer.fitting(one, length)
            for one in asked.prompts
        ]

    def content(self, text: str, *, streams: bool, is_first: bool = False) -> dict[str, Any]:
        """The JSON fields that carry the generated `text` in one entry of a response's "choices".

        `streams` says whether the entry is for an event of a stream, and `is_first` whether that is
        the entry's first event. Only the subclass for chats needs those two.
        """
        return {"text": text}

    async def serve(self, exchange: Exchange) -> None:
        asked = await self.read(exchange, self.parse)
        model = exchange.admit(self.site.catalog.find(asked.model, ServedGenerator))
        prompts = await offload(self.encode, model, asked)
        sampling = model.tokenizer.sampling.changed(**asked.sampling)
        head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if asked.streams else self.whole_object,
            "created": int(time.time()),
            "model": asked.model,
            **({"usage": None} if asked.streams_usage else {}),
        }
        choices, counts = [], Counter[str]()
        for index, prompt in enumerate(prompts):
            async with (
                model.sessions.session_for(prompt, asked.messages, exchange.cancel) as session,
                replying(
                    session,
                    model.tokenizer,
                    prompt,
                    asked.max_tokens,
                    sampling,
                    asked.stops,
                    exchange.cancel,
                    continues_text=not asked.messages,
                ) as reply,
            ):
                if asked.streams:
                    await self._stream(exchange, head, index, reply)
                else:
                    text = "".join([piece async for piece in reply])
                    content = self.content(text, streams=False)
                    choices.append(_choice(index, content, reply.finish_reason))
            counts.update(
                prompt=reply.prompt_tokens, new=reply.completion_tokens, cached=reply.cached_tokens
            )
        whole = json.dumps(head | {"choices": choices, "usage": _usage(counts)})
        if not asked.streams:
            await exchange.answer(Answer([whole.encode()]))
            return
        if asked.streams_usage:
            await exchange.send_event(whole)
        await exchange.send_event("[DONE]", is_last=True)

    async def _stream(
        self, exchange: Exchange, head: dict[str, Any], index: int, reply: Reply
    ) -> None:
        """Send the model's `reply` to the client of `exchange` as server-sent events.

        There is an opening event, then one for each piece of text as it is generated, then one with
        the finish reason. `head` holds the JSON fields that every event repeats, and `index` is the
        prompt's position in the request.
        """

        def event(text: str, finish_reason: str | None = None, is_first: bool = False) -> str:
            content = self.content(text, streams=True, is_first=is_first)
            return json.dumps(head | {"choices": [_choice(index, content, finish_reason)]})

        await exchange.send_event(event("", is_first=True))
        before, _, after = event(_HOLE).rpartition(json.dumps(_HOLE))
        async for text in reply:
            await exchange.send_event(f"{before}{json.dumps(text)}{after}")
        await exchange.send_event(event("", reply.finish_reason))


class ChatCompletions(Completions):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def parse(self, body: Body) -> Completion:
        return parsing.chat(json_in(body))

    def encode(self, model: LanguageModel, asked: Completion) -> list[list[int]]:
        return [model.tokenizer.encode_chat(asked.messages, model.generator.context_length)]

    def content(self, text: str, *, streams: bool, is_first: bool = False) -> dict[str, Any]:
        message = {"role": "assistant", "content": text}
        if not streams:
            return {"message": message}
        # Clients join the strings of all deltas, so only the first may have the role.
        return {"delta": message if is_first else {"content": text} if text else {}}


def _choice(index: int, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(counts: Counter[str]) -> dict[str, Any]:
    return {
        "prompt_tokens": counts["prompt"],
        "completion_tokens": counts["new"],
        "total_tokens": counts["prompt"] + counts["new"],
        "prompt_tokens_details": {"cached_tokens": counts["cached"]},
    }
