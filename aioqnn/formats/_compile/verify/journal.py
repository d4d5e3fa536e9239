"""Lets a child's work go on after a crash.

Each step that may crash is noted before it starts, and its result afterwards. After a crash the
work starts again in a new child, where finished steps give their results at once, and the one that
crashed gives a `Failure`. So the work itself is written as if a crash were a return value.
"""

import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, cast

from ....errors import ModelError, QnnError
from .. import child
from ..onnx_job import surviving

T = TypeVar("T")

_RUNNING, _CATCHING_UP = "running", "catching-up"


class Failure(NamedTuple):
    """A step that crashed, that the backend failed in, or that could not be tried at all."""

    kind: Literal["crash", "error", "untried"]
    text: str
    log: tuple[str, ...] = ()


class Journal(NamedTuple):
    folder: Path
    progress: Path | None = None

    def step(self, key: object, work: Callable[[Path], T]) -> T | Failure:
        """What ``work(folder)`` gives. `key` tells it from other steps, by its `repr`."""
        folder = self.folder / hashlib.sha256(repr(key).encode()).hexdigest()[:12]
        if (folder / "result").exists():
            if (last := self.folder / _CATCHING_UP).exists() and last.read_text() == folder.name:
                last.unlink()
            return cast(T, pickle.loads((folder / "result").read_bytes()))
        folder.mkdir(exist_ok=True)
        (self.folder / _RUNNING).write_text(folder.name)
        try:
            result: T | Failure = work(folder)
        except (QnnError, OSError):
            raise
        except Exception as error:  # what only the check cannot do is no reason to refuse a model
            result = Failure("untried", f"{type(error).__name__}: {error}".rstrip(".: "))
        finally:
            (self.folder / _RUNNING).unlink()
        (folder / "result").write_bytes(pickle.dumps(result))
        return result

    def say(self, doing: str) -> None:
        """Tell whoever follows the progress, unless an earlier child got this far."""
        if self.progress and not (self.folder / _CATCHING_UP).exists():
            with self.progress.open("a", encoding="utf-8", errors="replace") as file:
                print(doing, file=file)

    def run(self, doing: str, function: Callable[..., T], *args: Any) -> T:
        """The parent's side: give ``function(journal, *args)``, in as many children as it takes."""
        while True:
            try:
                return surviving(self.folder, doing, function, self, *args)
            except child.CrashError as error:
                ending = str(error.args[0]).removeprefix(f"the process that tried to {doing} ")
                if not (self.folder / _RUNNING).exists():
                    raise
                if ending.startswith("was killed"):  # no node's fault, and it would happen again
                    remedy = "It was checking the model, which a load with verify=False leaves out."
                    raise ModelError(f"{error.args[0]} {remedy}", log=error.log) from None
                step = self.folder / (self.folder / _RUNNING).read_text()
                failure = Failure("crash", ending.rstrip("."), error.log)
                (step / "result").write_bytes(pickle.dumps(failure))
                (self.folder / _RUNNING).replace(self.folder / _CATCHING_UP)
