"""The magnitudes of inputs at which a compiled model has agreed, or disagreed, with the CPU.

A call is described by its *peaks*: the largest magnitude of each input, NaN if the input holds NaN,
and infinity if it holds that. Only their powers of two are kept, so no input can be recovered.

A call that agrees is a *pass*. If its values were well inside float16's range, nearby magnitudes
are trusted too. Otherwise the pass is *marginal*: success then depends on the exact values, so its
power of two is trusted only after several passes.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from .floats import MASKED

#: Each input's place and power of two, or a word such as "nan". One that is all zero is left out.
Signature: TypeAlias = frozenset[tuple[int, int | str]]

#: Floats are *narrow* if all but zeros are over this share of their peak, as with a large offset.
#: float16 then rounds away their differences. The peak of a narrow input is given as negative.
NARROW = 7 / 8
#: The peak of an input with values of -1e9 and below. They may be junk, such as the logarithm of
#: zero. Once such a call has passed they are taken for a mask's, and left out of that input's peak.
MASK_PEAK = -MASKED

#: The magnitudes between which float16 has room to spare. Under the first, small values are lost,
#: and past the second, a sum of other values of the same size can overflow.
_LEAST_ROOMY, _MOST_ROOMY = 2.0**-10, 2.0**12
#: How many marginal passes make a power of two trusted.
_MARGINAL_PASSES = 8
#: Floats this many powers of two below the smallest that passed are still in range.
_BELOW = 6
#: Junk must not grow the sets of signatures for ever. One that is dropped is compared again.
_MOST_SIGNATURES = 256


def signature_of(peaks: Sequence[float]) -> Signature:
    """Reduce a call's input `peaks` to a key that calls of similar magnitudes share.

    The key has a pair for each input that is not all zeros: the input's index, and the exponent of
    its peak in base 2. A peak that is NaN or infinite has "nan" or "inf" in place of the exponent.
    A negative peak marks an input whose values all lie close together, and has a text such as
    "narrow 5".
    """
    return frozenset((at, _power_of(peak)) for at, peak in enumerate(peaks) if peak)


def _power_of(peak: float) -> int | str:
    """The base-2 exponent of an input's peak, or a text for a special peak.

    NaN gives "nan", and infinity gives "inf". By convention, a peak is negated if the input's
    values all lie so close together that float16 would lose their differences. Such a peak gives a
    text with its exponent, such as "narrow 5".
    """
    if not math.isfinite(peak):
        return str(peak)
    power = math.frexp(peak)[1]
    return power if peak > 0 else f"narrow {power}"


def is_finite(peaks: Sequence[float]) -> bool:
    return all(map(math.isfinite, peaks))


class Ranges:
    """A record of the input peaks at which a model has agreed with the CPU, and disagreed.

    For each input it keeps a range of peaks that are trusted, which grows as calls agree. It also
    keeps the powers of two of the peaks at which calls disagreed. It starts empty, and is made from
    `is_float`, which says for each input whether it holds floats. Only floats can be too small, so
    only their ranges have a lower limit.
    """

    def __init__(self, is_float: Sequence[bool]) -> None:
        self._is_float = is_float
        #: The signatures that get the CPU's answer. True marks one that may yet be cleared,
        #: since only an output that rounding can tip was different.
        self.failed: dict[Signature, bool] = {}
        self._forget_passes()

    def _forget_passes(self) -> None:
        self.has_passed = False
        self._powers: dict[int, tuple[int, int]] = {}  # the range's two ends, by input
        self._limits = [(math.inf, 0.0)] * len(self._is_float)
        #: The count of marginal passes: of single inputs, and of whole calls with NaN or infinity.
        self._passes: dict[Signature, int] = {}
        self._has_passed_zeros = False
        #: For each input, the peak that a mask's values count as.
        self.mask_peaks = [MASK_PEAK if is_float else 0.0 for is_float in self._is_float]

    @property
    def is_empty(self) -> bool:
        """Whether no call with ordinary inputs has agreed with the CPU yet.

        A call whose inputs were all zeros, as in a warm-up, does not count. Nor does one with NaN
        or infinity.
        """
        powers = (power for one in self._passes for _, power in one if len(one) == 1)
        return not self._powers and all(power in ("nan", "inf") for power in powers)

    def covers(self, peaks: Sequence[float]) -> bool:
        """Whether earlier calls have shown that the backend is right at input peaks like `peaks`.

        Only calls that agreed with the CPU are considered. So the result can be True even if
        another call with such peaks disagreed. Use `failure` to find that out.
        """
        is_covered = self._has_passed_zeros
        for at, (least, end) in enumerate(self._limits):
            if peak := peaks[at]:
                if not least <= peak < end:
                    return all(map(self._is_trusted, self._outside(peaks)))
                is_covered = True
        return is_covered

    def _outside(self, peaks: Sequence[float]) -> list[Signature]:
        """Give a key for each of a call's input `peaks` that is outside its input's trusted range.

        The trusted range holds the peaks that are known to agree with the CPU. Outside it, calls
        that agree are counted under these keys, until there are enough to trust such peaks too. A
        key holds the input's index and its peak's power of two. A call with NaN or infinity gets a
        single key, which covers all its inputs.
        """
        if not is_finite(peaks):  # NaN spreads, and hides what the other values would have shown
            return [signature_of(peaks)]
        return [
            frozenset({(at, _power_of(peak))})
            for at, (peak, (least, end)) in enumerate(zip(peaks, self._limits, strict=True))
            if peak and not least <= peak < end
        ]

    def _is_trusted(self, signature: Signature) -> bool:
        return self._passes.get(signature, 0) >= _MARGINAL_PASSES

    def failure(self, peaks: Sequence[float]) -> Signature | None:
        """Find an earlier call that disagreed with the CPU at input peaks like `peaks`.

        Returns that failure's key in `failed`, or None if there is none. A call is like a failure
        if each input that was blamed for it has a peak with the same power of two. A call whose
        inputs are all zeros is only like another such call, whose key is the empty set, so compare
        the result with None.
        """
        signature = signature_of(peaks)
        if not signature:
            return signature if signature in self.failed else None
        return next((one for one in self.failed if one and one <= signature), None)

    def note_pass(self, peaks: Sequence[float], result: float = 1.0) -> None:
        """Record that a call with these input `peaks` agreed with the CPU.

        `result` is the peak of its float outputs. A float input's trusted range grows if its peak
        and `result` were both well inside float16's range, and any other input's grows whatever
        they were. No range grows for a call with NaN or infinity. A peak that stays outside its
        range is only counted, and is trusted after eight such passes. An earlier failure at such
        peaks is forgotten.
        """
        self.failed.pop(self.failure(peaks), None)  # type: ignore[arg-type]
        if is_finite(peaks):
            self.has_passed = True
            self._has_passed_zeros |= not any(peaks)
            for at, peak in enumerate(peaks):
                if peak == MASK_PEAK and self._is_float[at]:
                    self.mask_peaks[at] = 0.0
                elif peak:
                    self._grow(at, peak, result)
        for signature in self._marginal(peaks):
            _add(self._passes, signature, self._passes.get(signature, 0) + 1)

    def note_checked(self, peaks: Sequence[float]) -> None:
        """Record that a call with these input `peaks` passed the child process's accuracy check.

        That check also sees the tensors inside the model, so such peaks are trusted at once, even
        near the limits of float16.
        """
        self.note_pass(peaks)
        for signature in self._marginal(peaks):
            self._passes[signature] = _MARGINAL_PASSES

    def _marginal(self, peaks: Sequence[float]) -> list[Signature]:
        """List the counters to raise after a call with these input `peaks` agreed with the CPU.

        It gives a counter's key for each input whose peak is outside the trusted range so far. Such
        a peak is trusted once its counter shows several calls that agreed. An input that holds an
        attention mask's very negative values gets no key, since those values hide its real peak. A
        call with NaN or infinity gets a single key, which covers all its inputs.
        """
        if is_finite(peaks):
            peaks = [0.0 if peak == MASK_PEAK else peak for peak in peaks]
        return self._outside(peaks)

    def _grow(self, at: int, peak: float, result: float) -> None:
        """Widen the trusted range of input number `at`, to hold a `peak` that agreed with the CPU.

        `result` is the peak of that call's outputs, and matters only for a float input. Its range
        does not grow unless both peaks are from 2**-10 to below 2**12, where float16 has room to
        spare. It then also takes in peaks up to six powers of two smaller.
        """
        least = most = math.frexp(peak)[1]
        if self._is_float[at]:
            if not (min(peak, result) >= _LEAST_ROOMY and max(peak, result) < _MOST_ROOMY):
                return
            least -= min(_BELOW, math.frexp(min(peak, result) / _LEAST_ROOMY)[1])
        before = self._powers.get(at, (least, most))
        self._set(at, min(least, before[0]), max(most, before[1]))

    def note_failure(self, peaks: Sequence[float], *, undecided: bool) -> None:
        """Record that a call with these input `peaks` disagreed with the CPU.

        The failure is blamed on the inputs whose peaks were outside the range known to agree. If
        every peak was inside, that range cannot be trusted, and all earlier agreements are
        forgotten.

        `undecided` is True if the only outputs that differed are ones that a rounding error can
        flip, such as the index of a maximum. The backend may then turn out not to be at fault.
        """
        signature = signature_of(peaks)
        outside = frozenset(
            (at, power)
            for at, power in signature
            if not self._limits[at][0] <= peaks[at] < self._limits[at][1]
            and not self._is_trusted(frozenset({(at, power)}))
        )
        if signature and not outside:
            self._forget_passes()
        if len(self.failed) >= _MOST_SIGNATURES:  # the one that goes may lie between two passes
            self._forget_passes()
        _add(self.failed, outside or signature, undecided)

    def _set(self, at: int, least: int, most: int) -> None:
        """Set the range of peaks at which input number `at` is trusted to agree with the CPU.

        It runs from 2**least up to 2**most. For an input that does not hold floats, it starts at 0.
        """
        self._powers[at] = least, most
        lowest = math.ldexp(1, least) if self._is_float[at] else 0.0
        self._limits[at] = lowest, math.ldexp(1, most) if most < 1024 else math.inf

    def to_json(self) -> dict[str, Any]:
        return {
            "has_passed": self.has_passed,
            "powers": [[at, *powers] for at, powers in self._powers.items()],
            "zeros": self._has_passed_zeros,
            "masks": [
                at for at, peak in enumerate(self.mask_peaks) if self._is_float[at] and not peak
            ],
            "passes": [[sorted(one), count] for one, count in self._passes.items()],
            "failed": [[sorted(one), undecided] for one, undecided in self.failed.items()],
        }

    @classmethod
    def from_json(cls, saved: Any, is_float: Sequence[bool]) -> "Ranges":
        ranges = cls(is_float)
        ranges.has_passed = saved["has_passed"]
        for at, least, most in saved["powers"]:
            ranges._set(at, least, most)
        ranges._has_passed_zeros = saved["zeros"]
        for at in saved["masks"]:
            ranges.mask_peaks[at] = 0.0
        ranges._passes = {frozenset(map(tuple, one)): int(its) for one, its in saved["passes"]}
        ranges.failed = {frozenset(map(tuple, one)): its for one, its in saved["failed"]}
        return ranges


def _add(kept: dict[Signature, Any], signature: Signature, value: object) -> None:
    """Store `value` under the key `signature` in the dict `kept`, which holds 256 items at most.

    Past that, its oldest item is dropped.
    """
    kept[signature] = value
    if len(kept) > _MOST_SIGNATURES:
        del kept[next(iter(kept))]
