"""Loads the folder that ``aioqnn compile`` wrote for a language model, with no compiler."""

import os
import tempfile
import zipfile
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np

from .._model.decoder import CausalMask, Table
from .._model.source import Source
from .._prepare.downloads import unpack_to
from .._tasks.workers import offload
from ..errors import InputError, ModelError
from ._config import Config
from ._decoder import Decoder, KVTensor
from ._export import Export, decoder_of, steps_of
from ._settings import LoadSettings

MANIFEST, VERSION = "aioqnn_generator.json", 1
#: Holds the values of each input that depends on the position alone, in the manifest's order.
TABLES = "aioqnn_tables.npz"


def step_file(chunk_length: int) -> str:
    return f"aioqnn_step_{chunk_length}.onnx"


class CompiledExport(Export):
    """The settings of a language model folder that ``aioqnn compile`` wrote.

    Beside the original model's settings, it holds the context length, the numbers of new tokens
    that its graphs take, the names of the KV cache's tensors, and the inputs that depend only on
    positions, such as RoPE's tables. The constructor blocks while it reads those from `folder`, and
    raises `ModelError` if a file is damaged or of another version.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / MANIFEST, folder)
        saved = Config.read(self.path)
        if (version := saved.get("version", int)) != VERSION:
            raise ModelError(
                f"{self.path} is in version {version} of its format, and this aioqnn reads version "
                f"{VERSION}. Upgrade aioqnn, or compile the model again."
            )

        def each(key: str) -> list[Config]:
            return [Config(self.path, one) for one in saved.each(key, dict)]

        self.length = saved.get("context_length", int)
        self.chunk_lengths = saved.each("chunk_lengths", int)
        if not self.chunk_lengths:
            raise saved.error("chunk_lengths", "is empty")
        self.cache = [
            KVTensor(one.get("past", str), one.get("new", str), 2) for one in each("cache")
        ]
        self.tables: dict[str, Table | CausalMask] = {}
        try:
            with np.load(folder / TABLES) as arrays:
                for at, one in enumerate(each("tables")):
                    values = arrays[f"arr_{at}"]
                    self.tables[one.get("name", str)] = (
                        Table(values, one.get("axis", int))
                        if "axis" in one
                        else CausalMask(values, one.get("rank", int))
                    )
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ModelError(
                f"{folder / TABLES} cannot be read: {error}. Copy the whole folder again."
            ) from None


async def load_compiled(
    compiled: CompiledExport, settings: LoadSettings, stack: AsyncExitStack
) -> Decoder:
    """Load the graphs of a language model that ``aioqnn compile`` wrote, ready to generate with.

    `compiled` describes the model's folder. `settings` has the backend to load on and the user's
    arguments, and a context length in it that is over the compiled one raises `InputError`. Closing
    `stack` frees the graphs.
    """
    folder = compiled.path.parent
    if (length := settings.context_length or compiled.length) > compiled.length:
        raise InputError(
            f"context_length is {length}, and {folder} was compiled for at most {compiled.length}. "
            "Leave it out, or compile the model again with a larger --context-length."
        )
    graphs = {}
    for chunk_length in compiled.chunk_lengths:
        graphs[chunk_length] = (
            await settings.load(folder / step_file(chunk_length), stack)
        ).graph()
    steps = steps_of(compiled.path, graphs, compiled.tables, compiled.length)
    return decoder_of(steps, compiled.cache, length, compiled.stop_tokens, settings)


async def unpacked(given: str | os.PathLike[str], stack: AsyncExitStack) -> str | os.PathLike[str]:
    """Unpack `given` if it is the ZIP of a compiled language model, and return the folder.

    That folder is temporary, and closing `stack` deletes it. Any other path is returned as it is.
    """
    if Path(given).suffix.lower() != ".zip":
        return given
    if not await offload(zipfile.is_zipfile, Path(given).expanduser()):
        return given
    folder = tempfile.TemporaryDirectory(prefix="aioqnn-", ignore_cleanup_errors=True)
    stack.callback(folder.cleanup)
    return await offload(lambda: unpack_to(Path(folder.name), Source.of(given), MANIFEST)) or given
