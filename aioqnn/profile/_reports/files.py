"""Reads profiles from JSON and CSV files, and writes reports and binary objects to files."""

import math
import os
import re
from pathlib import Path

from ..._atomic import replacing
from ..._words import quoted
from ...errors import InputError
from .._data import CallRows, ProfileData
from . import csv_rows, ort_csv, saved, viewer_csv

MAX_BYTES = 256 * 2**20
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def load(path: Path, graph: str | None = None) -> list[CallRows]:
    with path.open("rb") as file:
        too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
        content = b"" if too_large else file.read(MAX_BYTES + 1)  # a pipe has no size
    try:
        if too_large or len(content) > MAX_BYTES:
            raise InputError(f"it is larger than {MAX_BYTES >> 20} MiB. Capture fewer runs.")
        return _of_one_graph(parse(content, path.stem), graph)
    except InputError as error:
        raise InputError(f"Cannot read a profile from {path}: {error}") from None


def _of_one_graph(calls: list[CallRows], graph: str | None) -> list[CallRows]:
    runs = (call for call in calls if call.labels["operation"] == "execute")
    graphs = sorted({str(name) for run in runs if (name := run.labels.get("graph"))})
    if graphs and graph not in graphs and (graph is not None or len(graphs) > 1):
        raise InputError(
            f"it has runs of {quoted(graphs)}. Choose one with --graph, or with graph= in Python."
        )
    if len(graphs) < 2:
        return calls
    return [call for call in calls if call.labels.get("graph") in (None, graph)]


def parse(content: bytes, name: str) -> list[CallRows]:
    if content.startswith(_SPREADSHEETS):
        raise InputError("it is a spreadsheet's own file, or a ZIP. Save it as CSV.")
    text = decode(content)
    if text is None:
        raise InputError("it is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if not text.strip():
        raise InputError("it is empty.")
    if text.lstrip().startswith(("{", "[")):
        return saved.loads(text)
    lines = list(csv_rows.lines_in(text))
    if viewer_csv.is_viewer_csv(lines):
        return viewer_csv.read(lines, name)
    calls, names = ort_csv.read(lines)
    return [CallRows(rows, {"model": name, "operation": kind}, names) for kind, rows in calls]


def decode(content: bytes) -> str | None:
    """Decode a file's bytes as UTF-8, UTF-16 or Windows-1252, or return None if none fits.

    Those are the encodings that editors and spreadsheets save.
    """
    from charset_normalizer import from_bytes

    # Names and figures are not prose, and can look odd in any encoding. A sample of one character
    # keeps that from counting, so valid UTF-8 is always read as UTF-8.
    found = from_bytes(content, steps=1, chunk_size=1, cp_isolation=_ENCODINGS, threshold=math.inf)
    return str(found.best()) if found else None


def holds_profile(path: Path) -> bool:
    """Whether a file is a profile rather than a model, judged by its suffix or its first bytes."""
    if path.suffix.lower() in (".csv", ".tsv", ".json", ".xlsx", ".xls", ".ods"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024).replace(b"\0", b"").lower()  # the marks are ASCII, or UTF-16
    return b"unit of measurement" in start or f'"{saved.FORMAT}"'.encode() in start


def write(path: Path, text: str) -> None:
    """Write `text` to `path` as UTF-8.

    An ordinary file is replaced atomically, so a failure leaves its earlier content whole. A device
    or a pipe, such as /dev/stdout, is written to directly.
    """
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_bytes(text.encode())
        return
    try:
        with replacing(path.resolve()) as file:
            file.write(text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def save_objects(profile: ProfileData, folder: Path) -> list[Path]:
    paths: list[Path] = []
    for row in (row for call in profile._calls for row in call._rows):
        if row.data is None:
            continue
        folder.mkdir(parents=True, exist_ok=True)
        # The name comes from a backend or a file: keep it inside the folder, and harmless.
        base = re.split(r"[/\\]", row.file_name or "")[-1][-100:]
        name = re.sub(r"[^\w.-]", "_", base, flags=re.ASCII).strip(".") or "object.bin"
        number = len(paths)
        while (path := folder / f"{number}-{name}").exists():
            number += 1
        with path.open("xb") as file:
            file.write(row.data)
        paths.append(path)
    return paths
