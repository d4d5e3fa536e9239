"""Passes the steps that a child process reports on to a user's ``progress`` function."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeAlias

import anyio

from ..errors import InputError

Progress: TypeAlias = Callable[[str], object]

_POLL_SECONDS = 0.1


@asynccontextmanager
async def following(progress: Progress | None) -> AsyncIterator[Path | None]:
    """Yield a temporary file's path, and call `progress` with each line that is added to the file.

    A child process gets the path as `ModelOptions.progress`, and writes its steps there. If
    `progress` is None, this yields None.
    """
    if progress is None:
        yield None
        return
    if not callable(progress):
        raise InputError(f"progress is {progress!r}. Give a function such as print, or None.")
    import tempfile

    with tempfile.TemporaryDirectory(prefix="aioqnn-", ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "progress")).touch()
        with path.open(encoding="utf-8") as lines:

            def tell() -> None:
                for line in lines.readlines():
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
