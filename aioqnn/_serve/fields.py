"""Reading a request's JSON, none of which is trusted."""

import json
from typing import Any

from .refusal import Refusal

MOST_CONTAINERS = 100_000
_NOUNS = {
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
}
# The parser is in C. These callbacks into Python let the event loop have the GIL while it runs.
_DECODER = json.JSONDecoder(parse_float=lambda text: float(text), parse_int=lambda text: int(text))


def decoded(text: bytes, *, if_too_large: str, if_invalid: str) -> object:
    """Parse a request's JSON, and return its value.

    The request is refused if the JSON has too many lists, objects and strings, or is invalid.
    `if_too_large` and `if_invalid` are the advice that ends the message in each case.
    """
    # Lists, objects and strings have no callback, and take the most memory for their length.
    if text.count(b"[") + text.count(b"{") + text.count(b'"') // 2 > MOST_CONTAINERS:
        raise Refusal(
            f"the JSON has more than {MOST_CONTAINERS} lists, objects and strings. {if_too_large}",
            413,
        )
    try:
        return _DECODER.decode(text.decode("utf-8-sig"))  # as Windows saves a file for curl
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the request is not JSON: {error}. {if_invalid}") from None


def field(holder: object, key: str, kind: type, default: object = None) -> Any:
    """Return the value of `key` in the JSON object `holder`, or `default` if missing or null.

    The request is refused if `holder` is not an object, or if the value is not of the type `kind`.
    A whole number passes as a float.
    """
    if not isinstance(holder, dict):
        raise Refusal(f'what holds "{key}" must be a JSON object.')
    value = holder.get(key)
    if value is not None and type(value) is not kind and (kind, type(value)) != (float, int):
        raise Refusal(f'"{key}" must be {_NOUNS[kind]}.', param=key)
    return default if value is None else value
