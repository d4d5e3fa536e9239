"""Qualcomm's Genie, from the onnxruntime-qnn wheel, as an oracle. Each use is a process."""

import ctypes
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path


def generate(folders, ids):
    """For each bundle: the tokens that follow `ids`, and when each came."""
    from aioqnn._qnn.discovery import find_library

    libraries = Path(find_library("htp")).parent
    prompt = " ".join(f"t{one}" for one in ids)
    done = subprocess.run(
        [sys.executable, "-P", __file__, libraries / "libGenie.so", prompt, *folders],
        env=os.environ | {"LD_LIBRARY_PATH": str(libraries)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.rpartition("ANSWER")[2])


def _ask(genie, prompt, folder):
    tokens, times = [], []

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p)
    def heard(text, *_):
        for number in re.findall(rb"t(\d+)", text or b""):
            tokens.append(int(number))
            times.append(time.perf_counter())

    config, dialog = ctypes.c_void_p(), ctypes.c_void_p()
    text = Path(folder, "genie_config.json").read_bytes()
    assert genie.GenieDialogConfig_createFromJson(text, ctypes.byref(config)) == 0
    assert genie.GenieDialog_create(config, ctypes.byref(dialog)) == 0
    assert genie.GenieDialog_query(dialog, prompt.encode(), 0, heard, None) in (0, 4)  # 4: full
    genie.GenieDialog_free(dialog)
    return tokens, times


if __name__ == "__main__":
    library, prompt, *folders = sys.argv[1:]
    answers = [_ask(ctypes.CDLL(library), prompt, folder) for folder in folders]
    print("ANSWER", json.dumps(answers), flush=True)
    os._exit(0)
