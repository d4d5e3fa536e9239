"""The crash journal, which lets a child's work go on after a crash.

Each step that may crash, such as a trial compile or a run, is noted before it starts, and its
result afterwards. After a crash the work starts again in a new child, where finished steps give
their results at once. The step that crashed is tried once more, and gives a `Failure` if it crashes
again. So the work itself is written as if a crash were a return value.

Only the model's own faults become a `Failure`. A signal from outside, a lack of memory, a full NPU
and an NPU restart end the work with an error, so that nothing is concluded from them.
"""

import hashlib
import io
import json
import pickle
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np

from .._qnn.status import RESTARTED
from ..errors import DeviceLostError, QnnError
from . import run as child
from .interruptions import Interruption, interrupt_if_out_of_memory, is_memory_tight, out_of_memory

T = TypeVar("T")

_RUNNING, _CATCHING_UP, _RESULT = "running", "catching-up", "result"


class Failure(NamedTuple):
    """What a step of the child's work gives in place of its result, when the step fails.

    A step is a piece of work that may crash, such as a trial compile or a run of the model. `kind`
    is "crash" if it crashed the child, "error" if the backend reported an error, and "untried" if
    something else kept it from being tried, such as an unexpected exception. `text` describes the
    failure, and `log` has the last lines that the child printed.
    """

    kind: Literal["crash", "error", "untried"]
    text: str
    log: tuple[str, ...] = ()


class _Running(NamedTuple):
    """The note that a child keeps on disk during a step, for the parent to read after a crash.

    `step` is the name of the step's folder. `memory_was_tight` says whether the child was so near a
    memory limit that a crash should be blamed on that limit.
    """

    step: str
    memory_was_tight: bool


