"""Rewords the library's advice for the command line: ``verify=False`` becomes ``--no-verify``."""

import re
import shlex
from collections.abc import Mapping

from aioqnn._words import printable

_OPTIONS = {
    "dims": "--dim",
    "dims=": "--dim",
    "pad=": "--pad",
    "soc=": "--soc",
    "reference=": "--reference",
    "raw=True": "--raw",
    'fallback="cpu"': "--fallback cpu",
    "fallback=None": "--fallback none",
    "sha256= or verify=False": "--no-verify",
    "verify=True": "--verify",
    "verify=False": "--no-verify",
    "HtpOptions.optimization": "--optimization",
    "HtpOptions.vtcm_mb": "--vtcm-mb",
    "rewrite=False": "--no-rewrite",
}
_READY = "as `await graph.ready()` does"
_ARGUMENT = rf"(?<![^\s(`])({'|'.join(_OPTIONS)})(?=[,.:;)`]*(\s|$))"
_VALUE = r"\[[\d, ]+\]|-?(?:inf|\d[\d.e+-]*)"


def in_command_terms(message: str) -> str:
    """Replace the Python arguments that `message` names with the matching command-line options."""

    def settings(match: re.Match[str]) -> str:
        pairs = re.findall(rf'"(.+?)": ({_VALUE})', match[2], re.DOTALL)
        return as_options(_OPTIONS[match[1]], dict(pairs))

    message = message.replace(_READY, "by keeping the command running")
    message = re.sub(rf'\b(dims=|pad=)\{{(".*?(?:{_VALUE}))\}}', settings, message, flags=re.DOTALL)
    return re.sub(_ARGUMENT, lambda match: _OPTIONS[match[0]], message)


def as_options(option: str, settings: Mapping[str, object]) -> str:
    """Write each of `settings` as ``option NAME=VALUE``, quoted for a shell.

    An example is ``--dim batch=1 --dim length=16,64``.
    """
    words: list[str] = []
    for name, value in settings.items():
        text = str(value).replace(" ", "")
        text = text.strip("[]") if "," in text else text
        words += option, shlex.quote(f"{printable(name)}={text}")
    return " ".join(words)
