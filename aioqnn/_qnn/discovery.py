"""Finds Qualcomm's libraries, in the user's folders, an SDK, the wheel or the system's path."""

import importlib.util
import os
import platform
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from ..errors import BackendNotFoundError
from .loader import load

#: The backends that can be asked for by name, and QNN's id for each.
BACKEND_IDS = {"saver": 2, "cpu": 3, "gpu": 4, "dsp": 5, "htp": 6, "hta": 7, "ir": 9}

# The SDK's folders under lib/, best first. An x64 Python on an ARM64 machine reaches the NPU
# only through the ARM64X (in the wheel, ARM64EC) build.
_SDK_FOLDERS = {
    "linux-x86_64": ["x86_64-linux-clang"],
    "linux-aarch64": ["aarch64-oe-linux-gcc11.2", "aarch64-ubuntu-gcc9.4", "aarch64-oe-linux-*"],
    "win-arm64": ["aarch64-windows-msvc", "arm64x-windows-msvc"],
    "win-arm64ec": ["arm64x-windows-msvc"],
    "win-amd64": ["x86_64-windows-msvc"],
}
_WHEEL_FOLDERS = {"win-arm64ec": ["libs/arm64ec", "."], "win-amd64": ["libs/amd64", "."]}


def host() -> str:
    """The name of this process's platform, such as "linux-x86_64" or "win-arm64".

    An x64 Python on Windows for ARM gives "win-arm64ec".
    """
    if not sysconfig.get_platform().startswith("win"):
        return f"{sys.platform}-{platform.machine()}"
    if sysconfig.get_platform() == "win-arm64":
        return "win-arm64"
    # platform.machine() reports AMD64 to an emulated process; the processor's name does not lie.
    on_arm = "ARM" in f"{platform.machine()} {os.environ.get('PROCESSOR_IDENTIFIER', '')}".upper()
    return "win-arm64ec" if on_arm else "win-amd64"


def _file_name(name: str) -> str:
    stem = f"Qnn{name.capitalize()}"
    return f"{stem}.dll" if host().startswith("win") else f"lib{stem}.so"


def _folders() -> Iterator[Path]:
    for entry in os.environ.get("AIOQNN_LIBRARY_PATH", "").split(os.pathsep):
        if entry:
            yield Path(entry).expanduser()
    for variable in ("QNN_SDK_ROOT", "QAIRT_SDK_ROOT"):
        if root := os.environ.get(variable):
            for pattern in _SDK_FOLDERS.get(host(), []):
                yield from sorted(Path(root, "lib").glob(pattern)) or [Path(root, "lib", pattern)]
    spec = importlib.util.find_spec("onnxruntime_qnn")  # finds the wheel without importing it
    for package in (spec and spec.submodule_search_locations) or ():
        for folder in _WHEEL_FOLDERS.get(host(), ["."]):
            yield Path(package, folder)


def _search(name: str, first: list[Path]) -> str:
    """Find the path of the QNN library for `name`, such as "htp" or "system".

    The folders in `first` are searched first. Then come those of AIOQNN_LIBRARY_PATH, an installed
    SDK, the onnxruntime-qnn wheel and the system's library path. If the library is in none, this
    raises `BackendNotFoundError`, which lists them.
    """
    file = _file_name(name)
    folders = list(dict.fromkeys([*first, *_folders()]))
    for folder in folders:
        if (folder / file).is_file():
            return str((folder / file).absolute())
    if (found := system_search(file)) is not None:
        return found
    looked = "".join(f"\n  {place}" for place in [*folders, "the system's library path"])
    if host() not in _SDK_FOLDERS:
        remedy = f"Qualcomm makes QNN for Linux and Windows, and this is {host()}."
    elif name in ("cpu", "dsp", "hta"):
        remedy = (
            f"Qualcomm's current wheel has no {name.upper()} backend: install the QAIRT SDK and "
            "set QNN_SDK_ROOT, or put the library's folder in AIOQNN_LIBRARY_PATH."
        )
    else:
        remedy = (
            "Install Qualcomm's libraries with `pip install onnxruntime-qnn` (aioqnn's qnn extra), "
            "or set QNN_SDK_ROOT to a QAIRT SDK, or AIOQNN_LIBRARY_PATH to their folder."
        )
    raise BackendNotFoundError(f"{file} was not found. Looked in:{looked}\n{remedy}")


def system_search(file: str) -> str | None:
    """The path at which the system's loader finds the library named `file`, or None.

    On Linux this loads the library to find out. On Windows it only looks in the folders of PATH.
    """
    if sys.platform == "win32":
        folders = [Path(folder) for folder in os.get_exec_path()]
        return next((str(folder / file) for folder in folders if (folder / file).is_file()), None)
    try:
        load(file)
        maps = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return None
    paths = (line.split(maxsplit=5)[-1] for line in maps)
    return next((path for path in paths if Path(path).name.startswith(file)), file)


def find_library(library: str | os.PathLike[str]) -> str:
    """The path of a backend's library. `library` is a name such as "htp", or a path.

    The file name of a known backend, such as "libQnnHtp.so", is searched for as its name would be,
    unless the working folder has that file. It raises `BackendNotFoundError` if there is no such
    library.
    """
    given = os.fspath(library)
    if given.lower() in BACKEND_IDS:
        return _search(given.lower(), [])
    if (path := Path(given).expanduser()).is_file():
        return str(path.absolute())
    for name in BACKEND_IDS:
        if given == _file_name(name):
            return _search(name, [])
    raise BackendNotFoundError(
        f'"{given}" is neither a backend\'s name ({", ".join(sorted(BACKEND_IDS))}) nor the path '
        'of a library file. Give one of these; the NPU is "htp".'
    )


def find_system_library(beside: str | None = None) -> str:
    """The path of QNN's System library, which reads context binaries and DLC files.

    `beside` is the path of a backend's library. Its folder is searched first, since the System
    library there has the same version.
    """
    return _search("system", [Path(beside).parent] if beside else [])


def expose_skels(library: str) -> None:
    """Tell the NPU's driver where to find the Skel libraries, which run on the NPU itself.

    They are looked for near `library`, the path of a backend's library. Their folders are added to
    this process's ADSP_LIBRARY_PATH, and to DSP_LIBRARY_PATH if that is set.
    """
    folder = Path(library).parent
    places = [folder, *sorted(folder.parent.glob("hexagon-v*/unsigned"))]
    found = [str(place) for place in places if any(place.glob("libQnn*Skel.so"))]
    # Once DSP_LIBRARY_PATH is set, the driver reads it and ignores the other.
    for variable in {"ADSP_LIBRARY_PATH"} | ({"DSP_LIBRARY_PATH"} & os.environ.keys()):
        # The driver splits on ";" on every OS. Ours go first: a Skel must match its library.
        known = [entry for entry in os.environ.get(variable, "").split(";") if entry]
        if new := [place for place in found if place not in known]:
            os.environ[variable] = ";".join(new + known)
