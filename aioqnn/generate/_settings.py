"""The arguments of `open_generator` or `open_transcriber`, as each kind of folder gets them."""

from typing import TYPE_CHECKING, NamedTuple

from .._model.options import ModelOptions
from .._prepare.progress import Progress
from .._runtime.choices import Priority
from ..backend import Backend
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
