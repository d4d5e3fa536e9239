"""Reads a model's JSON files, with errors that name the file and the key at fault."""

import json
from pathlib import Path
from typing import Any, TypeVar, cast

from ..errors import ModelError

T = TypeVar("T")

_REQUIRED: Any = object()
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class Config:
    """One object in a model's JSON file, whose values are read with a check of their type.

    `path` is the file and `values` is the object. `prefix` holds the keys that lead to it, such as
    "dialog.engine.", for errors. A null counts as a missing key.
    """

    def __init__(self, path: Path, values: dict[str, Any], prefix: str = "") -> None:
        self.path, self._values, self._prefix = path, values, prefix

    @classmethod
    def read(cls, path: Path) -> "Config":
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ModelError(f"{path} cannot be read as JSON: {cause}. Mend or fetch it.") from None
        return cls(path, values if isinstance(values, dict) else {})

    @classmethod
    def read_if_there(cls, path: Path) -> "Config":
        return cls.read(path) if path.exists() else cls(path, {})

    def holds(self, key: str, kind: type) -> bool:
        return isinstance(self._values.get(key), kind)

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def __getitem__(self, key: str) -> "Config":
        """The nested object under `key`, or an empty one if the key is missing."""
        return Config(self.path, self.get(key, dict, {}), f"{self._prefix}{key}.")

    def get(self, key: str, kind: type[T], default: T = _REQUIRED) -> T:
        """Give the value under `key`, or `default` if it is missing or null.

        It raises `ModelError` if the value is not of type `kind`, or is missing and has no default.
        An int passes for a float, but a bool passes for neither.
        """
        if key not in self:
            if default is _REQUIRED:
                raise self.error(key, "is missing")
            return default
        return self._as(key, self._values[key], kind)

    def positive(self, key: str, default: float = _REQUIRED) -> float:
        """Give the number under `key`, or `default`, and raise `ModelError` unless it is over 0."""
        if not 0 < (value := self.get(key, float, default)) < float("inf"):
            raise self.error(key, "must be above 0")
        return value

    def each(self, key: str, kind: type[T]) -> list[T]:
        """Give the list under `key`, and raise `ModelError` unless its items are of type `kind`.

        A lone item counts as a list of one, and a missing key as an empty list.
        """
        given = self._values[key] if key in self else []
        return [self._as(key, one, kind) for one in (given if isinstance(given, list) else [given])]

    def error(self, key: str, problem: str) -> ModelError:
        return ModelError(f'"{self._prefix}{key}" in {self.path} {problem}. Mend or fetch it.')

    def _as(self, key: str, value: object, kind: type[T]) -> T:
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.error(key, f"must be {_WORDS[kind]}, and is {json.dumps(value)[:80]}")
        return cast(T, value)
