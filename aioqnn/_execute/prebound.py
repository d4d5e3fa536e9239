"""Inputs that are bound once, for a call that is repeated with the same arrays."""

from collections.abc import Sequence

from .arrays import Array
from .attempts import Step
from .fast_path import Bound


class PreboundInputs(dict[str, Array]):
    """The inputs of a raw call to one graph, which their owner rewrites in place between calls.

    Nothing is checked after the first call. Each call may write over the outputs of the last.
    """

    bound: Bound | None = None
    steps: Sequence[Step] = ()  # the graphs and their arrays, for a model of parts

    def keep(self, bound: Bound, outputs: int) -> Bound:
        """Remember a binding for later calls, unless an input was converted into a copy.

        `outputs` is how many of its arrays are outputs. The binding is returned either way.
        """
        if set(map(id, bound.arrays[:-outputs])) <= set(map(id, self.values())):
            self.bound = bound
        return bound
