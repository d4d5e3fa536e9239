"""The first step of a child process that works on plain ONNX."""

from .._compiler.provider.compile import load_provider
from ..errors import UnsupportedError


def import_compiler(label: str) -> None:
    """Only the child imports ONNX's packages."""
    load_provider(label)
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise UnsupportedError(
            f"{label} has to be compiled, which takes `pip install onnx` "
            f"(aioqnn's qnn extra): {error}."
        ) from None
