"""From text to a language model's ids and back, by the files in its folder."""

import json
import time
from pathlib import Path
from typing import Any

from aioqnn.errors import InputError, ModelError, UnsupportedError

from .._formats.tokenizer import TokenizerFile


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            import jinja2.sandbox
            import tokenizers  # noqa: F401
        except ImportError:
            raise UnsupportedError(
                "turning text into tokens needs the 'generate' extra. "
                'In the project\'s folder, run: pip install ".[generate]"'
            ) from None
        self._folder, path = folder, folder / "tokenizer.json"
        if not path.is_file():
            raise ModelError(
                f"{path} does not exist. Give a language model's folder, with the tokenizer.json "
                "that it was published with."
            )
        self._tokenizer = TokenizerFile(path)
        self._decode = self._tokenizer.decode_stream()
        # A template is code from whoever published the model.
        self._templates = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )

    def encode(self, prompt: str, *, as_chat: bool) -> list[int]:
        """With `as_chat` it is a user's turn, if the folder has a chat template."""
        if not prompt or prompt != prompt.encode(errors="replace").decode():
            raise InputError("PROMPT is empty or is not valid text. Give some, in quotes.")
        chat = self._as_chat(prompt) if as_chat else None
        # A template writes the special tokens itself.
        return self._tokenizer.encode(chat or prompt, add_special_tokens=not chat)

    def next_text(self, token: int) -> str:
        """What a token adds, which is nothing while a character is incomplete."""
        return self._decode(token) or ""

    def _as_chat(self, prompt: str) -> str | None:
        about, own = self._folder / "tokenizer_config.json", self._folder / "chat_template.jinja"
        try:
            settings: dict[str, Any] = json.loads(about.read_bytes()) if about.exists() else {}
            template = own.read_text("utf-8-sig") if own.exists() else settings.get("chat_template")
            if isinstance(template, list):
                template = next(one["template"] for one in template if one["name"] == "default")
            if not template:
                return None
            specials = {
                name: value["content"] if isinstance(value, dict) else value or ""
                for name, value in settings.items()
                if name.endswith("_token")
            }
            return self._templates.from_string(template).render(
                specials,
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                strftime_now=time.strftime,
            )
        except Exception as error:  # a template may raise anything
            raise ModelError(
                f"the chat template of {self._folder} cannot be used: {error}. "
                "Pass --raw, and write the prompt as the model expects it."
            ) from None
