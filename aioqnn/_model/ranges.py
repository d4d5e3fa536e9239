"""The magnitudes of inputs at which a compiled model has agreed, or disagreed, with the CPU.

A call is described by its *peaks*: the largest magnitude of each input, NaN if the input holds NaN,
and infinity if it holds that. Only their powers of two are kept, so no input can be recovered.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

#: Each input's place and power of two, or "nan" or "inf". An input that is all zero is left out.
Signature: TypeAlias = frozenset[tuple[int, int | str]]

#: Floats this many powers of two below the smallest that passed are still in range.
_BELOW = 6
#: Junk must not grow the sets of signatures for ever. One that is dropped is compared again.
_MOST_SIGNATURES = 256


def signature_of(peaks: Sequence[float]) -> Signature:
    return frozenset(
        (at, math.frexp(peak)[1] if math.isfinite(peak) else str(peak))
        for at, peak in enumerate(peaks)
        if peak
    )


def is_finite(peaks: Sequence[float]) -> bool:
    return all(map(math.isfinite, peaks))


class Ranges:
    """The input magnitudes at which calls have agreed with the CPU, and those at which not.

    `is_float` says for each input whether it holds floats. Only floats have a lower limit.
    """

    def __init__(self, is_float: Sequence[bool]) -> None:
        self._is_float = is_float
        #: The signatures that get the CPU's answer. True marks one that may yet be cleared,
        #: since only an output that rounding can tip was different.
        self.failed: dict[Signature, bool] = {}
        self._forget_passes()

    def _forget_passes(self) -> None:
        self.has_passed = False
        self._powers: dict[int, tuple[int, int]] = {}  # the least and the most, by input
        self._limits = [(math.inf, 0.0)] * len(self._is_float)
        self._not_finite: dict[Signature, None] = {}  # those that passed

    @property
    def is_empty(self) -> bool:
        """Whether no call has passed, but for a warm-up that was all zeros."""
        return not self._powers

    def covers(self, peaks: Sequence[float]) -> bool:
        """Whether a call's peaks lie in the range that has passed.

        A call in that range may still match one that failed, which `failure` tells.
        """
        for at, (least, end) in enumerate(self._limits):
            peak = peaks[at]
            if peak and not least <= peak < end:
                return bool(self._not_finite) and signature_of(peaks) in self._not_finite
        return self.has_passed

    def failure(self, peaks: Sequence[float]) -> Signature | None:
        """The key in `failed` that this call falls under, if any."""
        signature = signature_of(peaks)
        if not signature:
            return signature if signature in self.failed else None
        return next((one for one in self.failed if one and one <= signature), None)

    def note_pass(self, peaks: Sequence[float]) -> None:
        signature = signature_of(peaks)
        self.failed.pop(self.failure(peaks), None)  # type: ignore[arg-type]
        if not is_finite(peaks):  # NaN spreads, and hides what the other values would have shown
            _add(self._not_finite, signature, None)
            return
        self.has_passed = True
        for at, power in signature:
            assert isinstance(power, int)
            least, most = self._powers.get(at, (power, power))
            self._set(at, min(least, power), max(most, power))

    def note_failure(self, peaks: Sequence[float], *, undecided: bool) -> None:
        """Record a call that disagreed with the CPU, blaming the inputs that were out of range.

        If all were in range, the range cannot be trusted, and is forgotten.
        """
        signature = signature_of(peaks)
        outside = frozenset(
            (at, power)
            for at, power in signature
            if not self._limits[at][0] <= peaks[at] < self._limits[at][1]
        )
        if signature and not outside:
            self._forget_passes()
        if len(self.failed) >= _MOST_SIGNATURES:  # the one that goes may lie between two passes
            self._forget_passes()
        _add(self.failed, outside or signature, undecided)

    def _set(self, at: int, least: int, most: int) -> None:
        self._powers[at] = least, most
        lowest = math.ldexp(1, least - _BELOW) if self._is_float[at] else 0.0
        self._limits[at] = lowest, math.ldexp(1, most) if most < 1024 else math.inf

    def to_json(self) -> dict[str, Any]:
        return {
            "has_passed": self.has_passed,
            "powers": [[at, *powers] for at, powers in self._powers.items()],
            "not_finite": [sorted(one) for one in self._not_finite],
            "failed": [[sorted(one), undecided] for one, undecided in self.failed.items()],
        }

    @classmethod
    def from_json(cls, saved: Any, is_float: Sequence[bool]) -> "Ranges":
        ranges = cls(is_float)
        ranges.has_passed = saved["has_passed"]
        for at, least, most in saved["powers"]:
            ranges._set(at, least, most)
        ranges._not_finite = {frozenset(map(tuple, one)): None for one in saved["not_finite"]}
        ranges.failed = {frozenset(map(tuple, one)): its for one, its in saved["failed"]}
        return ranges


def _add(kept: dict[Signature, Any], signature: Signature, value: object) -> None:
    kept[signature] = value
    if len(kept) > _MOST_SIGNATURES:
        del kept[next(iter(kept))]
