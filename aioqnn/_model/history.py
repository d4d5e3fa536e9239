"""Records what real calls have shown about a plain ONNX model, for later processes to reuse.

That is their count, the sizes they needed, and the input magnitudes that agreed with the CPU.
"""

import json
from collections.abc import Sequence

from .open_dims import Flexibility
from .ranges import Ranges

VERSION = 1

#: Calls 2, 4, 8 and so on are compared with the CPU, up to this one.
LAST_SAMPLED_CALL = 256
_MOST_PLACEMENTS = _MOST_SIZES = 32


class History:
    """What a plain ONNX model's real calls have shown, which is kept in the cache for later runs.

    It has the count of calls (`calls`), the sizes that they had compiled (`sizes`), and the input
    peaks at which they agreed or disagreed with the CPU. `flexibility` says which dimensions may be
    padded and whether a batch may be split up, and is None until that has been checked.

    A new history is empty. It is made from `is_float`, which says for each of the model's inputs
    whether it holds floats.
    """

    def __init__(self, is_float: Sequence[bool]) -> None:
        self._is_float = is_float
        #: The real calls that the backend has run, where a batch that runs in slices is several.
        self.calls = 0
        #: The number of the next call to compare although it is in range.
        self.next_sampled = 2
        #: The sizes that calls have had compiled, the newest last.
        self.sizes: list[dict[str, int]] = []
        self.flexibility: Flexibility | None = None
        self._ranges: dict[str, Ranges] = {}

    def ranges(self, placement: str) -> Ranges:
        """The record of the input peaks at which calls have agreed and disagreed with the CPU.

        `placement` is a key for the set of nodes that run on the host, and all sizes with the same
        one share a record. An empty record is made for a new key, and the caller adds to it in
        place. What passed with a node on the host says nothing of a size that has that node on the
        backend.
        """
        found = self._ranges.pop(placement, None) or Ranges(self._is_float)
        self._ranges[placement] = found
        return found

    def is_outlier(self, peaks: Sequence[float]) -> bool:
        """Whether a call's input `peaks` lie outside every range that has agreed with the CPU.

        `peaks` has one for each of the model's inputs. It is False while no call has agreed yet,
        not counting calls whose inputs were all zeros, or held NaN or infinity.
        """
        passed = [ranges for ranges in self._ranges.values() if not ranges.is_empty]
        return bool(passed) and not any(ranges.covers(peaks) for ranges in passed)

    def count_calls(self, count: int) -> bool:
        """Add `count` calls to the model's total, and say whether one is due for a spot check.

        A spot check compares a call's outputs with the CPU's, though its inputs are like ones that
        have agreed before. It returns True when the total reaches or passes the next power of two,
        from 2 on.
        """
        self.calls += count
        is_due = self.calls >= self.next_sampled
        while self.calls >= self.next_sampled:
            self.next_sampled *= 2
        return is_due

    def note_size(self, dims: dict[str, int]) -> None:
        """Record that a call needed the model compiled at `dims`, a length for each open dimension.

        The newest 32 such sizes are kept, without repeats.
        """
        self.sizes = [*(one for one in self.sizes if one != dims), dims][-_MOST_SIZES:]

    def to_bytes(self) -> bytes:
        newest = [*self._ranges.items()][-_MOST_PLACEMENTS:]
        saved = {
            "version": VERSION,
            "calls": self.calls,
            "sizes": self.sizes,
            "flexibility": self.flexibility and self.flexibility.to_json(),
            "ranges": {placement: ranges.to_json() for placement, ranges in newest},
        }
        return json.dumps(saved).encode()

    @classmethod
    def from_bytes(cls, data: bytes, is_float: Sequence[bool]) -> "History":
        """Read the history of a model's real calls from the JSON that `to_bytes` wrote.

        `is_float` says for each of the model's inputs whether it holds floats. The history is empty
        if the data is damaged or of another version.
        """
        history = cls(is_float)
        try:
            if (saved := json.loads(data))["version"] == VERSION:
                history.count_calls(int(saved["calls"]))
                history.sizes = [dict(one) for one in saved["sizes"]]
                if saved["flexibility"]:
                    history.flexibility = Flexibility.from_json(saved["flexibility"])
                for placement, ranges in saved["ranges"].items():
                    history._ranges[placement] = Ranges.from_json(ranges, is_float)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            return cls(is_float)
        return history
