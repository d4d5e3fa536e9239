"""Which symbolic links a model may follow to its other files.

A model from a stranger must not be able to read any file on the machine as its weights. But
Hugging Face's cache keeps every file of a model as a link, in one of two layouts:

    hub/models--a--b/snapshots/REVISION/NAME -> hub/models--a--b/blobs/HASH
    hub/models--a--b/snapshots/REVISION/NAME -> hub/models--a--b/blobs/HASH -> hub/blobs/xx/HASH
"""

import os
import re
from pathlib import Path

_MOST_LINKS = 40  # as on Linux
_REPOSITORY = re.compile(r"(models|datasets|spaces)--.+")
_SHARED_BLOB = re.compile(r"([0-9a-f]{2})/\1[0-9a-f]{62}")


def chain_of(path: Path) -> list[Path]:
    """List `path` and each target that its links lead to in turn, with their folders resolved."""
    chain = [_in_real_folder(path)]
    while len(chain) <= _MOST_LINKS and os.path.islink(link := chain[-1]):
        chain.append(_in_real_folder(link.parent / link.readlink()))
    return chain


def belongs_to(file: Path, model: Path) -> bool:
    """Whether a model may read `file`: it lies in the model's folder, or in its hub repository.

    If the model is a link itself, the folder of each step to its target counts.
    """
    steps, places = chain_of(file), chain_of(model)
    if any(steps[-1].is_relative_to(place.parent) for place in places):
        return True
    return any(_is_blob(steps, one) for place in places if (one := _repository_of(place)))


def _in_real_folder(path: Path) -> Path:
    return Path(os.path.realpath(path.parent), path.name)


def _repository_of(path: Path) -> Path | None:
    """The repository's folder, if `path` is inside a snapshot in Hugging Face's cache."""
    snapshots = (folder for folder in path.parents if folder.name == "snapshots")
    return next((one.parent for one in snapshots if _REPOSITORY.fullmatch(one.parent.name)), None)


def _is_blob(steps: list[Path], repository: Path) -> bool:
    """Whether a chain of links ends at one of the repository's blobs, its own or a shared one."""
    own, shared, real = repository / "blobs", repository.parent / "blobs", steps[-1]
    if real.is_relative_to(shared) and _SHARED_BLOB.fullmatch(real.relative_to(shared).as_posix()):
        return any(step.parent == own for step in steps)
    return real.parent == own
