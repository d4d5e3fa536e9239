"""The arguments of `open_generator` or `open_transcriber`, as each kind of folder gets them."""

from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .._model.options import ModelOptions
from .._model.source import Source
from .._prepare.progress import Progress
from .._runtime.choices import Priority
from ..backend import Backend
from ..context import Context
from ..signal import CancelToken

if TYPE_CHECKING:
    from ..options import Options


class LoadSettings(NamedTuple):
    backend: Backend
    name: str
    context_length: int | None
    priority: Priority
    model_options: ModelOptions
    options: "Options | None"
    limit: CancelToken  # the timeout and the token, over the whole of the loading
    progress: Progress | None = None

    async def load(self, source: Path | Source, stack: AsyncExitStack, **changed: Any) -> Context:
        """Load one of the model's files, which closing `stack` frees.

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