class Journal(NamedTuple):
    """The record of a child process's steps, from which a new child goes on after a crash.

    The steps are recorded in `folder`, and the parent and the child hold the same value. `progress`
    is an optional file that gets a line for the user as the work goes on. A step may keep a journal
    of its own in its folder. A crash then counts against that whole step.

    `is_private` says that the work has a user's inputs, which must never reach the disk. A result
    that holds arrays is then not recorded, so its step runs again after a crash. `may_work_ahead`
    says that the machine has the memory and a processor for a second thread, which `start_ahead`
    uses to do later work early.
    """

    folder: Path
    progress: Path | None = None
    is_private: bool = False
    may_work_ahead: bool = False

    def step(self, key: object, work: Callable[[Path], T]) -> T | Failure:
        """Run `work` as a recorded step. Returns its result, or a `Failure` if it fails.

        It fails by crashing two child processes, or by raising an unexpected exception. `QnnError`,
        `OSError` and a lack of memory are still raised. The accuracy check runs its steps this way,
        so that a limit of the check never refuses a model.

        The `repr` of `key` identifies the step, and `work` is called with an empty folder for its
        files. A step that has finished before gives its recorded result without running. A result
        that holds arrays is not recorded if the journal is private, so that step runs each time.
        """

        def tolerant(folder: Path) -> T | Failure:
            try:
                return work(folder)
            except (QnnError, OSError):
                raise
            except Exception as error:
                interrupt_if_out_of_memory(error)
                return Failure("untried", f"{type(error).__name__}: {error}".rstrip(".: "))

        return self.attempt(key, tolerant)

    def attempt(self, key: object, work: Callable[[Path], T]) -> T | Failure:
        """Run `work` as a recorded step and return its result, letting its exceptions pass.

        The `repr` of `key` identifies the step, and `work` gets an empty folder for its files. A
        step that has crashed two child processes gives a `Failure`. A step that has finished before
        gives its recorded result without running. A result that holds arrays is not recorded if the
        journal is private, so that step runs each time.
        """
        folder = self._folder_of(key)
        if (last := self.folder / _CATCHING_UP).exists() and last.read_text() == folder.name:
            last.unlink()
        if (folder / _RESULT).exists():
            return cast(T, self.result(key))
        shutil.rmtree(folder, ignore_errors=True)  # what an earlier child left of it
        folder.mkdir(exist_ok=True)
        (self.folder / _RUNNING).write_text(json.dumps(_Running(folder.name, is_memory_tight())))
        try:
            result = work(folder)
        finally:
            (self.folder / _RUNNING).unlink(missing_ok=True)
        if not (self.is_private and _holds_arrays(result)):
            _keep(folder, result)
        return result

    def start_ahead(self, work: Callable[["Journal"], T]) -> Callable[[], T | None]:
        """Start `work` on another thread, to save time later. Returns a function that waits for it.

        That function gives the result, or None if `work` raised or was never started. The caller
        then does the work itself, as ordinary steps. `work` gets a journal of its own.

        It is started only if this journal has `may_work_ahead`, and the process is not near a limit
        on its memory. No child works ahead after a crash, so that a crash that repeats is blamed on
        the right step.
        """
        results: list[T] = []

        def run() -> None:
            with suppress(Exception, Interruption):
                folder = Path(tempfile.mkdtemp(dir=self.folder))
                results.append(work(Journal(folder, is_private=self.is_private)))

        def result() -> T | None:
            if thread.ident is not None:
                thread.join()
            return results[0] if results else None

        thread = threading.Thread(target=run, daemon=True)
        if self.may_work_ahead and not is_memory_tight():
            with suppress(RuntimeError):  # the system may refuse a thread
                thread.start()
        return result

    def forget(self, key: object) -> None:
        """Drop the recorded result of the step named by `key`, so that it can run again."""
        (self._folder_of(key) / _RESULT).unlink(missing_ok=True)

    def result(self, key: object) -> object:
        """The recorded result of the step named by `key`, or None if no result is recorded."""
        file = self._folder_of(key) / _RESULT
        return pickle.loads(file.read_bytes()) if file.exists() else None

    def say(self, doing: str) -> None:
        """Add the line `doing` to the progress file, which the parent shows to the user.

        Nothing is written if the journal has no such file, or while a new child is going over the
        steps that a crashed child has already reported.
        """
        if self.progress and not (self.folder / _CATCHING_UP).exists():
            with self.progress.open("a", encoding="utf-8", errors="replace") as file:
                print(doing, file=file)

    def run(self, doing: str, function: str | Callable[..., Any], *args: Any) -> Any:
        """Run ``function(journal, *args)`` in a child process and return its result. It blocks.

        `function` may be a name such as "module:function", and `journal` is this journal. `doing`
        completes "the process that tried to ..." in errors. An error of aioqnn's that the function
        raises is raised here.

        After a crash in a recorded step, and after the first NPU restart, the function starts again
        in a new child, where finished steps give their results at once. A step that crashes twice
        gives a `Failure` from then on. If a step crashes near a limit on memory, this raises
        `StoppedError` instead.

        A crash outside any step raises `CrashError`. If that child was allowed a second thread to
        work ahead, one more child is tried first, without that thread.
        """
        crashed: set[str] = set()
        journal, has_restarted = self, False
        while True:
            try:
                return child.run(self.folder, doing, function, journal, *args)
            except DeviceLostError as error:
                if has_restarted or error.code != RESTARTED:
                    raise
                has_restarted = True  # a new child has new handles
            except child.CrashError as error:
                was_working_ahead = journal.may_work_ahead
                journal = self._replace(may_work_ahead=False)
                if not (marker := self.folder / _RUNNING).exists():
                    if was_working_ahead:  # the other thread may have crashed
                        continue
                    raise
                running = _Running(*json.loads(marker.read_text()))
                if running.memory_was_tight:
                    raise out_of_memory() from None
                if running.step in crashed:
                    _keep(self.folder / running.step, Failure("crash", error.ending, error.log))
                crashed.add(running.step)
                marker.unlink()
                (self.folder / _CATCHING_UP).write_text(running.step)

    def _folder_of(self, key: object) -> Path:
        return self.folder / hashlib.sha256(repr(key).encode()).hexdigest()[:12]


def _holds_arrays(result: object) -> bool:
    """Whether a step's result has a NumPy array anywhere inside it."""
    found = False

    class Finder(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            nonlocal found
            found |= (is_array := isinstance(value, np.ndarray))
            return "array" if is_array else None

    Finder(io.BytesIO()).dump(result)
    return found


def _keep(folder: Path, result: object) -> None:
    """Write a step's result to the step's `folder`, atomically."""
    (partial := folder / f"{_RESULT}.partial").write_bytes(pickle.dumps(result))
    partial.replace(folder / _RESULT)
