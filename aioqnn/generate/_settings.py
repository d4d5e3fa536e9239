"""The arguments that `open_generator`, `open_embedder` and `open_transcriber` have in common."""

import os
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .._model.options import ModelOptions
from .._model.source import Source
from .._prepare.progress import Progress, check_progress
from .._runtime.choices import Priority, ProfileLevel, level_of, priority_of
from ..backend import Backend
from ..context import Context
from ..errors import InputError
from ..signal import CancelToken
from ._arguments import limit_of

if TYPE_CHECKING:
    from ..options import Options


def check_load(
    folder: str | os.PathLike[str],
    name: str | None,
    priority: Priority,
    profile: ProfileLevel | None,
    model_options: ModelOptions,
    progress: Progress | None,
    timeout: float | None,
    cancel: CancelToken | None,
) -> tuple[str, CancelToken]:
    """Check the arguments that `open_generator`, `open_embedder` and `open_transcriber` share.

    They are as the user gave them, with ``fallback``, ``verify`` and ``rewrite`` in
    `model_options`. A wrong one raises `InputError`, before anything is downloaded. It returns the
    model's name, which is `name` or else that of `folder`, and one `CancelToken` that stands for
    both `timeout` and `cancel`.
    """
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"folder is a {type(folder).__name__}. Give the path of a folder.")
    priority_of(priority)
    level_of(profile)
    model_options.checked()
    check_progress(progress)
    limit = limit_of(timeout, cancel) or CancelToken()
    return name_of(folder) if name is None else str(name), limit


def name_of(given: str | os.PathLike[str]) -> str:
    """A model's default name: that of its folder, even if `given` is an ONNX file in the folder.

    For a file in a subfolder called ``onnx``, it is the name of the folder above.
    """
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if path.suffix.lower() == ".onnx" and not os.path.isdir(path):
        path = path.parents[path.parent.name == "onnx"]
    return path.name


class LoadSettings(NamedTuple):
    """The open `backend` and the user's arguments, for loading a language model or Whisper.

    `name` labels the model's spans and errors, and `priority` is that of its calls.
    `context_length` is the most tokens to hold, or None for the default. `model_options` says how
    ONNX is compiled and checked, and `options` has the backend's settings. `limit` is one
    `CancelToken` for the timeout and the cancelling of the whole load. `progress`, if given, is
    called with the name of each step of the load.
    """

    backend: Backend
    name: str
    context_length: int | None
    priority: Priority
    model_options: ModelOptions
    options: "Options | None"
    limit: CancelToken
    progress: Progress | None = None

    async def load(self, source: Path | Source, stack: AsyncExitStack, **changed: Any) -> Context:
        """Load one of a model's files with these settings. Closing `stack` frees it.

        `changed` holds arguments of `Backend.load`, which take the place of these settings.
        """
        arguments: dict[str, Any] = {
            "name": self.name,
            "priority": self.priority,
            "fallback": self.model_options.fallback,
            "verify": self.model_options.verify,
            "rewrite": self.model_options.rewrite,
            "options": self.options,
            "progress": self.progress,
            "cancel": self.limit,
        }
        context = await self.backend.load(source, **arguments | changed)  # type: ignore[arg-type]
        return await stack.enter_async_context(context)
