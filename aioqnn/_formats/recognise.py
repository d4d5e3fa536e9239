"""Identifies a model's format from its content, and explains files that are not models."""

import re
import struct
from collections.abc import Iterable
from typing import Literal, TypeAlias

from .._model.source import point_at_models
from .._words import DOWNLOAD_AGAIN, listed
from ..errors import ModelError

#: The formats that a child process can compile.
UncompiledFormat: TypeAlias = Literal["ONNX", "DLC", "model library"]
Format: TypeAlias = Literal["context binary", "manifest", UncompiledFormat]

_ZIP = b"PK\x03\x04", b"PK\x05\x06"
_MANIFEST = rb'(\xef\xbb\xbf)?\s*\{\s*"format"\s*:\s*"aioqnn compiled model"'
_TO_ONNX = "Export the model to ONNX, and load that."
_UNPACK = "Unpack it, and load the model file in it."

# Each row has how a file starts, what it is, and the remedy. `_STAND_INS` are what a failed
# download leaves in place of the model.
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
    (
        rb"\x00\x05\x16\x07",
        "the notes that macOS keeps about another file (AppleDouble)",
        'Give the file whose name lacks the "._".',
    ),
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
    """Identify a model's format from `view`, the bytes of its file.

    Returns "context binary", "ONNX", "DLC", "model library" (a shared library built with Qualcomm's
    converter) or "manifest" (the index of a folder that ``aioqnn compile`` wrote). It goes by the
    first bytes, or by a ZIP's list of files, so a damaged model may pass, and any Linux or Windows
    executable counts as a model library. A file of none of these formats raises `ModelError`, which
    says what the file is and calls it `label`. `wanted_soc` is the backend's chip, if that is
    known. It is only named in the error about a file that packs binaries for several chips.
    """
    head = bytes(view[:512])
    if not head:
        raise ModelError(f"{label} is empty. {DOWNLOAD_AGAIN}")
    # Every context binary seen starts with a small version, in big-endian words.
    if len(head) >= 8 and head[:3] == head[4:7] == b"\0\0\0" and head[3]:
        return "context binary"
    _refuse_qualcomms_others(view, label)
    if head.startswith((b"\x7fELF", b"MZ")):
        return "model library"
    if head.startswith(_ZIP):
        return _recognise_zip(view, label, wanted_soc)
    if re.match(_MANIFEST, head):
        return "manifest"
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
    """Raise `ModelError` if a weights file is really a Git LFS pointer or a web page.

    A failed download leaves those. `view` has the file's bytes, and `label` names it in the error.
    Other formats are not looked for, since raw weights may start with any bytes.
    """
    _refuse(_STAND_INS, bytes(view[:512]), label)


def _refuse(kinds: Iterable[tuple[bytes, str, str]], head: bytes, label: str) -> None:
    """Raise `ModelError` if `head`, the first bytes of the file `label`, matches one of `kinds`.

    Each kind is a regex, a phrase that says what such a file is, and a remedy.
    """
    for pattern, what, remedy in kinds:
        if re.match(pattern, head):
            raise ModelError(f"{label} is {what}. {remedy}")


def _refuse_qualcomms_others(view: memoryview, label: str) -> None:
    """Raise `ModelError` if a file is one from Qualcomm's tools that is easily taken for a model.

    Those are a converter's archive of weights, and a binary profiling log. `view` has the file's
    bytes, and `label` names it in the error. A log is recognised by two size-prefixed records at
    its start, or by one if `label` ends in ".log".
    """
    head = bytes(view[:2048])  # a tar file's first name may come after a header of its own
    if head[257:262] == b"ustar" and re.search(rb"\.raw[\0\n]", head):
        raise ModelError(
            f"{label} is a converter's weights archive, which holds no graph. Build it and its "
            ".cpp file into a model library with qnn-model-lib-generator, or load the ONNX model "
            "that it was converted from."
        )
    if _sized_records(view) >= (1 if label.endswith(".log") else 2):
        raise ModelError(
            f"{label} is a binary profiling log, not a model. Turn it into CSV with the SDK's "
            "qnn-profile-viewer, and give that to `aioqnn profile`."
        )


def _sized_records(view: memoryview) -> int:
    """Count the consecutive size-prefixed FlatBuffers at the start of a file's bytes, `view`.

    The count stops at two. Qualcomm's binary profiling logs are a series of such records, so this
    is how they are recognised.
    """
    count = start = 0
    while count < 2 and start + 12 <= len(view):
        size, root = struct.unpack_from("<II", view, start)
        if size % 4 or root % 4 or not 8 <= root <= min(64, size) or start + 4 + size > len(view):
            break
        count, start = count + 1, start + 4 + size
    return count


def is_an_archive(view: memoryview, label: str) -> bool:
    """Whether a file is an ordinary ZIP archive, and not a DLC or PyTorch file, which are ZIPs too.

    `label` names the file in the error for a damaged ZIP.
    """
    if bytes(view[:4]) not in _ZIP:
        return False
    from . import zips

    with zips.opened(view, label) as archive:
        return not any(_is_of_a_dlc(name) or _is_of_pytorch(name) for name in archive.namelist())


def _is_of_a_dlc(name: str) -> bool:
    return name.startswith("dlc.metadata")


def _is_of_pytorch(name: str) -> bool:
    return name.endswith(("data.pkl", "archive_format"))


def _recognise_zip(view: memoryview, label: str, wanted_soc: str | None) -> Format:
    """Return "DLC" for a DLC file that QNN can read, and raise `ModelError` for any other ZIP.

    The error calls the file `label`. If the file packs binaries for several chips, the error names
    the backend's own, `wanted_soc`.
    """
    from . import zips

    with zips.opened(view, label) as archive:
        names, metadata = [zips.name_of(one) for one in archive.infolist()], b""
        if (
            "dlc.metadata" in names
            and archive.getinfo("dlc.metadata").compress_type in zips.METHODS
        ):
            with archive.open("dlc.metadata") as file:
                metadata = file.read(1 << 16)
    if old := re.search(rb"(?m)^converter-version=(1\.[\d.]{1,20})", metadata):
        raise ModelError(
            f"{label} is a DLC file from SNPE {old[1].decode()}, and QNN reads only those from "
            "version 2 on. Load the original model as ONNX, or convert it again with a QAIRT SDK."
        )
    if any(map(_is_of_a_dlc, names)):
        chips = sorted({name.split(".")[2].upper() for name in names if "htp.cache." in name})
        if "model" in names or not chips:
            return "DLC"
        ours = f"this backend is for {wanted_soc}" if wanted_soc else "QNN loads one SoC's"
        raise ModelError(
            f"{label} packs context binaries for several SoCs ({listed(chips)}), and {ours} "
            "alone. Get the binary for your SoC by itself, or compile the model with soc=."
        )
    if any(map(_is_of_pytorch, names)):
        raise ModelError(f"{label} is a PyTorch file. {_TO_ONNX}")
    raise ModelError(f"{label} is a ZIP archive: unpack it first. {point_at_models(names)}")
