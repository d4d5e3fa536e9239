"""What the options of every backend have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, get_args

from ..errors import InputError
from . import _checks

Level = Literal["backend", "device", "context", "graph"]


def setting(level: Level, check: _checks.Check) -> Any:
    """Declare an option that QNN takes at `level`, and whose values `check` validates."""
    return field(default=None, metadata={"level": level, "check": check})


@dataclass(frozen=True)
class CustomConfig:
    """The bytes of one of a backend's ``*_CustomConfig_t`` structs, for an option we do not name.

        CustomConfig("graph", struct.pack("<I4x?", 12, True))  # HTP: pack the weights

    Nothing checks them. They are padded with zeros, so the rest of a union may be left out.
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
    """The base of each backend's options, with the fields that they share.

    ``graphs`` names the graphs to load from a binary that holds several. ``batch_multiples`` says
    whether the first axis is a batch, of which a call may give a multiple; unset, it is if its size
    is 1, and for an ONNX model only if the check has shown its rows to be independent. ``custom``
    holds raw configs, which follow the named ones and add to the `Backend`'s.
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
        for one in fields(self):
            if one.metadata and (value := getattr(self, one.name)) is not None:
                yield one.name, one.metadata, value

    def _at(self, *levels: Level) -> dict[str, Any]:
        """The fields that are set at these levels."""
        given = {name: value for name, info, value in self._given() if info["level"] in levels}
        if custom := [config for config in self.custom if config.level in levels]:
            given["custom"] = custom
        return given

    def _over(self, parent: "Options") -> "Options":
        given = {name: value for one in (parent, self) for name, _, value in one._given()}
        custom = (*parent.custom, *(one for one in self.custom if one not in parent.custom))
        return type(self if self._backend else parent)(**given, custom=custom)

    def _without(self, names: set[str]) -> "Options":
        given = {name: value for name, _, value in self._given() if name not in names}
        return type(self)(**given, custom=self.custom)

    def _structs(self, level: Level) -> Iterator[bytes]:
        """The custom config structs of the named fields at `level`."""
        return iter(())

    def _provider_options(self) -> dict[str, tuple[str, str]]:
        """For each field that ONNX Runtime's QNN provider can set, its key and value there."""
        return {}
