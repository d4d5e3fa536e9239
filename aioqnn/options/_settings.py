"""Turns the options that a user gave into what QNN and the compiler take."""

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from .._qnn import socs
from .._qnn.config import Config
from .._qnn.library import Library
from .._qnn.socs import soc_name
from ..errors import AccuracyWarning, InputError, UnsupportedError
from ._structs import htp_device, padded, tagged

if TYPE_CHECKING:
    from ._base import Level, Options
    from ._htp import SpillFillGroup

_CUSTOM = 0  # the same number in the configs of every level
_REGISTER_MULTI_CONTEXTS = 2
_FIRST_IN_FLOAT16 = 43  # the first SoC for which QNN accepts precision="float32" and ignores it
_WITH_OPTIONS = ("htp", "cpu", "gpu", "dsp", "hta")

# These choose how a binary is loaded and run, and so leave its bytes alone.
_RUN_TIME_ONLY = {
    "batch_multiples",
    "core_id",
    "device_id",
    "graphs",
    "kernel_cache",
    "performance",
    "performance_hint",
    "signed_process",
    "spill_fill",
}
_LOAD_ONLY = {"graphs", "spill_fill"}


class Settings(NamedTuple):
    """The validated options of one backend or context, which it turns into QNN's configs.

    `backend` is the backend's name, and `options` is None if the user gave none.
    """

    backend: str
    options: "Options | None"

    @classmethod
    def resolve(
        cls, backend_name: str, options: object, parent: "Settings | None" = None
    ) -> "Settings":
        """Check that the user's `options` suit the backend `backend_name`, and return the settings.

        `options` is None, or an object such as `HtpOptions`. One for another backend raises
        InputError.

        For a context, `parent` is the settings of its backend, and `options` are merged over them.
        A context cannot change an option that applies to the whole backend: that raises InputError
        too.
        """
        if options is None:
            return cls(backend_name, None) if parent is None else parent
        checked = _for_backend(backend_name, options)
        if parent is None:
            return cls(backend_name, checked)
        inherited = parent.options._at("backend", "device") if parent.options else {}
        # Repeating the backend's own values is harmless, and lets one object serve both calls.
        for name, value in checked._at("backend", "device").items():
            if inherited.get(name) != value:
                raise InputError(
                    f"{checked._label(name)} applies to the whole backend, not to one context. "
                    "Give it in Backend(options=...)."
                )
        return cls(backend_name, checked._over(parent.options) if parent.options else checked)

    def _beyond(self, parent: "Settings", level: "Level") -> dict[str, Any]:
        """The options that this context sets differently from `parent`, its backend's settings.

        The result maps their names to this context's values. It has only the options that apply to
        `level`, which is "backend", "device", "context" or "graph".
        """
        inherited = parent.options._at(level) if parent.options else {}
        given = self.options._at(level) if self.options else {}
        return {name: value for name, value in given.items() if inherited.get(name) != value}

    def for_composing(self, parent: "Settings") -> "Settings":
        """Return these settings for a new, empty context, whose graphs are to be built in code.

        The options that only a loaded model can use, ``graphs`` and ``spill_fill``, are dropped if
        they were inherited from `parent`, the backend's settings. One that was given for this
        context itself raises InputError.
        """
        if self.options is None:
            return self
        if wrong := sorted(self._beyond(parent, "context").keys() & _LOAD_ONLY):
            raise InputError(
                f"{self.options._label(wrong[0])} applies to a model that is loaded, not to a new "
                "context. Save the context, and give it in load(options=...)."
            )
        # Left in, a spill-fill group would take this context for its first member.
        return self._replace(options=self.options._without(_LOAD_ONLY))

    def check_for_binary(self, parent: "Settings", name: str) -> None:
        """Raise InputError if compile options were given for `name`, a model that came compiled.

        Options that were inherited from `parent`, the backend's settings, are only defaults, and
        pass.
        """
        late = self._beyond(parent, "context").keys() & {"weight_sharing"}
        if self.options and (wrong := sorted(late | self._beyond(parent, "graph").keys())):
            raise InputError(
                f"{name} is already compiled, so {self.options._label(wrong[0])} cannot change it. "
                "Leave it out, or give it where the model is compiled or composed."
            )

    def _get(self, name: str) -> Any:
        return getattr(self.options, name, None)

    def asked_soc(self, given: int | str | None) -> int | None:
        """The number of the SoC that the user asked for, or None if they named none.

        They may name it in the options or in ``soc=``, whose value is `given`. Raises InputError if
        the two disagree.
        """
        named: int | None = self._get("soc")
        soc = named if given is None else socs.soc_number(given)
        if soc and named and soc != named:
            raise InputError(
                f"soc= is {soc_name(soc)} and the options say {soc_name(named)}. Give one."
            )
        return soc

    def chosen_soc(self, library: Library, given: int | str | None) -> int | None:
        """The number of the SoC that the backend `library` is to compile for.

        It is the one in `given`, the value of ``soc=``, or in the options. Without either, the
        emulator gets a chip of the options' ``architecture``, or else Snapdragon X Elite, and a
        real device gets None, which means its own. A backend other than the HTP gets None too, and
        raises `InputError` if a SoC is named. This warns if the options ask for float32 on a chip
        that ignores that.
        """
        soc = self._soc(library, given)
        asks_for_float32 = library.name == "htp" and self._get("precision") == "float32"
        if asks_for_float32 and (soc is None or soc >= _FIRST_IN_FLOAT16):
            chip = soc_name(soc) if soc else "this device"
            warnings.warn(
                f'precision="float32" is ignored: the HTP of {chip} computes floats in float16. '
                "Leave it out. By default, ONNX nodes that need float32 run on the host.",
                AccuracyWarning,
                stacklevel=1,
            )
        return soc

    def _soc(self, library: Library, given: int | str | None) -> int | None:
        soc = self.asked_soc(given)
        if library.name != "htp":
            if soc:
                raise InputError(
                    f"{library.who} does not compile for a chosen SoC. Leave soc= out."
                )
            return None
        # Given both, QNN goes by the SoC and ignores the architecture without a word.
        wanted = self._get("architecture")
        if soc and wanted and (actual := socs.architecture_of(soc)) not in (None, wanted):
            raise InputError(
                f"{soc_name(soc)} has architecture {actual}, and the options say {wanted}. "
                "Give one."
            )
        if soc or not library.emulated:
            return soc
        return socs.soc_with(wanted) if wanted else socs.SNAPDRAGON_X_ELITE

    @property
    def graphs(self) -> tuple[str, ...] | None:
        return cast("tuple[str, ...] | None", self._get("graphs"))

    @property
    def batch_multiples(self) -> bool | None:
        return cast("bool | None", self._get("batch_multiples"))

    @property
    def optrace(self) -> bool:
        return bool(self._get("optrace"))

    @property
    def performance(self) -> str | None:
        return cast("str | None", self._get("performance"))

    @property
    def placement(self) -> tuple[int | None, int | None]:
        """The ``device_id`` and ``core_id`` of the NPU to use. Each is None if it is not set."""
        return self._get("device_id"), self._get("core_id")

    @property
    def spill_fill(self) -> "SpillFillGroup | None":
        return cast("SpillFillGroup | None", self._get("spill_fill"))

    def _configs(self, level: "Level", structs: Iterable[bytes] | None = None) -> list[Config]:
        if structs is None:
            structs = self.options._structs(level) if self.options else ()
        raw = [one.data for one in self._get("custom") or () if one.level == level]
        return [Config(_CUSTOM, padded(data)) for data in (*structs, *raw)]

    def backend_configs(self) -> list[Config]:
        return self._configs("backend")

    def device_configs(self, api_version: tuple[int, int, int], soc: int | None) -> list[Config]:
        if self.backend != "htp":
            return self._configs("device")
        rest = (self._get("device_id") or 0, self._get("architecture"), self._get("signed_process"))
        return self._configs("device", htp_device(api_version, soc, *rest))

    def context_configs(self) -> list[Config]:
        """QNN's configs for creating an empty context, in which graphs will be composed."""
        return self._configs("context")

    def load_configs(self, group_leader: int = 0) -> list[Config]:
        """QNN's configs for creating a context from a context binary.

        The ``spill_fill`` option lets a group of contexts share the NPU's scratch memory. If it is
        set, `group_leader` is the handle of the first context that was loaded in the group, or 0 if
        this is the first.
        """
        if self.backend != "htp":
            return self._configs("context")
        group = self.spill_fill
        joined = (
            [tagged(_REGISTER_MULTI_CONTEXTS, 8, "QQ", group_leader, group.size)] if group else []
        )
        return self._configs("context", joined)  # weight sharing is built into a binary

    def graph_configs(self) -> list[Config]:
        return self._configs("graph")

    def compile_options(self) -> dict[str, str]:
        """Translate these settings into the options of ONNX Runtime's QNN provider, for a compile.

        The backend and the SoC are left for the caller to add. Raises UnsupportedError if a graph
        option is set that the provider lacks.
        """
        if self.options is None:
            return {}
        known = self.options._provider_options()
        if lost := sorted(self.options._at("graph").keys() - known.keys()):
            raise UnsupportedError(
                f"ONNX Runtime, which compiles ONNX for the {self.backend} backend, cannot set "
                f"{' or '.join(map(self.options._label, lost))}. Give it neither here nor to "
                "the Backend, but where a graph is composed, or a DLC file or model library loaded."
            )
        return dict(option for name, option in known.items() if self._get(name) is not None)

    def compile_key(self) -> str:
        """A string for the cache's key, made of the options that can change a compiled binary."""
        given = self.options._at("backend", "device", "context", "graph") if self.options else {}
        return ",".join(f"{name}={given[name]!r}" for name in sorted(given.keys() - _RUN_TIME_ONLY))


def _for_backend(backend_name: str, options: object) -> "Options":
    from ._base import Options

    if isinstance(options, Options) and options._backend in (None, backend_name):
        return options
    expected = f"{backend_name.title()}Options" if backend_name in _WITH_OPTIONS else "Options"
    raise InputError(
        f"the {backend_name} backend takes aioqnn.options.{expected}(...) as options, "
        f"not {options!r}."
    )
