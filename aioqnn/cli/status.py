"""The exit statuses, which scripts may rely on."""

from enum import IntEnum

from aioqnn import errors


class Status(IntEnum):
    OK = 0
    FINDING = 1  # the command did its work, and a check or comparison came out badly
    BAD_INPUT = 2  # an option, array or file other than the model
    BAD_MODEL = 3
    UNAVAILABLE = 4  # a library, extra or feature is missing
    FAILED = 5  # the backend failed or ran out of time
    INTERRUPTED = 130
    TERMINATED = 143


def status_of(error: Exception) -> Status:
    match error:
        case errors.ModelError() | errors.GraphError():
            return Status.BAD_MODEL
        case errors.BackendNotFoundError() | errors.UnsupportedError() | ImportError():
            return Status.UNAVAILABLE
        case errors.InputError():
            return Status.BAD_INPUT
        case errors.QnnError():  # before OSError, which a TimedOutError also is
            return Status.FAILED
        case OSError():
            return Status.BAD_INPUT
    return Status.FAILED
