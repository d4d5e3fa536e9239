"""Turns text into a language model's token ids and back, with the files in its folder."""

import threading
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from .._formats.tokenizer import TokenizerFile
from .._words import needs_extra
from ..errors import InputError, ModelError, UnsupportedError
from ._config import Config
from ._sampler import Sampling
from ._template import Template, source_in

#: Text with more characters than this for each token that fits is refused before it is tokenized.
CHARACTERS_PER_TOKEN = 32

_SPECIAL = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class TooLongError(InputError):
    """Raised when a text has more tokens than the model takes."""


class TextFiles(NamedTuple):
    """The paths of a language model's `folder` and `tokenizer` file, and its settings for text.

    `sampling` is its default way to choose tokens. `bos` and `eos` are the ids that begin and end a
    text, as the configuration of a model from Qualcomm AI Hub gives them, and are otherwise None.
    Such a model's tokenizer may not know to add the first.
    """

    folder: Path
    tokenizer: Path
    sampling: Sampling
    bos: int | None = None
    eos: int | None = None


def read_tokenizer(path: Path, *also_needed: str) -> TokenizerFile:
    """Read the tokenizer.json at `path`, or raise an error that says what is missing. This blocks.

    `also_needed` names Python packages that must be installed besides tokenizers.
    """
    if not all(map(find_spec, ("tokenizers", *also_needed))):
        raise UnsupportedError(needs_extra("turning text into tokens", "generate"))
    if not path.is_file():
        raise ModelError(
            f"{path} does not exist. Give the model's folder, with the tokenizer.json that it was "
            "published with."
        )
    return TokenizerFile(path)


def check_text(text: object, what: str) -> str:
    """Return `text` if it is a valid string, or raise an `InputError` that calls it `what`."""
    if not isinstance(text, str):
        raise InputError(f"{what} is a {type(text).__name__}. Give a string.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{what} is not valid Unicode: it holds a lone surrogate.") from None
    return text


class Tokenizer:
    """A language model's tokenizer and chat template, read from its `files`.

    `name` is the model's, for errors. Making one blocks, and so does encoding.
    """

    def __init__(self, name: str, files: TextFiles) -> None:
        self._name, self._bos, self.sampling = name, files.bos, files.sampling
        self._file = read_tokenizer(files.tokenizer, "jinja2")
        beside = files.tokenizer.with_name("tokenizer_config.json")
        folder = beside.parent if beside.exists() else files.folder
        config = Config.read_if_there(folder / beside.name)
        special = {
            key: self._file.decode([token], skip_special_tokens=False)
            for key, token in (("bos_token", files.bos), ("eos_token", files.eos))
            if token is not None
        }
        older = Config.read_if_there(folder / "special_tokens_map.json")
        # transformers lets that file count for more, unless the configuration is of the newer form.
        for each in (older, config) if "added_tokens_decoder" in config else (config, older):
            special |= _special_tokens(each)
        self.template = Template(name, source_in(folder, config), special)
        #: The id with which the template ends a turn. Some models' own configurations lack it.
        self.end_tokens = self.special_ids([special.get("eos_token", "")])

    def encode_chat(self, messages: list[dict[str, Any]], context_length: int) -> list[int]:
        """Encode `messages` with the chat template, as the prompt for the assistant's next turn.

        It raises `TooLongError` unless the ids leave room for a reply within `context_length`
        tokens. A text with over `CHARACTERS_PER_TOKEN` characters for each of those raises it
        without being tokenized. It raises `InputError` if the template refuses the messages, and
        `TemplateError` if the template is missing or fails.
        """
        most, text = context_length * CHARACTERS_PER_TOKEN, None
        if sum(len(message["content"]) for message in messages) <= most:
            text = self.template.render(messages, most)
        if text is None:
            raise self._too_long(f"over {most:,} characters", context_length)
        # A template writes the special tokens itself.
        ids = self._file.encode(check_text(text, "the conversation"), add_special_tokens=False)
        return self.fitting(ids, context_length)

    def encode_text(self, text: str, context_length: int) -> list[int]:
        """Turn `text` into a prompt's token ids, with no chat template.

        The ids include the special tokens that the tokenizer adds by itself. For a model from
        Qualcomm AI Hub, the BOS token of its configuration is put first if it is not there already.

        It raises `InputError` if there are no ids, and `TooLongError` unless they leave room for a
        reply within `context_length` tokens. A text with over `CHARACTERS_PER_TOKEN` characters for
        each of those is refused without being tokenized.
        """
        if len(text) > context_length * CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text):,} characters", context_length)
        ids = self._file.encode(check_text(text, "the prompt"))
        if self._bos is not None and ids[:1] != [self._bos]:
            ids.insert(0, self._bos)
        return self.fitting(ids, context_length)

    def fitting(self, ids: list[int], context_length: int) -> list[int]:
        """Check that a prompt's token `ids` leave room for a reply, and return them unchanged.

        It raises `InputError` if there are none, or if there are `context_length` or more.
        """
        if not ids:
            raise InputError("the prompt is empty. Give some text.")
        if len(ids) >= context_length:
            raise self._too_long(f"{len(ids):,} tokens", context_length)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Turn token `ids` into text, leaving out special tokens."""
        return self._file.decode(ids)

    def special_ids(self, texts: Sequence[str]) -> frozenset[int]:
        """The token ids of those `texts` that are special tokens, which decoding leaves out."""
        found = (self._file.id_of(text) for text in texts)
        return frozenset(one for one in found if one is not None and not self.decode([one]))

    def _too_long(self, size: str, context_length: int) -> TooLongError:
        return TooLongError(
            f"the prompt has {size}, and the context of {self._name} takes {context_length:,} "
            "tokens, with the reply. Shorten it, or open the model with a longer context."
        )


def _special_tokens(config: Config) -> Mapping[str, str]:
    """Read the special tokens' texts from a tokenizer's `config`, by keys such as "bos_token".

    In the file, each is a string or an object with ``content``.
    """
    return {
        key: config[key].get("content", str) if config.holds(key, dict) else config.get(key, str)
        for key in _SPECIAL
        if key in config
    }


class LazyTokenizer:
    """Reads a language model's tokenizer from its `files` when it is first needed.

    A program that passes only ids never needs them. `name` is the model's, for errors.
    """

    def __init__(self, name: str, files: TextFiles) -> None:
        self._name, self._files, self._lock = name, files, threading.Lock()
        self._loaded: Tokenizer | None = None

    def get(self) -> Tokenizer:
        """Give the tokenizer. The first call blocks while it reads the files."""
        with self._lock:
            self._loaded = self._loaded or Tokenizer(self._name, self._files)
            return self._loaded

    def close(self) -> None:
        if self._loaded is not None:
            self._loaded.template.close()
