"""Gets a context's binary as bytes, or saves it to a file. Everything here blocks."""

import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .._atomic import replacing
from .._qnn import handles
from .._tasks.workers import check_wanted
from ..errors import InputError, ModelError
from .engine import Engine
from .native_context import NativeContext

_PIECE = 1 << 20

_renaming = threading.Lock()


@contextmanager
def _binary(engine: Engine, context: NativeContext) -> Iterator[bytes | memoryview]:
    if (source := context.source) is not None:  # QNN will not serialise what it has loaded
        with source() as binary:
            yield binary
        return
    yield engine.run_blocking(
        lambda: handles.context_binary(engine.driver.library, context.handle), context
    )


def to_bytes(engine: Engine, context: NativeContext) -> bytes:
    with _binary(engine, context) as binary:
        whole = io.BytesIO()  # in pieces, or the copy would hold the GIL from start to end
        for start in range(0, len(binary), _PIECE):
            whole.write(binary[start : start + _PIECE])
        return whole.getvalue()


@contextmanager
def _unless_given_up() -> Iterator[None]:
    """Run a save's final rename under a lock, or raise instead if its caller has been cancelled.

    So a cancelled save never replaces the file that a later save has written.
    """
    with _renaming:
        check_wanted()
        yield


def _holds(path: Path, binary: bytes | memoryview) -> bool:
    """Whether the file at `path` already holds exactly the bytes of `binary`."""
    with suppress(OSError), path.open("rb") as file:
        starts = range(0, len(binary) + 1, _PIECE)
        return all(file.read(_PIECE) == bytes(binary[at : at + _PIECE]) for at in starts)
    return False


def save(engine: Engine, context: NativeContext, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"save takes a path, not {type(path).__name__}. See also to_bytes().")
    with ExitStack() as mapped:
        binary = mapped.enter_context(_binary(engine, context))
        try:
            # Through a link, it is the file that is replaced and not the link.
            real = Path(os.path.realpath(os.path.expanduser(path)))
            # Windows does not hold a loaded file, so a context would lose the one that it replaced.
            if sys.platform == "win32" and context.source and _holds(real, binary):
                return
            with replacing(real, _unless_given_up()) as file:
                file.write(binary)
                mapped.close()  # it may be this very file, and Windows replaces none that is mapped
        except (OSError, ValueError) as error:
            raise ModelError(
                f"{context.name} cannot be saved as {os.fspath(path)}: "
                f"{getattr(error, 'strerror', None) or error}. Check that the folder exists, can "
                "be written to and has room."
            ) from None
