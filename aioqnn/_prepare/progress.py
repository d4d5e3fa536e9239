"""Passes the steps that a child process reports on to a user's ``progress`` function."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import anyio

from ..errors import InputError

Progress: TypeAlias = Callable[[str], object]

_POLL_SECONDS = 0.1


def check_progress(progress: object) -> None:
    """Raise `InputError` unless a ``progress`` argument is a function or None."""
    if not (progress is None or callable(progress)):
        raise InputError(
            f"progress is a {type(progress).__name__}. Give a function such as print, or None."
        )


@asynccontextmanager
async def following(*listeners: Progress | None) -> AsyncIterator[Path | None]:
    """Yield a temporary file's path, and call `listeners` with each line that is added to the file.

    A child process gets the path as `ModelOptions.progress`, and writes its steps there. This
    yields None if every listener is None, or if no temporary folder can be made.
    """
    functions = [one for one in listeners if one is not None]
    for progress in functions:
        check_progress(progress)
    temporary = None
    if functions:
        import tempfile

        with suppress(OSError):  # a cached load needs none, and a compile says what is wrong
            temporary = tempfile.TemporaryDirectory(prefix="aioqnn-", ignore_cleanup_errors=True)
    if temporary is None:
        yield None
        return
    with temporary as folder:
        (path := Path(folder, "progress")).touch()
        with path.open(encoding="utf-8") as lines:

            def tell() -> None:
                for line in lines.readlines():
                    for progress in functions:
                        progress(line.rstrip())

            async def follow() -> None:
                while True:
                    await anyio.sleep(_POLL_SECONDS)
                    tell()

            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(follow)
                    yield path
                    tasks.cancel_scope.cancel()
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
            tell()
