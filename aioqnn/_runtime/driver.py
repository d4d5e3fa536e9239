"""Makes and frees a backend's own QNN handles. Both block, and run under the library's lock."""

from collections.abc import Iterator
from contextlib import ExitStack

from .._dispatch import logs
from .._dispatch.call_modes import CallMode, CallModes
from .._dispatch.core import ABORT, NO_SIGNAL, TIMEOUT, Slot
from .._qnn import diagnosis, discovery, handles, hardware, properties
from .._qnn.abi import CData
from .._qnn.library import Library
from .._qnn.properties import EXECUTE_ASYNC_SIGNAL, EXECUTE_SIGNAL, FINALIZE_SIGNAL, LOAD_SIGNAL
from ..options._settings import Settings
from ..signal._pool import SignalPool
from . import process
from .choices import BASIC, DETAILED
from .info import Capabilities

_CLAIMS = {
    "priorities": properties.PRIORITIES,
    "batch_multiples": properties.BATCH_MULTIPLES,
    "composition": properties.COMPOSITION,
    "caching": properties.CACHING,
    "context_tensors": properties.CONTEXT_TENSORS,
    "op_packages": properties.OP_PACKAGES,
    "binary_sections": properties.BINARY_SECTIONS,
}


class Driver:
    """The QNN handles of one open backend: its log, backend, device, signals and profiles.

    Making one creates them in the backend's `library`, and blocks. `soc` is the chip to emulate, by
    number or name, or None for the default. `options` has the user's typed settings for the
    backend, if any. `slots` is the number of jobs that get a set of signals and profile handles
    each.
    """

    def __init__(
        self, library: Library, soc: int | str | None, options: object, slots: int
    ) -> None:
        self.library = library
        self.settings = Settings.resolve(self.library.name, options)
        #: Set by `shared_memory.probe`.
        self.shared_memory = False
        self.system_library: str | None = None  # set by `find_system_library`
        with process.opening, logs.attached(), ExitStack() as self._undo:
            self._open(self.settings.chosen_soc(self.library, soc), slots)
            self._undo = self._undo.pop_all()
        self.modes = CallModes(self._claimed_modes())
        self._claims = {name: self.library.supports(key) for name, key in _CLAIMS.items()}
        self.signal_on = {key: self.library.supports(key) for key in (LOAD_SIGNAL, FINALIZE_SIGNAL)}
        self._aborts = bool(self.signals.aborts)

    def _own(self, kind: str, handle: CData) -> CData:
        self._undo.callback(handles.free, self.library, kind, handle)
        return handle

    def _open(self, soc: int | None, slots: int) -> None:
        library, settings = self.library, self.settings
        self.log = self._own("log", handles.create_log(library, logs.callback(), logs.level()))
        #: The real NPU, which compiles for itself whatever SoC it is asked for.
        self.chip = hardware.own_chip(library, self.log)
        self.emulated = library.emulated and self.chip is None
        self.soc = self.chip.soc if self.chip else soc if self.emulated else None
        with diagnosis.explaining(library, self.chip, soc):
            backend = handles.create_backend(library, self.log, settings.backend_configs())
            self.backend = self._own("backend", backend)
            self._open_device(soc if self.emulated else None)
        self.signals = SignalPool(library, backend, slots)
        self._undo.callback(self.signals.close)
        self.slots = [self._slot(index) for index in range(slots)]

    def _open_device(self, soc: int | None) -> None:
        library, settings = self.library, self.settings
        if soc:
            self._undo.enter_context(process.soc_claimed(library, soc))
        with hardware.placement(library, self.log, *settings.placement) as chosen:
            configs = settings.device_configs(library.api_version, soc) + chosen
            self.device = self._own("device", handles.create_device(library, self.log, configs))

    def find_system_library(self) -> str:
        """The path of QNN's System library. The first call searches for it, and blocks."""
        if self.system_library is None:
            self.system_library = discovery.find_system_library(self.library.path)
        return self.system_library

    def _slot(self, index: int) -> Slot:
        pools = self.signals.aborts, self.signals.timeouts
        profiles = [self._own("profile", self.create_profile(level)) for level in (BASIC, DETAILED)]
        return Slot([None, *(pool[index] if pool else None for pool in pools)], [None, *profiles])

    def create_profile(self, level: int) -> CData:
        optrace = self.settings.optrace and level == DETAILED
        return handles.create_profile(self.library, self.backend, level, optrace=optrace)

    def _claimed_modes(self) -> Iterator[CallMode]:
        """Yield the ways to execute that the library claims to have.

        Each is a pair: whether the call is asynchronous, and the kind of signal that it takes.
        """
        supports = self.library.supports
        for asynchronous, takes_signal in ((False, EXECUTE_SIGNAL), (True, EXECUTE_ASYNC_SIGNAL)):
            if asynchronous and not (
                supports(properties.EXECUTE_ASYNC) and self.library.function("graphExecuteAsync")
            ):
                continue
            yield asynchronous, NO_SIGNAL
            for kind, pool in ((ABORT, self.signals.aborts), (TIMEOUT, self.signals.timeouts)):
                if pool and supports(takes_signal):
                    yield asynchronous, kind

    def profiles_at(self, level: int) -> bool:
        return all(slot.profiles[level] for slot in self.slots)

    def capabilities(self) -> Capabilities:
        return Capabilities(
            execute_async=self.modes.asynchronous,
            abort=self.modes.offers(ABORT),
            timeout=self.modes.offers(TIMEOUT),
            abort_load=self._aborts and self.signal_on[LOAD_SIGNAL],
            abort_finalize=self._aborts and self.signal_on[FINALIZE_SIGNAL],
            profiling=self.profiles_at(BASIC),
            shared_memory=self.shared_memory,
            **self._claims,
        )

    def close(self) -> None:
        with process.opening:
            self._undo.close()
        logs.flush()
