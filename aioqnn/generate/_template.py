"""Renders a model's Jinja chat template as transformers does. Everything here blocks."""

import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._tasks.workers import check_wanted
from ..errors import InputError, ModelError
from ._config import Config

#: What one rendering may take. A real template takes about a millisecond.
SECONDS, MOST_BYTES = 3.0, 256 << 20

_CHILD = Path(__file__).with_name("_template_child.py")
_RAW = "Write the prompt as the model expects it, for `generate`, --raw or /v1/completions."


def source_in(folder: Path, config: Config) -> str:
    """Read a model's chat template, or give an empty string if it has none.

    It comes from chat_template.jinja in `folder`, or else from `config`, which is the tokenizer's.
    If that lists several templates, only the one named "default" counts.
    """
    if (own := folder / "chat_template.jinja").exists():
        try:
            return own.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise ModelError(f"{own} cannot be read: {error}. Fetch it again.") from None
    if not config.holds("chat_template", list):
        return config.get("chat_template", str, "")
    named = (Config(config.path, one) for one in config.each("chat_template", dict))
    return next(
        (one.get("template", str) for one in named if one.get("name", str) == "default"), ""
    )


class TemplateError(ModelError):
    """Raised when a model has no chat template that works.

    Its message holds no path, so the server may show it to clients.
    """


class Template:
    """A model's chat template, which turns a conversation into a prompt.

    `source` is the template's Jinja text, `special_tokens` are its variables such as ``bos_token``,
    and `model` is the name for errors. The object is false if `source` is empty. It renders in a
    child process, which starts on first use and ends with this object.
    """

    def __init__(self, model: str, source: str, special_tokens: Mapping[str, object]) -> None:
        self._model, self._source, self._special_tokens = model, source, special_tokens
        self._child: subprocess.Popen[bytes] | None = None
        self._end_child: Any = lambda: None
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._source)

    def render(self, messages: list[dict[str, Any]], most_characters: int) -> str | None:
        """Turn `messages` into the prompt for the assistant's next turn.

        It returns None if the prompt would be longer than `most_characters`. It raises `InputError`
        if the template refuses the messages, and `TemplateError` if the template is missing, fails
        or takes too long.
        """
        if not self:
            raise TemplateError(
                f"{self._model} has no chat template, in chat_template.jinja or in "
                f"tokenizer_config.json. Add the one that it was published with. Or: {_RAW}"
            )
        # Templates test these with "is not none", which an undefined name would pass.
        absent = {"tools": None, "documents": None}
        given = {"messages": messages, "add_generation_prompt": True}
        variables = {**self._special_tokens, **absent, **given}
        try:
            request = json.dumps([self._source, variables, most_characters])
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"messages must hold only what JSON can: {error}.") from None
        outcome, text = self._ask(request.encode() + b"\n")
        if outcome == "rejected":
            raise InputError(f"the chat template of {self._model} refuses these messages: {text}")
        if outcome == "failed":
            raise TemplateError(f"the chat template of {self._model} failed: {text}. {_RAW}")
        return text if outcome == "text" else None

    def close(self) -> None:
        """Kill the child process that renders the template, without waiting for it to end."""
        if self._child is not None:
            self._child.kill()

    def _ask(self, request: bytes) -> list[str]:
        """Send `request`, a line of JSON, to the child process that renders the chat template.

        Returns ``[outcome, text]``. If the outcome is "text", the text is the prompt. If it is
        "long", the prompt was over the request's limit, and the text is empty. If it is "rejected"
        or "failed", the template refused the messages or did not work, and the text says why.
        """
        with self._lock:
            check_wanted()
            child = self._child
            if child is None or child.poll() is not None:
                child = self._start()
            assert child.stdin and child.stdout
            with suppress(OSError, ValueError):  # it has ended, and its answer is missing or cut
                child.stdin.write(request)
                child.stdin.flush()
                return list(json.loads(child.stdout.readline()))
            self._end_child()
            return ["failed", f"it did not finish within {SECONDS:g} seconds"]

    def _start(self) -> "subprocess.Popen[bytes]":
        self._end_child()
        try:
            self._child = child = subprocess.Popen(
                [sys.executable, "-P", _CHILD, str(SECONDS), str(MOST_BYTES)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            raise TemplateError(
                f"the process that renders chat templates did not start: {error.strerror}."
            ) from None
        self._end_child = weakref.finalize(self, _end, child)
        return child


def _end(child: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), child:  # leaving the block closes the pipes, and waits
        child.kill()
