"""Which symbolic links a model may follow to its other files, and Hugging Face's layout of them.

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
    """List `path`, then the target of its symbolic link, then that one's target, and so on.

    In each path listed, the links among the parent folders are resolved.
    """
    chain = [_in_real_folder(path)]
    while len(chain) <= _MOST_LINKS and os.path.islink(link := chain[-1]):
        chain.append(_in_real_folder(link.parent / link.readlink()))
    return chain


def belongs_to(file: Path, model: Path) -> bool:
    """Whether the model at the path `model` may read `file`, such as a file of its weights.

    It may if `file`, with its links followed, is in the model's folder, or belongs to the same
    repository in Hugging Face's cache. If the model is a link itself, the folder of each link on
    the way to its target counts too.
    """
    steps, places = chain_of(file), chain_of(model)
    if any(steps[-1].is_relative_to(place.parent) for place in places):
        return True
    return any(_is_blob(steps, one) for place in places if (one := _repository_of(place)))


def name_in_hub(path: str) -> str | None:
    """Name a file in Hugging Face's cache by its repository and its path there, with no suffix.

    An example is "Xenova/all-MiniLM-L6-v2/onnx/model". It returns None for any other `path`.
    """
    if not (repository := _repository_of(Path(path))):
        return None
    inside = Path(path).relative_to(repository).with_suffix("").parts[2:]  # past snapshots/REVISION
    return "/".join((*repository.name.split("--")[1:], *inside))


def _in_real_folder(path: Path) -> Path:
    return Path(os.path.realpath(path.parent), path.name)


def _repository_of(path: Path) -> Path | None:
    """The folder of the Hugging Face repository whose cached snapshot holds `path`, or None."""
    snapshots = (folder for folder in path.parents if folder.name == "snapshots")
    return next((one.parent for one in snapshots if _REPOSITORY.fullmatch(one.parent.name)), None)


def _is_blob(steps: list[Path], repository: Path) -> bool:
    """Whether a chain of symbolic links ends at a file of `repository` in Hugging Face's cache.

    `steps` lists each link and then the final file. That must be in the repository's own `blobs`
    folder, or be a blob that repositories share, reached through that folder.
    """
    own, shared, real = repository / "blobs", repository.parent / "blobs", steps[-1]
    if real.is_relative_to(shared) and _SHARED_BLOB.fullmatch(real.relative_to(shared).as_posix()):
        return any(step.parent == own for step in steps)
    return real.parent == own
