"""Output arrays that a failed call does not have to wait for."""

from .._model.arrays import Array


class DisposableOut(dict[str, Array]):
    """A call's `out` arrays by name, which their owner throws away if the call fails.

    A cancelled call with an ordinary `out` resumes only once the device has stopped writing to it.
    With this one it resumes at once, and the queue keeps the arrays alive until the device is done.
    """
