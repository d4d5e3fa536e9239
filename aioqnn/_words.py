"""Phrases, and helpers for wording, that errors and reports share."""

from collections.abc import Iterable, Sequence

DOWNLOAD_AGAIN = "Download or copy it again."
IS_CLOSED = "is closed. Load it again, or close it later."
SOC_IS_FIXED = "soc= cannot change a Backend that is open. Give it to the Backend."


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model file cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plural(number: int, noun: str) -> str:
    """A count with its noun, such as "1 call" or "2,000 calls"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(items: Sequence[str], most: int = 20) -> str:
    """Join the first `most` items with commas, and say how many more there are.

    Each item is cut to 300 characters.
    """
    shown = ", ".join(item[:300] for item in items[:most])
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def quoted(names: Iterable[str]) -> str:
    return listed([f'"{name}"' for name in names])


def did_you_mean(name: object, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence that suggests the one of `known` that is nearest to the mistyped `name`.

    If none is near, this returns `otherwise`. Unless it is empty, the result starts with a space,
    so that it can be appended to an error message.
    """
    import difflib

    spellings = {one.lower(): one for one in known}
    near = difflib.get_close_matches(str(name)[:200].lower(), spellings, n=1)
    return f' Did you mean "{spellings[near[0]]}"?' if near else otherwise and f" {otherwise}"


def needs_extra(what: str, extra: str) -> str:
    """An error message: the feature `what` needs aioqnn's `extra`, and how to install that."""
    remedy = f'In the project\'s folder, run: pip install ".[{extra}]"'
    return f"{what} needs the '{extra}' extra. {remedy}"
