"""A check's verdict on whether a model's inputs may be padded, or its batch run in slices."""

import json
from typing import NamedTuple

VERSION = 1


class Evidence(NamedTuple):
    """A check's verdict on whether it is safe to pad a model's inputs, or to split up a batch.

    To split a batch is to run it in slices of a few rows, and join the results. `harmless` is True
    if the model's answers stay the same, False if they change, and None if the check could not
    tell. Unless it is True, `cause` is a clause for the user that says why not.
    """

    harmless: bool | None
    cause: str = ""

    def to_text(self) -> str:
        return json.dumps({"version": VERSION, **self._asdict()})

    @classmethod
    def from_text(cls, text: str, otherwise: "Evidence") -> "Evidence":
        """Read a verdict on padding or on slicing a batch, from the JSON that `to_text` wrote.

        Returns `otherwise` if the text is damaged or of another version.
        """
        try:
            saved = json.loads(text)
            if saved["version"] == VERSION and isinstance(saved["harmless"], bool | None):
                return cls(saved["harmless"], str(saved["cause"]))
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        return otherwise


HARMLESS = Evidence(True)
NOT_CHECKED = Evidence(None, "verify=False left out the check that would show it")
