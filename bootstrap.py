"""Run a command in the project's virtual environment, which is set up first if need be.

    python3 bootstrap.py aioqnn demo
    python3 bootstrap.py pytest

On Windows, write `py` for `python3`.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / ("python.exe" if os.name == "nt" else "python")
OLDEST_PYTHON = (3, 11)


def step(doing, *command):
    """Run one step of the set-up. It prints on stderr, so that stdout is the command's alone."""
    print(f"{doing} ...", file=sys.stderr, flush=True)
    if subprocess.call([str(word) for word in command], stdout=sys.stderr) != 0:
        sys.exit(f"{doing} failed; the lines above say why.")


def fingerprint():
    """A digest of what an editable install does not follow by itself."""
    sources = [ROOT / "pyproject.toml", ROOT / "setup.py", *ROOT.glob("aioqnn/_dispatch/c/*")]
    content = b"".join(path.read_bytes() for path in sorted(sources))
    return hashlib.sha256(os.fsencode(ROOT) + content).hexdigest()


def install(extra):
    stamp = VENV / f"installed-{extra}"
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == fingerprint():
        return
    # Without pip, an earlier attempt stopped halfway.
    if not (PYTHON.exists() and shutil.which("pip", path=str(PROGRAMS))):
        if sys.version_info < OLDEST_PYTHON:
            sys.exit(f"aioqnn needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
        step("Creating .venv", sys.executable, "-m", "venv", VENV)
    pip = (PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check")
    step(f"Installing aioqnn[{extra}] into .venv", *pip, "--editable", f"{ROOT}[{extra}]")
    stamp.write_text(fingerprint())


def main(name, *arguments):
    install("all" if name == "aioqnn" else "test")
    path = os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", os.defpath)])
    program = shutil.which(name, path=path)
    if program is None:
        sys.exit(f"There is no command named {name}.\n\n{__doc__}")
    environment = {**os.environ, "PATH": path, "VIRTUAL_ENV": str(VENV)}
    if os.name != "nt":
        os.execve(program, [program, *arguments], environment)
    # Windows cannot replace a process. Ctrl-C reaches the command too, and is its to handle.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call([program, *arguments], env=environment)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
