"""What the check has shown about padding a dimension, or about running a batch in slices."""

import json
from typing import NamedTuple

VERSION = 1


class Evidence(NamedTuple):
    """Whether padding, or slicing a batch, leaves a call's answer as it is.

    `harmless` is None if the check has shown neither. Unless it is True, `cause` is a clause that
    says why not.
    """

    harmless: bool | None
    cause: str = ""

    def to_text(self) -> str:
        return json.dumps({"version": VERSION, **self._asdict()})

    @classmethod
    def from_text(cls, text: str, otherwise: "Evidence") -> "Evidence":
        """Read what `to_text` wrote, or give `otherwise` for damage or another version."""
        try:
            saved = json.loads(text)
            if saved["version"] == VERSION and isinstance(saved["harmless"], bool | None):
                return cls(saved["harmless"], str(saved["cause"]))
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        return otherwise


HARMLESS = Evidence(True)
NOT_CHECKED = Evidence(None, "verify=False left out the check that would show it")
