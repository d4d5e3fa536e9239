"""Whisper's special tokens and its tokenizer, from the files in its folder."""

from pathlib import Path

from .._formats.tokenizer import TokenizerFile
from .._model.arrays import Array
from .._words import listed, needs_extra
from ..errors import InputError, ModelError, UnsupportedError
from ..generate._config import Config
from ._languages import CODES

FILES = "generation_config.json", "tokenizer.json"

_LONGEST_TOKEN = 32  # characters


class Vocabulary:
    """A Whisper model's tokenizer, and the ids of its special tokens.

    Ids below the `end` attribute are text, and those from `first_timestamp` on are timestamps.
    """

    def __init__(self, folder: Path) -> None:
        """Read generation_config.json and tokenizer.json from a Whisper `folder`. This blocks."""
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise ModelError(
                f"{folder} lacks {' and '.join(missing)}. Copy what it lacks from the same model "
                "on the Hugging Face hub, such as openai/whisper-tiny."
            )
        self._config = config = Config.read(folder / FILES[0])
        self.start = config.get("decoder_start_token_id", int)
        self.end = config.get("eos_token_id", int)
        self.no_timestamps = config.get("no_timestamps_token_id", int)
        self.no_speech, self.first_timestamp = self.no_timestamps - 1, self.no_timestamps + 1
        self.previous = config.get("prev_sot_token_id", int, self.no_timestamps - 2)
        self.latest_first_timestamp = config.get("max_initial_timestamp_index", int, 50)
        self.suppressed = config.each("suppress_tokens", int)
        #: Each language's token, by its code. A model that knows only English has none.
        self.languages: dict[str, int] = {}
        self.transcribe = self.start
        if config.get("is_multilingual", bool, "lang_to_id" in config):
            names, ids = config.get("lang_to_id", dict), config["lang_to_id"]
            self.languages = {name.strip("<|>"): ids.get(name, int) for name in names}
            self.transcribe = config["task_to_id"].get("transcribe", int)
        self.codes = tuple(sorted(self.languages)) or ("en",)
        try:
            self._tokenizer = TokenizerFile(folder / FILES[1])
        except ImportError:
            raise UnsupportedError(needs_extra("turning tokens into text", "transcribe")) from None

    def check_fits(self, size: int, timestamps: int) -> None:
        """Raise `ModelError` unless this vocabulary belongs to the model that is being loaded.

        That model gives `size` logits, of which the last `timestamps` are for timestamp tokens.
        """
        special = [self.start, self.previous, self.transcribe, *self.languages.values()]
        is_text_or_special = all(0 <= one < self.first_timestamp for one in self.suppressed)
        is_ordered = all(0 < self.end < one < self.no_timestamps for one in special)
        if size != self.first_timestamp + timestamps or not (is_ordered and is_text_or_special):
            raise ModelError(
                f"the tokens in {self._config.path} do not fit a model of {size:,} tokens. Copy "
                f"{' and '.join(FILES)} from the model that this one was exported from."
            )

    def code_of(self, language: object) -> str | None:
        """Turn a caller's `language`, such as "en-US" or "English", into a code such as "en".

        None stays None, which asks for detection, unless the model knows only English. A language
        that the model does not know raises `InputError`.
        """
        if language is None:
            return None if self.languages else "en"
        code = str(language).lower().replace("_", "-").partition("-")[0]  # as in "en-US"
        if (code := CODES.get(code, code)) not in self.codes:
            hint = f" The model knows {listed(self.codes, 100)}."
            raise InputError(
                f'language is {str(language)[:40]!r}. Give a code such as "en", or None to detect '
                f"it.{hint}"
            )
        return code

    def opening(self, language: str) -> list[int]:
        """The decoder's first tokens, which ask for a transcript in a `language` such as "en".

        For a model that knows only English, `language` is ignored and there is just the start
        token.
        """
        task = [self.languages[language], self.transcribe] if self.languages else []
        return [self.start, *task]

    def hint(self, prompt: object, most: int) -> list[int]:
        """Encode a user's `prompt` as the tokens that tell Whisper what was said before the audio.

        They are the start-of-previous token and the prompt's last `most` tokens, or none for an
        empty prompt.
        """
        if not isinstance(prompt, str):
            raise InputError(f"prompt is a {type(prompt).__name__}. Give text.")
        text = prompt[-_LONGEST_TOKEN * most :].encode(errors="replace").decode().strip()
        return [self.previous, *self.tokens_of(f" {text}")[-most:]] if text else []

    def likeliest_language(self, logits: Array) -> str:
        """The code of the likeliest language, from the `logits` that follow the start token."""
        return max(self.languages, key=lambda code: float(logits[self.languages[code]]))

    def text_of(self, tokens: list[int]) -> str:
        step = self._tokenizer.decode_stream()
        return "".join(step(token) or "" for token in tokens if token < self.end)

    def tokens_of(self, text: str) -> list[int]:
        """Encode `text` as ids, leaving out any special token that the text happens to spell."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return [token for token in tokens if token < self.end]
