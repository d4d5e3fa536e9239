"""Inputs that are bound once, for a call that is repeated with the same arrays."""

from collections.abc import Sequence

from .._model.arrays import Array
from .attempts import Step
from .fast_path import Bound


class PreboundInputs(dict[str, Array]):
    """A dict of inputs for a call that is repeated with the same arrays, as a language model's is.

    Their owner rewrites the arrays in place between calls, and passes ``raw=True``, so the arrays
    are in the device's own dtypes. Only the first call checks them, and keeps them in `bound` with
    the output buffers. Those are reused too, so each call may write over the last one's outputs. If
    an input has to be copied for the device, nothing is kept and every call checks them. For a
    model of several parts, `steps` keeps each graph with its arrays.
    """

    bound: Bound | None = None
    steps: Sequence[Step] = ()

    def keep(self, bound: Bound, outputs: int) -> Bound:
        """Remember a call's checked arrays for later calls, unless an input had to be copied.

        `outputs` is how many of the arrays in `bound` are outputs. `bound` is returned either way.
        """
        if set(map(id, bound.arrays[:-outputs])) <= set(map(id, self.values())):
            self.bound = bound
        return bound
