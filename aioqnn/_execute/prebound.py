"""Inputs that are bound once, for a call that is repeated with the same arrays."""

from collections.abc import Sequence

from .._model.arrays import Array
from .attempts import Step
from .fast_path import Bound


class PreboundInputs(dict[str, Array]):
    """The inputs of a call that is repeated with the same arrays, such as a language model's step.

    Their owner rewrites the arrays in place between calls, and passes ``raw=True``. Only the first
    call checks them. The output buffers are reused too, so each call may write over the last one's
    outputs.
    """

    bound: Bound | None = None
    steps: Sequence[Step] = ()  # the graphs and their arrays, for a model of parts

    def keep(self, bound: Bound, outputs: int) -> Bound:
        """Remember a call's checked arrays for later calls, unless an input had to be copied.

        `outputs` is how many of the arrays in `bound` are outputs. `bound` is returned either way.
        """
        if set(map(id, bound.arrays[:-outputs])) <= set(map(id, self.values())):
            self.bound = bound
        return bound
