"""Phrases that this package's errors share."""

from collections.abc import Iterable, Sequence

DOWNLOAD_AGAIN = "Download or copy it again."


def listed(items: Sequence[str], most: int = 20) -> str:
    """The first items, and how many more there are."""
    shown = ", ".join(item[:300] for item in items[:most])
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def quoted(names: Iterable[str]) -> str:
    return listed([f'"{name}"' for name in names])
