"""The errors that aioqnn raises."""

from collections.abc import Sequence


class QnnError(Exception):
    """The base of every aioqnn error.

    ``code`` is QNN's status code, or ``None`` when aioqnn itself found the problem.
    ``log`` holds the lines that the backend logged around the failed call.
    """

    def __init__(self, message: str, *, code: int | None = None, log: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.code = code
        self.log = tuple(log)

    def __str__(self) -> str:
        message = str(self.args[0])
        if not self.log:
            return message
        return "\n  ".join((f"{message}\nThe backend logged:", *self.log))


class BackendNotFoundError(QnnError):
    """A QNN library is missing, cannot be loaded, or cannot reach its device."""


class ModelError(QnnError):
    """A model cannot be read, compiled or loaded."""


class DeviceFullError(ModelError):
    """The NPU has no room for a model.

    It is a `ModelError` because the load fails, although the file may be sound. Close other models,
    and load it again. If it was alone on the NPU, it is too large.
    """


class InputError(QnnError, ValueError):
    """An array, name or option is not what the call needs."""


class GraphError(QnnError):
    """A graph that is being composed is not valid."""


class ExecutionError(QnnError):
    """The backend failed to run a graph."""


class UnsupportedError(QnnError):
    """The backend does not offer a feature."""


class AbortedError(QnnError):
    """The call's `CancelToken` was cancelled."""


class TimedOutError(QnnError, TimeoutError):
    """The call's ``timeout``, or its token's, ran out.

    ``blocked_by`` names the models that held the device while the call waited, or shared the
    device with it, longest first. The call's own model is among them if other calls to it did.
    """

    blocked_by: tuple[str, ...] = ()


class DeviceLostError(QnnError):
    """The NPU restarted and the context could not be brought back."""


class ClosedError(QnnError):
    """The object is closed, or cannot be used from this process or event loop."""


class AccuracyWarning(RuntimeWarning):
    """Warns that a model runs although its results could not be compared with the CPU's.

    It is also given when the option `precision` asks for float32 on a chip that computes in
    float16.
    """
