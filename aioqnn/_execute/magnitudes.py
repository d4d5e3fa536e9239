"""Measures the peaks of a call's large inputs while the device works on the call."""

import math
from collections.abc import Callable, Iterator, Mapping

import anyio.lowlevel
import numpy as np

from .._dispatch.call import Call
from .._model.arrays import Array

#: Measuring fewer elements takes less time than arranging to do it later.
SMALL = 20_000
#: Measuring more than this in one go could block the loop for half a millisecond.
_SLICE = 400_000


class Scan:
    """Measures the peaks of a call's large `arrays`, a slice at each turn of the event loop.

        scan = Scan(call, magnitude, arrays)
        try:
            result = await runner.run(call, arrays, ...)
            peaks = await scan.finish()
        finally:
            scan.close()

    The first slice is measured once the caller has suspended, which is when its job is with the
    device. `magnitude(values, mask_peak)` gives the peak of one slice. `mask_peaks` has, by array
    name, the peak to report for the huge negative values of an attention mask, which are otherwise
    left out.
    """

    def __init__(
        self,
        call: Call,
        magnitude: Callable[[Array, float], float],
        arrays: Mapping[str, Array],
        mask_peaks: Mapping[str, float] | None = None,
    ) -> None:
        self._call, self._magnitude, self._mask_peaks = call, magnitude, mask_peaks or {}
        self._found = dict.fromkeys(arrays, 0.0)
        self._left: Iterator[tuple[str, Array]] | None = _slices(dict(arrays))
        self._error: Exception | None = None
        call.loop.call_soon(self._take_turn)

    def _take_turn(self) -> None:
        if self._step():
            self._call.loop.call_soon(self._take_turn)

    def _step(self) -> bool:
        """Measure the arrays' next slice. Returns False if none was left, or if that failed."""
        try:
            if self._left is None or (following := next(self._left, None)) is None:
                self._left = None
                return False
            name, values = following
            found = self._magnitude(values, self._mask_peaks.get(name, 0.0))
        except Exception as error:  # the call must raise it, not the loop
            self._left, self._error = None, error
            return False
        self._found[name] = _joined(self._found[name], found)
        return True

    async def finish(self) -> dict[str, float]:
        """Measure whatever is left, and return each array's peak by name.

        Nothing is left unless the device was quicker than the scan.
        """
        while self._step():
            self._call.check()
            await anyio.lowlevel.checkpoint()
        if self._error is not None:
            raise self._error
        return self._found

    def close(self) -> None:
        """Stop reading the arrays, since the call is over and its caller may now change them."""
        self._left = None


def _joined(first: float, second: float) -> float:
    """Combine the peaks of two slices of an array into the peak of both.

    The result has the larger magnitude, or is NaN if either peak is. The sign is a flag: a negative
    peak means that the slice's nonzero values all lie close to its peak. The result keeps that flag
    only if neither peak is positive.
    """
    if math.isnan(first + second):
        return math.nan
    return max(abs(first), abs(second)) if max(first, second) > 0 else min(first, second)


def _slices(arrays: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    for name, array in arrays.items():
        flags = ("external_loop", "buffered", "zerosize_ok", "refs_ok")
        for values in np.nditer(array, flags, buffersize=_SLICE):  # type: ignore[arg-type]
            yield name, values  # type: ignore[misc]
