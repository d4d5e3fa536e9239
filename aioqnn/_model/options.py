"""The options of `Backend.load` that decide how an ONNX model is compiled and checked."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from ..errors import InputError

Fallback: TypeAlias = Literal["cpu"] | None
Verify: TypeAlias = bool | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


def calls_in(verify: Verify) -> Sequence[Mapping[str, Any]]:
    """List the sample calls in the user's ``verify=`` option, each as a dict of inputs by name.

    The list is empty if `verify` is True, False or None.
    """
    if verify is None or isinstance(verify, bool):
        return []
    return [verify] if isinstance(verify, Mapping) else verify


class Policy(NamedTuple):
    """Whether a load checks a model's accuracy, and what it does about a fault.

    It follows from the user's ``verify=`` and ``fallback=``. The child process follows it as it
    compiles, and the application applies it to the accuracy report.
    """

    #: If a check cannot run, "if possible" warns and "required" raises.
    check: Literal["never", "if possible", "required"]
    #: Whether nodes that the NPU refuses or gets wrong move to the host. If not, the load raises.
    uses_host: bool
    #: For `aioqnn.check`, which returns no results of the model: a fault is only reported.
    reports_only: bool


class ModelOptions(NamedTuple):
    """The user's options for a load, which say how an ONNX model is compiled and checked.

    Code that acts on `fallback` and `verify` reads the `policy` property, which says what they
    mean.
    """

    fallback: Fallback = "cpu"
    verify: Verify = None
    rewrite: bool = True
    #: For `aioqnn.check`: whether to measure every layer.
    layers: bool = False
    #: A file to which the child process adds a line at each step.
    progress: Path | None = None
    #: See `Policy.reports_only`.
    reports_only: bool = False

    @property
    def policy(self) -> Policy:
        policy = Policy("required", self.fallback is not None, self.reports_only)
        if self.verify is None:
            return policy._replace(check="if possible")
        return policy._replace(check="never") if self.verify is False else policy

    def checked(self) -> "ModelOptions":
        """Return these options, or raise `InputError` for one of the wrong type."""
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


DEFAULTS = ModelOptions()
