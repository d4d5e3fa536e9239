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

    `check` is "never", "if possible" or "required". If the check cannot run, the second warns and
    the third raises. With `uses_host`, nodes that the NPU refuses or gets wrong move to the host,
    and without it the load raises. With `reports_only`, a fault is only reported. That is for
    `aioqnn.check`, which returns no results of the model.
    """

    check: Literal["never", "if possible", "required"]
    uses_host: bool
    reports_only: bool


class ModelOptions(NamedTuple):
    """The user's options for a load, which say how an ONNX model is compiled and checked.

    `fallback` is "cpu" to let nodes run on the host, or None to allow none. `verify` is None to
    check the accuracy if possible, True to require the check, False to skip it, or the inputs of
    one or more calls to check with. Code that acts on those two reads the `policy` property.
    `rewrite` says whether to apply the rewrites.

    `progress` is a file to which the child process adds a line at each step. Two fields are for
    `aioqnn.check`: `layers` measures the error of every node, and `reports_only` reports a fault
    instead of raising.
    """

    fallback: Fallback = "cpu"
    verify: Verify = None
    rewrite: bool = True
    layers: bool = False
    progress: Path | None = None
    reports_only: bool = False

    @property
    def policy(self) -> Policy:
        policy = Policy("required", self.fallback is not None, self.reports_only)
        if self.verify is None:
            return policy._replace(check="if possible")
        return policy._replace(check="never") if self.verify is False else policy

    def checked(self) -> "ModelOptions":
        """Return these options, or raise `InputError` for a bad `fallback`, `verify` or `rewrite`.

        The arrays in `verify` are not looked at.
        """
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
