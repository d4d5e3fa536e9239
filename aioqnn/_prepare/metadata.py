"""Reads the metadata that a model's author stored in it, such as the names of its classes."""

from contextlib import suppress
from pathlib import Path

from .._formats.onnx.wire import DamagedError, LimitError, Message
from .._model.model import Stages
from ..errors import QnnError
from .locate import model_in

_METADATA_PROPS, _GRAPH = 14, 7  # fields of ModelProto
_LONGEST_VALUE = 1 << 20


def metadata_of(path: Path) -> dict[str, str]:
    """Read the ``metadata_props`` of the ONNX model at `path`, without those that aioqnn wrote.

    The result is empty for other formats, and for a file that cannot be read. This blocks.
    """
    if path.is_fifo():  # the load has emptied it
        return {}
    with (
        suppress(DamagedError, LimitError, QnnError),
        model_in(path, None, Stages())[0].open() as view,
    ):
        message = Message(view, (0, len(view)))
        entries = message.messages(_METADATA_PROPS) if message.spans(_GRAPH) else ()
        return {
            entry.text(1): entry.text(2, _LONGEST_VALUE)
            for entry in entries
            if not entry.text(1).startswith("aioqnn.")
        }
    return {}
