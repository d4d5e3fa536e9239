"""Writing a graph's outputs to a ``.npy`` or ``.npz`` file, or to a folder as qnn-net-run does."""

import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from aioqnn._atomic import replacing
from aioqnn._model.arrays import Array
from aioqnn._words import quoted
from aioqnn.errors import InputError

# Takes a call's index and outputs, and gives the file that each output went to.
Writer = Callable[[int, Mapping[str, Array]], dict[str, Path]]

# Whoever writes one of these expects a file, not a folder of that name.
_FILE_SUFFIXES = (".raw", ".bin", ".json", ".txt", ".csv", ".onnx", ".png", ".jpg", ".wav")
# Names that could unzip outside their folder: they start with a server or a drive, go through "..",
# or hold a backslash or a control character.
# Exporters' usual names stay as they are: "y:0", and "/head/Conv", whose first / ZIP tools drop.
_LEAVES_FOLDER = re.compile(r"^//|^/?[A-Za-z]:[^0-9]|(^|/)\.\.(/|$)|[\\\x00-\x1f]")


def make_folder(path: Path, option: str = "--output") -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"{option} needs the folder {path}, and a file is in its way.") from None


def check_destination(
    path: Path, option: str, suffixes: Sequence[str], inputs: Sequence[Path]
) -> None:
    """Check that a command may write the file `path`, and create its folder, before any slow work.

    Raises InputError if `path` is one of the command's `inputs`, lies inside one that is a folder,
    is a folder itself, or does not end in one of `suffixes`. Any other file that exists may be
    overwritten. `option` is the option that named `path`, for the message.
    """
    for one in (one.expanduser() for one in inputs):
        if path.exists() and one.exists() and path.samefile(one):
            raise InputError(f"{path} is an input of this command. Give {option} another name.")
        if one.is_dir() and path.resolve().is_relative_to(one.resolve()):
            raise InputError(f"{path} is in the model's own folder. Give {option} another place.")
    # This also spares the files that a model names, such as its weights.
    if path.is_dir() or path.suffix.lower() not in suffixes:
        raise InputError(f"{option} needs a file whose name ends in {suffixes[0]}, and got {path}.")
    make_folder(path.parent, option)


@contextmanager
def open_writer(path: Path, names: Sequence[str], calls: int, raw: bool) -> Iterator[Writer]:
    """Yield a function that writes one call's outputs to `path`: a .npy, a .npz or a folder.

    The function takes the call's index and its arrays by name, and returns the file that each went
    to. `names` lists the outputs, and `calls` is how many calls there will be. A `path` that cannot
    hold them, such as a .npy for several arrays, raises InputError at once. So does a folder that
    holds the results of a longer run.

    A folder gets a subfolder ``Result_N`` for each call, with headerless files of float32, and a
    value that float32 would round raises InputError. With `raw`, which only matters for a folder,
    the files have each array's own type. A .npy or .npz file is replaced only once the block has
    ended without an error.
    """
    suffix = path.suffix.lower()
    if suffix in _FILE_SUFFIXES and not path.is_dir():
        raise InputError(
            f"--output cannot write a {suffix} file. Give a .npy or .npz file, or a folder for raw "
            "files; or print the values with --json."
        )
    if suffix not in (".npy", ".npz"):
        make_folder(path)
        if (path / f"Result_{calls}").exists():
            raise InputError(
                f"{path} has Result_{calls} from an earlier run, which would pass for a result of "
                "this one. Remove the earlier results, or give --output another folder."
            )
        stems = _file_stems(names)
        yield lambda index, outputs: _write_raw(path / f"Result_{index}", outputs, stems, raw)
        return
    if suffix == ".npy" and len(names) * calls != 1:
        raise InputError(
            f"{path} can hold one array, and there are {len(names) * calls} ({quoted(names)}). "
            "Write a .npz file or a folder."
        )
    make_folder(path.parent)
    keys = npz_keys(names)
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w") if suffix == ".npz" else nullcontext() as archive,
    ):

        def write(index: int, outputs: Mapping[str, Array]) -> dict[str, Path]:
            for name, array in outputs.items():
                if archive is None:
                    npy.write_array(file, array)
                    continue
                key = f"Result_{index}/{keys[name]}" if calls > 1 else keys[name]
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array)
            return dict.fromkeys(outputs, path)

        yield write


def npz_keys(names: Collection[str]) -> dict[str, str]:
    """Map each tensor's name to its key in a ``.npz`` file.

    The key is the name itself, unless unzipping that would write outside the folder, as ``../x``
    would. Such a name is replaced by a safe one.
    """
    safe = {name: name for name in names if not _LEAVES_FOLDER.search(name)}
    return safe | _file_stems([name for name in names if name not in safe], safe)


def _file_stems(names: Sequence[str], in_use: Collection[str] = ()) -> dict[str, str]:
    """Map each tensor's name, which may hold ``/`` or ``..``, to a safe file name with no suffix.

    The results differ from each other and from the names `in_use`, even when case is ignored.
    """
    stems, taken = {}, {name.lower() for name in in_use}
    for name in names:
        stem = re.sub(r"\W", "_", name, flags=re.ASCII)[-200:]
        while stem.lower() in taken:
            stem += "_"
        taken.add(stem.lower())
        stems[name] = stem
    return stems


def _write_raw(
    folder: Path, outputs: Mapping[str, Array], stems: Mapping[str, str], raw: bool
) -> dict[str, Path]:
    arrays = outputs if raw else {name: _as_float32(name, one) for name, one in outputs.items()}
    folder.mkdir(exist_ok=True)
    files = {}
    for name, values in arrays.items():
        files[name] = folder / f"{stems[name]}{'_native' if raw else ''}.raw"
        files[name].write_bytes(values.tobytes())
    return files


def _as_float32(name: str, array: Array) -> Array:
    """Convert `array` to float32, or raise InputError if that would change any value.

    `name` is the name of the model's output that it holds, for the message.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        values = array.astype(np.float32)
        changed = (values.astype(array.dtype) != array) & ~np.isnan(values)
    if array.dtype.kind in "iu":  # some CPUs convert a float past the end back to the end
        changed |= values >= float(np.iinfo(array.dtype).max + 1)
    if changed.any():
        raise InputError(
            f'output "{name}" holds the {array.dtype} value {array[changed][0]}, which the float32 '
            "files in a folder would round. Give --output a .npz file, which keeps each type."
        )
    return values
