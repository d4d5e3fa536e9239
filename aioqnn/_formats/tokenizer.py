"""Reads a `tokenizer.json` with whichever version of Hugging Face's tokenizers is installed.

Version 1 changed the API, and transformers, optimum and fastembed all require an earlier one.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..errors import ModelError


class TokenizerFile:
    """The tokenizer in a `tokenizer.json`. It neither pads nor truncates, whatever the file says.

    Creating one reads the file, and so blocks.
    """

    def __init__(self, path: Path) -> None:
        """Load the `tokenizer.json` at `path`.

        It raises `ImportError` if the tokenizers package is missing, and `ModelError` for a bad
        file.
        """
        self._library: Any = importlib.import_module("tokenizers")
        self._compiles = hasattr(self._library.Tokenizer, "compile")
        try:
            tokenizer = self._library.Tokenizer.from_str(path.read_text("utf-8-sig"))
            if self._compiles:
                tokenizer.padding = tokenizer.truncation = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_padding()
                tokenizer.no_truncation()
        except Exception as error:  # its errors share no base class
            raise ModelError(f"{path} cannot be read: {error}. Fetch it again.") from None
        self._tokenizer = tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        encoded = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return list(map(int, encoded.ids))

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    def id_of(self, token: str) -> int | None:
        """The id of `token`, or None if the vocabulary lacks it."""
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def decode_stream(self) -> Callable[[int], str | None]:
        """Return a function that decodes a stream of tokens, and is called with each id in turn.

        It gives the text that the token adds, or None while a character is incomplete. Special
        tokens give no text.
        """
        step: Callable[[int], str | None]
        if self._compiles:
            step = self._tokenizer.decode_stream(skip_special_tokens=True).step
        else:
            stream = self._library.decoders.DecodeStream(skip_special_tokens=True)
            step = functools.partial(stream.step, self._tokenizer)
        return step
