"""Checks the arguments that callers give to language, embedding and Whisper models."""

import itertools
import operator
from typing import Any

import numpy as np

from ..errors import InputError
from ..signal import CancelToken
from ._decoder import Decoder

#: The longest context of today's models. A step's cost and a session's cache grow with it.
MOST_CONTEXT = 131_072
#: The most token ids that are read from an argument, which may be an iterator that never ends.
_MOST_IDS = 1 << 20


def limit_of(timeout: float | None, cancel: CancelToken | None) -> CancelToken | None:
    """Combine a call's `timeout`, in seconds, and its `cancel` token into one token.

    The result is cancelled when `cancel` is, or when the timeout has passed. It is None if both are
    None. A `cancel` of the wrong type raises `InputError`.
    """
    if not isinstance(cancel, CancelToken | None):
        raise InputError(f"cancel is {cancel!r}. Give an aioqnn.CancelToken, or None.")
    return cancel if timeout is None else (cancel or CancelToken()).child(timeout)


def is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def ids_of(ids: Any, what: str, decoder: Decoder) -> list[int]:
    """Validate the token `ids` that a caller gave, and return them as a list of ints.

    It raises `InputError` if they are not whole numbers, if there are over 2**20, or if one is
    outside the vocabulary of `decoder`. It does not check that they fit the context, and none at
    all is allowed. `what` is the argument's name, for the error.
    """
    try:
        if isinstance(ids, str | bytes):
            raise TypeError
        numbers = [operator.index(one) for one in itertools.islice(ids, _MOST_IDS + 1)]
    except TypeError:
        raise InputError(
            f"{what} is a {type(ids).__name__} that holds no token ids. Give a flat list of "
            "whole numbers, as tokenizer.encode(text).ids does."
        ) from None
    if len(numbers) > _MOST_IDS:
        raise InputError(
            f"{what} has over {_MOST_IDS:,} ids, and the context of {decoder.name} takes "
            f"{decoder.context_length} tokens. Give fewer."
        )
    size = decoder.vocab_size
    if numbers and not 0 <= min(numbers) <= max(numbers) < size:
        place = next(at for at, one in enumerate(numbers) if not 0 <= one < size)
        raise InputError(
            f"{what}[{place}] is {numbers[place]}, and the ids of {decoder.name} run "
            f"from 0 to {size - 1}. Use the model's own tokenizer."
        )
    return numbers
