"""A compiled model that is ready to load, and the backend that it is for."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from .._qnn.discovery import BACKEND_IDS
from .._qnn.socs import soc_name
from .._qnn.system import BinaryInfo
from .interface import GraphInterface
from .report import AccuracyReport
from .source import Source

if TYPE_CHECKING:
    from ..options import OpPackage
    from ..options._settings import Settings

#: A step of preparing a model: its name, and its start and end as `time.time_ns` gives them.
#: "compile.x" is a part of "compile".
Stage: TypeAlias = tuple[str, int, int]


class Target(NamedTuple):
    """The backend that a model is compiled for and checked against.

    `library` is the path of the backend's library, and `system_library` that of QNN's System
    library, which reads context binaries. `backend` is a name such as "htp", `backend_id` is QNN's
    number for it, and `build_id` is the version of Qualcomm's SDK. `emulated` is True for the
    emulator of the NPU.

    `soc` is QNN's number for the chip, or None if it has none, and `architecture` is a real
    device's Hexagon version, if it says. `settings` and `op_packages` are the backend's options and
    its libraries of custom ops. `loads` says whether the model will be loaded here, or only
    compiled.
    """

    library: str
    system_library: str
    backend: str
    backend_id: int
    build_id: str
    emulated: bool
    soc: int | None
    settings: "Settings"
    op_packages: tuple["OpPackage", ...] = ()
    loads: bool = False
    architecture: int | None = None

    @property
    def soc_name(self) -> str | None:
        return soc_name(self.soc) if self.soc else None

    def describe(self) -> str:
        return f"the {self.backend.upper()} backend" + (f" of {self.soc_name}" if self.soc else "")


class Model(NamedTuple):
    """A compiled model that is one context binary, ready to load.

    `binary` is the source of its bytes, and `info` is QNN's description of it. `graphs` has the
    inputs and outputs of each graph as the user expects them.

    The other fields, besides its `name`, say how it was made. `cache` is whether it was found in
    the cache, or None if it came compiled. `stages` has the name, start and end of each step of
    preparing it, and `origins` the files that it was made from. `accuracy` is the accuracy report,
    or None if there is none, as for a model that another tool compiled.
    """

    name: str
    binary: Source
    info: BinaryInfo
    graphs: tuple[GraphInterface, ...]
    cache: Literal["hit", "miss"] | None = None
    stages: tuple[Stage, ...] = ()
    origins: tuple[Path, ...] = ()
    accuracy: AccuracyReport | None = None

    def opener(self) -> Callable[[], AbstractContextManager[memoryview]]:
        """Return a blocking function that opens the model's context binary, for use in a `with`.

        From its first call on, that function keeps the file open, since an NPU restart or a save
        may need the bytes after the file has been removed. On Windows only a file of the cache is
        kept open.
        """
        binary, info = self.binary, self.info

        def open_held() -> AbstractContextManager[memoryview]:
            nonlocal binary
            binary = binary.held()
            return open_to_load(binary, info)

        return open_held


def open_to_load(binary: Source, info: BinaryInfo) -> AbstractContextManager[memoryview]:
    """Open a context binary's bytes for the backend to load, for use in a `with`.

    `info` says which backend it was compiled for. Any backend but the NPU's may write to the bytes,
    and gets a private copy.
    """
    # The CPU backend rewrites quantized weights in the buffer that it is given, though the API
    # calls it const. Only the HTP is known not to.
    return binary.open(private=info.backend_id != BACKEND_IDS["htp"])


class Stages(list[Stage]):
    """A list of the timed steps of one load, which become its spans and its profile's events.

    Each is a name such as "compile", and a start and an end as `time.time_ns` gives them.
    """

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Time the block, and add it to this list as the step `name`, unless the block raises."""
        start = time.time_ns()
        yield
        self.append((name, start, time.time_ns()))
