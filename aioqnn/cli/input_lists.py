"""Reading the input lists of Qualcomm's ``qnn-net-run``, which have one line for each call.

A list holds comments, lines that choose outputs, and lines that name each input's file::

    # a comment
    %logits
    image:=frames/first one.raw mask:=masks/1.raw
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from aioqnn._words import quoted
from aioqnn.cli.input_files import InputFile, unknown_input
from aioqnn.errors import InputError
from aioqnn.profile._reports.files import decode
from aioqnn.tensor import TensorInfo

MAX_LIST_BYTES = 64 * 2**20
MAX_LINE_LENGTH = 2**16
_MAX_WORDS_IN_PATH = 32

_WORD = re.compile(r"""(?:[^\s"']*?:=)?(?:"[^"]*"|'[^']*')(?=\s|$)|\S+""")


class InputLine(NamedTuple):
    line: int
    sources: list[InputFile]


class InputList(NamedTuple):
    calls: list[InputLine]
    outputs: list[str]  # those that a ``%`` line asks for; empty means all


def read_input_list(path: Path, inputs: Mapping[str, TensorInfo]) -> InputList:
    """Parse the input list at `path`, for a model with these `inputs`.

    That is a text file in the format of Qualcomm's qnn-net-run tool, with one line of input files
    for each call. Returns the line number and files of each call, and the names of the outputs that
    the list asks for, where none means all. Every file is looked for now, so that a mistake raises
    InputError before anything runs.
    """
    calls: list[InputLine] = []
    outputs: list[str] = []
    for number, whole in enumerate(re.split(r"\r\n|\r|\n", _read_text(path)), 1):
        line = whole.strip()
        try:
            if len(line) > MAX_LINE_LENGTH:
                raise InputError(f"the line is longer than {MAX_LINE_LENGTH} characters.")
            if line.startswith("%"):
                outputs += line[1:].split()
            elif line and not line.startswith("#"):
                calls.append(InputLine(number, _parse_line(line, inputs, path.parent)))
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not calls:
        raise InputError(f"{path} names no input files. Write one line for each call.")
    return InputList(calls, outputs)


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_LIST_BYTES + 1)
    if len(data) > MAX_LIST_BYTES:
        raise InputError(f"{path} is larger than {MAX_LIST_BYTES >> 20} MiB. Split the list.")
    text = decode(data)
    if text is None or "\0" in text:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. "
            "Save a list as UTF-8, or give an array as INPUT."
        )
    return text.removesuffix("\x1a")  # the end mark that Windows' `copy` appends


def _parse_line(line: str, inputs: Mapping[str, TensorInfo], folder: Path) -> list[InputFile]:
    """Parse one call's `line` of a qnn-net-run input list into a file for each model input.

    The line has ``NAME:=PATH`` for each of the model's `inputs`, or bare paths in their order.
    Otherwise this raises InputError. `folder` is the list's own folder, where files are also looked
    for. Paths may hold spaces without quotes, so the files that exist decide where each path ends.
    """
    words = list(_WORD.finditer(line))
    unnamed = iter(inputs)
    sources: list[InputFile] = []
    first = 0
    while first < len(words) and not words[first][0].startswith("#"):
        name, start = _name_at(line, words[first].start(), inputs)
        ends = []
        for last in range(first, min(first + _MAX_WORDS_IN_PATH, len(words))):
            if words[last].start() > start and ":=" in words[last][0]:
                break
            ends.append(last)
        for last in reversed(ends):
            if path := _find(line[start : words[last].end()], folder):
                break
        else:
            missing = line[start : words[ends[-1]].end()].strip()[:300]
            raise InputError(f'there is no file "{missing}", here or beside the list.')
        if sources and (name is None) != (sources[0].name is None):
            raise InputError("write name:=path for every input on the line, or for none.")
        sources.append(InputFile(name, path))
        if len(sources) > len(inputs):
            raise InputError(f"it has more files than the model has inputs ({quoted(inputs)}).")
        first = last + 1
    if len(sources) < len(inputs):
        raise InputError(f"it needs one file for each of {quoted(inputs)}, and has {len(sources)}.")
    return [InputFile(name or next(unnamed), path) for name, path in sources]


def _name_at(line: str, start: int, inputs: Mapping[str, TensorInfo]) -> tuple[str | None, int]:
    """Read an optional ``NAME:=`` at the index `start` of a line of an input list.

    Returns the name, or None if there is none, and the index at which the path begins. A name that
    is not among the model's `inputs` raises InputError.
    """
    for name in inputs:
        if line.startswith(f"{name}:=", start):
            return name, start + len(f"{name}:=")
    name, named, _ = line[start:].split(maxsplit=1)[0].partition(":=")
    if named:
        raise unknown_input(inputs, name)
    return None, start


def _find(written: str, folder: Path) -> Path | None:
    """Find the file whose path is `written` in an input list, or return None.

    It is looked for from the working folder, as qnn-net-run does, and then from `folder`, the
    list's own. Quotes, escaped spaces and Windows' backslashes are understood.
    """
    text = written.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    for spelling in (text, text.replace("\\ ", " "), text.replace("\\", "/")):
        for base in (Path(), folder):
            path = base / os.path.expanduser(spelling)
            if os.path.isfile(path):
                return path
    return None
