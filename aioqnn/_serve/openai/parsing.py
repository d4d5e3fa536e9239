"""Checking the untrusted JSON of OpenAI's requests, and turning it into plain records."""

import sys
from typing import Any, NamedTuple

from ...errors import InputError
from ...generate._chat import checked_stops
from ..fields import field
from ..refusal import Refusal

MOST_TEXTS, MOST_PROMPTS = 2048, 128
_DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI has it

#: Fields that would change the answer and that we lack, with the values that ask for nothing.
#: Those after "web_search_options" are other servers' additions. Any field not named is ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "n": (1,),
    "best_of": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "echo": (False,),
    "suffix": ("",),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "chat_template_kwargs": ({},),
    "grammar": ("",),
    "ignore_eos": (False,),
    "min_p": (0,),
    "min_tokens": (0,),
    "repeat_penalty": (1,),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

Message = dict[str, Any]
Prompt = str | list[int]


class Completion(NamedTuple):
    """A parsed request to generate text with the served model named `model`.

    A chat has `messages`. Any other request has `prompts`, each of them text or token ids. A reply
    ends after `max_tokens`, unless that is None, or at one of the strings in `stops`. `sampling`
    holds the fields of `Sampling`, such as the temperature, which are None where they were not
    given. `streams` asks for server-sent events, and `streams_usage` for a last one with token
    counts.
    """

    model: str
    messages: list[Message]
    prompts: list[Prompt]
    max_tokens: int | None
    sampling: dict[str, Any]
    stops: list[str]
    streams: bool
    streams_usage: bool


class Embedding(NamedTuple):
    model: str
    texts: list[str]
    as_base64: bool
    dimensions: int | None


def chat(request: Any) -> Completion:
    messages = [_message(one) for one in _required(request, "messages", list)]
    return _completion(request, messages, [], None)


def completion(request: Any) -> Completion:
    prompts = _items(request, "prompt", MOST_PROMPTS)
    if not all(isinstance(one, str) or _is_ids(one) for one in prompts):
        raise Refusal('"prompt" must be text, token ids, or a list of either.', param="prompt")
    return _completion(request, [], prompts, _DEFAULT_COMPLETION_TOKENS)


def embedding(request: Any) -> Embedding:
    texts = _items(request, "input", MOST_TEXTS)
    if any(map(_is_ids, texts)):
        raise Refusal(
            '"input" holds token ids, which mean other words to this model than to OpenAI\'s. Send '
            "text. In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings.",
            param="input",
        )
    if not all(isinstance(one, str) for one in texts):
        raise Refusal('"input" must be a string or a list of strings.', param="input")
    if (form := field(request, "encoding_format", str, "float")) not in ("float", "base64"):
        raise Refusal('"encoding_format" must be "float" or "base64".', param="encoding_format")
    model = _required(request, "model", str)
    return Embedding(model, texts, form == "base64", field(request, "dimensions", int))


def _completion(
    request: Any, messages: list[Message], prompts: list[Prompt], default_tokens: int | None
) -> Completion:
    """Read the options that chats and completions share, and return the whole parsed request.

    `request` is the decoded JSON, whose `messages` or `prompts` have been parsed already.
    `default_tokens` is the most tokens to generate if the request sets no limit, or None for no
    limit. An option that is invalid, or that the server lacks, raises `Refusal`.
    """
    for key, harmless in _UNSUPPORTED.items():
        if request.get(key) not in (None, *harmless):
            raise unsupported(key)
    try:
        stops = checked_stops(request.get("stop"))
    except InputError as error:
        raise Refusal(error.args[0], param="stop") from None
    top_k, top_p = field(request, "top_k", int), _number(request, "top_p", float, 0, 1)
    seed = field(request, "seed", int)
    sampling = {
        "temperature": _number(request, "temperature", float, 0, 2),
        "top_p": None if top_p is None else max(top_p, 1e-9),  # 0 keeps only the likeliest token
        "top_k": top_k if top_k is None or top_k > 0 else sys.maxsize,  # 0 and -1 keep them all
        "seed": None if seed is None else seed % 2**64,
        "repetition_penalty": _number(request, "repetition_penalty", float, 0.1, 10),
    }
    keys = "max_completion_tokens", "max_tokens"
    newer, older = (_number(request, key, int, 1, 2**63) for key in keys)
    return Completion(
        _required(request, "model", str),
        messages,
        prompts,
        newer or older or default_tokens,
        sampling,
        stops,
        field(request, "stream", bool, False),
        field(field(request, "stream_options", dict, {}), "include_usage", bool, False),
    )


def _message(message: Any) -> Message:
    role = field(message, "role", str)
    if role in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
        raise unsupported("tool_calls")
    if role not in _ROLES:
        raise Refusal(f'a message\'s "role" must be one of {", ".join(_ROLES)}.', param="messages")
    content = message.get("content")
    if isinstance(content, list):
        if any(field(part, "type", str) != "text" for part in content):
            raise Refusal(
                "this model takes only text, and no images, sound or files.", param="messages"
            )
        content = "\n".join(field(part, "text", str, "") for part in content)
    if not isinstance(content, str):
        raise Refusal(
            'a message\'s "content" must be a string or a list of parts.', param="messages"
        )
    name = field(message, "name", str)
    return {"role": _ROLES[role], "content": content} | ({"name": name} if name else {})


def _items(request: Any, key: str, most: int) -> list[Any]:
    """Return the request's field `key` as a list of from 1 to `most` items, or refuse the request.

    A single text, or a single list of token ids, becomes a list of one item.
    """
    given = request.get(key) if isinstance(request, dict) else None
    items = [given] if isinstance(given, str) or _is_ids(given) else _required(request, key, list)
    if len(items) > most:
        raise Refusal(f'"{key}" may have at most {most} items. Send fewer at once.', param=key)
    return list(items)


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and {*map(type, value)} == {int}


def _required(request: Any, key: str, kind: type) -> Any:
    if not (value := field(request, key, kind)):
        raise Refusal(f'"{key}" is missing or empty.', param=key)
    return value


def _number(request: Any, key: str, kind: type, least: float, most: float) -> Any:
    value = field(request, key, kind)
    if value is not None and not least <= value <= most:
        raise Refusal(f'"{key}" must be from {least} to {most}.', param=key)
    return value


def unsupported(key: str) -> Refusal:
    message = f'this server does not support "{key}", which would change the answer. Leave it out.'
    return Refusal(message, param=key, code="unsupported_parameter")
