"""The options of `Backend.load` that decide how an ONNX model is compiled and checked."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from ..errors import InputError

Fallback: TypeAlias = Literal["cpu"] | None
Verify: TypeAlias = bool | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class ModelOptions(NamedTuple):
    fallback: Fallback = "cpu"
    verify: Verify = None
    rewrite: bool = True
    #: For `aioqnn.check`: whether to measure every layer, and a file that gets a line a step.
    layers: bool = False
    progress: Path | None = None
    #: For `aioqnn.check` too: the model is only reported on, and none of its results are returned.
    reports_only: bool = False

    def checked(self) -> "ModelOptions":
        fallback, verify, rewrite = self.fallback, self.verify, self.rewrite
        if fallback is not None and not (isinstance(fallback, str) and fallback == "cpu"):
            raise InputError(f'fallback is {fallback!r}. Give "cpu", or None to allow none.')
        if not isinstance(rewrite, bool):
            raise InputError(f"rewrite is {rewrite!r}. Give True or False.")
        several = isinstance(verify, list | tuple) and len(verify) > 0
        if several and all(isinstance(one, Mapping) for one in verify):  # type: ignore[union-attr]
            return self
        if not isinstance(verify, bool | Mapping | None):
            is_empty = isinstance(verify, list | tuple) and not verify
            what = "empty" if is_empty else f"a {type(verify).__name__}"
            raise InputError(
                f"verify is {what}. Give True, False, None, a dict of inputs by "
                "name, or a list of such dicts."
            )
        return self

    def compile_key(self) -> list[object]:
        """What they add to the cache's key."""
        return [self.fallback, self.rewrite]


DEFAULTS = ModelOptions()
