"""Picks, from all that a child process printed, the lines that explain its failure."""

import os
import re
from pathlib import Path

_LOG_BYTES, _LOG_LINES = 1 << 20, 20
_DECORATION = r"\x1b\[[0-9;]*m|\d{4}-\d\d-\d\d [\d:.]+ \[.:onnxruntime:[^]]*\]"
# The HTP follows a refusal of an op's data types with every combination that it does take.
_ACCEPTED_TYPES = r".*Supported I/O datatype sets.*\n( +(\d+:|(in|out)\[.*)\r?\n)*"
# What the libraries print on every run, good or bad.
_CHATTER = (
    r"LIBNATIVE|GraphHtpSettings option|File mapped weights|EPContext encryption|GetProducerInfo"
    r"|power config|(Starting|Completed) stage|DDR bandwidth|_bytes=|^\[[# ]*\]|device_discovery"
    r"|VerifyEachNodeIsAssignedToAnEp|finalized already"
    r"|Graph can not be finalized|Unable to get platform info"
    r"|Please refer to the|validateOpConfig failed|Failed to validate op"
    r"|\[[VI]:onnxruntime:(?!.*(<E>|ERROR))"
)
# On Windows ONNX Runtime writes its lines in UTF-16, among the other libraries' bytes.
_WIDE_LINE = rb"(?s)[^\0]\0(?:..)*?(?:\n\0|.?\Z)"


def in_utf8(log: bytes) -> bytes:
    """Convert a child's log to UTF-8, so that it can be searched.

    On Windows the log mixes ONNX Runtime's lines in UTF-16 with other libraries' plain bytes.
    """
    if b"\0" not in log:
        return log
    return re.sub(_WIDE_LINE, lambda wide: wide[0].decode("utf-16-le", "replace").encode(), log)


def telling_lines(path: Path) -> tuple[str, ...]:
    """Read the last 20 useful lines of the child's log at `path`, to explain a failure.

    Repeated lines are left out, and so are those that the libraries print on every run.
    """
    with path.open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        text = in_utf8(log.read()).decode("utf-8", "replace")
    # The refused types go on the line that announces them, which repeats for each op.
    text = re.sub(r"\s+(?=(in|out)\[\d+\]:QNN_)", " ", re.sub(f"(?m)^{_ACCEPTED_TYPES}", "", text))
    lines = text.splitlines()
    telling = (line[:700] for line in lines if not re.search(_CHATTER, line))
    plain = dict.fromkeys(re.sub(_DECORATION, "", line).strip() for line in telling)
    return tuple(filter(None, plain))[-_LOG_LINES:]
