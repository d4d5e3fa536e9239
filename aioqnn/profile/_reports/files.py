"""Profiles on disk."""

import codecs
import os
import re
from pathlib import Path

from ..._atomic import replacing
from ...errors import InputError
from .._profile import Profile
from . import ort_csv as _csv
from . import saved as _json

MAX_BYTES = 256 * 2**20
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def load(path: Path) -> Profile:
    with path.open("rb") as file:
        too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
        content = b"" if too_large else file.read(MAX_BYTES + 1)  # a pipe has no size
    try:
        if too_large or len(content) > MAX_BYTES:
            raise InputError(f"it is larger than {MAX_BYTES >> 20} MiB. Capture fewer runs.")
        return parse(content, path.stem)
    except InputError as error:
        raise InputError(f"Cannot read a profile from {path}: {error}") from None


def parse(content: bytes, name: str) -> Profile:
    if content.startswith(_SPREADSHEETS):
        raise InputError("it is a spreadsheet's own file, or a ZIP. Save it as CSV.")
    text = decode(content)
    if not text.strip():
        raise InputError("it is empty.")
    if text.lstrip().startswith(("{", "[")):
        parts = _json.loads(text)
    else:
        calls, names = _csv.read(text)
        parts = [
            Profile._from_rows(rows, names=names, model=name, operation=operation)
            for operation, rows in calls
        ]
    return parts[0] if len(parts) == 1 else Profile.aggregate(parts)


def decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")  # what Excel writes for "CSV"


def holds_profile(path: Path) -> bool:
    """Whether a file is meant as a profile rather than a model, by its name or its start."""
    if path.suffix.lower() in (".csv", ".tsv", ".json", ".xlsx", ".xls", ".ods"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = decode(file.read(1024)).lower()
    return "unit of measurement" in start or f'"{_json.FORMAT}"' in start


def write(path: Path, text: str) -> None:
    """Replace the file in one step, so that a failure leaves an earlier baseline whole."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_bytes(text.encode())
        return
    try:
        with replacing(path.resolve()) as file:
            file.write(text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def save_objects(profile: Profile, folder: Path) -> list[Path]:
    saved: list[Path] = []
    for row in (row for part in profile._parts for row in part._rows):
        if row.data is None:
            continue
        folder.mkdir(parents=True, exist_ok=True)
        # The name comes from a backend or a file: keep it inside the folder, and harmless.
        base = re.split(r"[/\\]", row.file_name or "")[-1][-100:]
        name = re.sub(r"[^\w.-]", "_", base, flags=re.ASCII).strip(".") or "object.bin"
        number = len(saved)
        while (path := folder / f"{number}-{name}").exists():
            number += 1
        with path.open("xb") as file:
            file.write(row.data)
        saved.append(path)
    return saved
