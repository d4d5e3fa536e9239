"""What the options of every backend have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, get_args

from ..errors import InputError
from . import _checks

Level = Literal["backend", "device", "context", "graph"]


def setting(level: Level, check: _checks.Check) -> Any:
    """Declare a dataclass field for an option that is None by default.

    `level` is the kind of QNN object that the option configures: "backend", "device", "context" or
    "graph". `check` takes the option's name and a value, and returns the value to store or raises
    `InputError`.
    """
    return field(default=None, metadata={"level": level, "check": check})


@dataclass(frozen=True)
class CustomConfig:
    """The raw bytes of a QNN ``*_CustomConfig_t`` struct, for an option that has no field here.

        CustomConfig("graph", struct.pack("<I4x?", 12, True))  # HTP: pack the weights

    ``level`` says whether it configures the backend, the device, a context or a graph. Nothing
    checks what ``data`` holds. It is padded with zeros, so the rest of a union may be left out.
    """

    level: Level
    data: bytes

    def __post_init__(self) -> None:
        _checks.one_of(get_args(Level))("CustomConfig.level", self.level)
        if not isinstance(self.data, bytes | bytearray | memoryview) or not self.data:
            raise InputError(f"CustomConfig.data must be a struct's bytes, not {self.data!r}.")
        object.__setattr__(self, "data", bytes(self.data))


def _graph_names(name: str, value: object) -> object:
    names = _checks.each(_checks.text)(name, value)
    if not names:
        raise InputError(f"{name} is empty. Name at least one graph, or leave it out to load all.")
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True, kw_only=True, repr=False)
class Options:
    """The base class of each backend's options, with the fields that they share.

    ``graphs`` names the graphs to load from a context binary that holds several.

    ``batch_multiples`` says whether the inputs' first axis is a batch, so that a call may give any
    multiple of its size. By default it counts as one if its size is 1. For an ONNX model, the
    accuracy check must also have shown that the rows of a batch do not affect each other.

    ``custom`` holds raw `CustomConfig` structs, which QNN gets after the named fields. A context's
    are added to those of its `Backend`.
    """

    graphs: Sequence[str] | None = setting("context", _graph_names)
    batch_multiples: bool | None = setting("context", _checks.flag)
    custom: Sequence[CustomConfig] = ()

    _backend: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        for name, metadata, value in self._given():
            object.__setattr__(self, name, metadata["check"](self._label(name), value))
        check = _checks.each(_checks.instance_of(CustomConfig))
        object.__setattr__(self, "custom", check(self._label("custom"), self.custom))

    def __repr__(self) -> str:
        parts = [f"{name}={value!r}" for name, _, value in self._given()]
        if self.custom:
            parts.append(f"custom={self.custom!r}")
        return f"{type(self).__name__}({', '.join(parts)})"

    def _label(self, name: str) -> str:
        return f"{type(self).__name__}.{name}"

    def _given(self) -> Iterator[tuple[str, Any, Any]]:
        """Yield the name, metadata and value of each field that is not None, apart from ``custom``.

        The metadata has the field's "level", which is the kind of QNN object that it configures,
        and its "check", the function that validates it.
        """
        for one in fields(self):
            if one.metadata and (value := getattr(self, one.name)) is not None:
                yield one.name, one.metadata, value

    def _at(self, *levels: Level) -> dict[str, Any]:
        """Map the name of each set field that applies to one of `levels` to its value.

        A level is the kind of QNN object that an option configures: "backend", "device", "context"
        or "graph". Any raw `CustomConfig` structs for those levels are in a list under "custom".
        """
        given = {name: value for name, info, value in self._given() if info["level"] in levels}
        if custom := [config for config in self.custom if config.level in levels]:
            given["custom"] = custom
        return given

    def _over(self, parent: "Options") -> "Options":
        """Return new options that merge these over `parent`, as a context's go over its backend's.

        A field that is set here wins. The raw structs in ``custom`` of both are kept, `parent`'s
        first.
        """
        given = {name: value for one in (parent, self) for name, _, value in one._given()}
        custom = (*parent.custom, *(one for one in self.custom if one not in parent.custom))
        return type(self if self._backend else parent)(**given, custom=custom)

    def _without(self, names: set[str]) -> "Options":
        given = {name: value for name, _, value in self._given() if name not in names}
        return type(self)(**given, custom=self.custom)

    def _structs(self, level: Level) -> Iterator[bytes]:
        """Yield the bytes of QNN's custom config structs for the set fields that apply to `level`.

        `level` is the kind of QNN object to configure: "backend", "device", "context" or "graph".
        Each backend's subclass implements this. The raw configs in ``custom`` are not included.
        """
        return iter(())

    def _provider_options(self) -> dict[str, tuple[str, str]]:
        """Translate the fields that ONNX Runtime's QNN provider supports into its options.

        The result maps a field's name to the provider's key for it, and the field's value as the
        provider spells it. Fields that are not set are listed too, and the caller leaves them out.
        """
        return {}
