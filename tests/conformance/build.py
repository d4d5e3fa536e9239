"""Compile the conformance backend, once for each version of its source."""

import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from aioqnn._qnn.discovery import find_library
from tests.support import needs

NAME = "QnnHtpConformance.dll" if sys.platform == "win32" else "libQnnHtpConformance.so"
SOURCES = Path(__file__).with_name("src")


@functools.cache
def compiled():
    """The library's path. CONFORMANCE_CFLAGS adds flags, such as a sanitizer."""
    if built := os.environ.get("CONFORMANCE_LIBRARY"):  # by a cross compiler
        return Path(built)
    needs.need((sys.platform, platform.machine()) == ("linux", "x86_64"), "needs x86-64 Linux")
    command = [
        needs.program("gcc", "install it to build the conformance backend"),
        *("-shared", "-fPIC", "-pthread", "-O1", "-g", "-fvisibility=hidden"),
        *("-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"),
        f'-DREAL_LIBRARY="{find_library("htp")}"',
        *shlex.split(os.environ.get("CONFORMANCE_CFLAGS", "")),
    ]
    digest = hashlib.sha256(repr(command).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    library = needs.DOWNLOADS / f"conformance-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        subprocess.run([*command, *SOURCES.glob("*.c"), "-ldl", "-o", draft], check=True, env=plain)
        draft.replace(library)
    return library


def install(folder):
    """Put a copy in `folder`. Each copy is a library of its own, so no test inherits state."""
    library = shutil.copy(compiled(), folder / NAME)
    if sys.platform != "win32":  # where links take a privilege, and the search finds it anyway
        system = Path(find_library("htp")).with_name("libQnnSystem.so")
        (folder / system.name).symlink_to(system)
    return library
