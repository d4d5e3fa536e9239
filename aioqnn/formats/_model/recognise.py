"""Tells from its content what a file is, and what to do with one that is not a model."""

import io
import re
from collections.abc import Iterable
from typing import Literal, TypeAlias

from ..._words import DOWNLOAD_AGAIN, listed
from ...errors import ModelError
from .source import point_at_models

Format: TypeAlias = Literal["context binary", "ONNX", "DLC", "model library"]

#: The most that is read of a ZIP's directory: about 40,000 files.
MAX_ZIP_DIRECTORY = 4 << 20

_TO_ONNX = "Export the model to ONNX, and load that."
_UNPACK = "Unpack it, and load the model file in it."

# How a file starts, what it is, and the remedy. The first are what a download gives instead.
_STAND_INS = (
    (
        rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)",
        "a Git LFS pointer, not the model that it stands for",
        "Run `git lfs pull`, or download the file itself.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|meta|script|\?xml)",
        "a web page (HTML or XML), so the download gave a page instead of the model",
        "Download it again by its direct link (on Hugging Face /resolve/, not /blob/), signed in "
        "if the site asks for that.",
    ),
)
_OTHERS = (
    *_STAND_INS,
    (rb"(?s).{4}TFL3", "a TFLite (LiteRT) model", _TO_ONNX),
    (rb"(?s).{4}ET\d\d", "an ExecuTorch program", _TO_ONNX),
    (rb"(?s).{4}ORTM", "in ONNX Runtime's own .ort format", "Load the ONNX file it was made from."),
    (rb'(?s).{4}\0{4}\{"', "a safetensors file, which holds weights but no graph", _TO_ONNX),
    (rb"\x80[\x02-\x05]", "a PyTorch checkpoint or another pickle", _TO_ONNX),
    (rb"GGUF", "a GGUF model", _TO_ONNX),
    (rb"\x89HDF", "an HDF5 (Keras) file", _TO_ONNX),
    (rb"\x93NUMPY", "a NumPy array", "Give the model's file instead."),
    (rb"(?s)\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|.{257}ustar", "an archive", _UNPACK),
    (
        rb'(\xef\xbb\xbf)?\s*\{\s*"',
        "JSON text: a configuration, or a server's error",
        "Give the model's file instead, or download it again.",
    ),
    (rb"\0+\Z", "filled with zeros, as an unfinished download leaves a file", DOWNLOAD_AGAIN),
)


def recognise(view: memoryview, label: str, wanted_soc: str | None = None) -> Format:
    """The format of a model. Anything else raises an error that says what it is."""
    head = bytes(view[:512])
    if not head:
        raise ModelError(f"{label} is empty. {DOWNLOAD_AGAIN}")
    # Every context binary seen starts with a small version, in big-endian words.
    if len(head) >= 8 and head[:3] == head[4:7] == b"\0\0\0" and head[3]:
        return "context binary"
    if head.startswith((b"\x7fELF", b"MZ")):
        return "model library"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _recognise_zip(view, label, wanted_soc)
    _refuse(_OTHERS, head, label)
    if re.fullmatch(rb"[ -~\s]+", head):
        raise ModelError(
            f"{label} is text, such as a server's error, and starts with {head[:80].decode()!r}. "
            "Give the model's binary file instead, or download it again."
        )
    if head[0] == 0x08:  # ir_version: it is required, and protobuf writes fields in order
        return "ONNX"
    raise ModelError(
        f"{label} is not a model that aioqnn knows: it starts with {head[:24]!r}. "
        "Give a QNN context binary, an ONNX model, a DLC file or a model library."
    )


def check_not_a_stand_in(view: memoryview, label: str) -> None:
    """For a file of bare numbers, which might start like any other format."""
    _refuse(_STAND_INS, bytes(view[:512]), label)


def _refuse(kinds: Iterable[tuple[bytes, str, str]], head: bytes, label: str) -> None:
    for pattern, what, remedy in kinds:
        if re.match(pattern, head):
            raise ModelError(f"{label} is {what}. {remedy}")


def _recognise_zip(view: memoryview, label: str, wanted_soc: str | None) -> Format:
    names = _zip_names(view, label)
    if any(name.startswith("dlc.metadata") for name in names):
        chips = sorted({name.split(".")[2].upper() for name in names if "htp.cache." in name})
        if "model" in names or not chips:
            return "DLC"
        ours = f"this backend is for {wanted_soc}" if wanted_soc else "QNN loads one SoC's"
        raise ModelError(
            f"{label} packs context binaries for several SoCs ({listed(chips)}), and {ours} "
            "alone. Get the binary for your SoC by itself, or compile the model with soc=."
        )
    if any(name.endswith(("data.pkl", "archive_format")) for name in names):
        raise ModelError(f"{label} is a PyTorch file. {_TO_ONNX}")
    raise ModelError(f"{label} is a ZIP archive: unpack it first. {point_at_models(names)}")


def _zip_names(view: memoryview, label: str) -> list[str]:
    import struct
    import zipfile

    # The directory is at the end, and zipfile lists an archive whose start it cannot see.
    seen = min(len(view), MAX_ZIP_DIRECTORY)
    try:
        with zipfile.ZipFile(_Tail(view, seen)) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, struct.error, ValueError, NotImplementedError, OverflowError):
        raise ModelError(
            f"{label} is a ZIP archive or DLC file that is truncated or damaged, or whose list of "
            f"files is over the limit of {MAX_ZIP_DIRECTORY >> 20} MB. {DOWNLOAD_AGAIN}"
        ) from None


class _Tail(io.BytesIO):
    """A file of which only the end can be read, at its true offsets."""

    def __init__(self, view: memoryview, size: int) -> None:
        super().__init__(view[len(view) - size :])
        self._skipped = len(view) - size

    def tell(self) -> int:
        return super().tell() + self._skipped

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        super().seek(offset - self._skipped if whence == io.SEEK_SET else offset, whence)
        return self.tell()
