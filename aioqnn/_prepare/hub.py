"""Models named as ``hf://OWNER/NAME[@REVISION][/PATH]``, fetched into Hugging Face's own cache.

Everything here blocks, except `address_of`.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from .._formats import manifest
from .._model.source import MODEL_SUFFIXES, Source, files_under, plain_path
from .._tasks.workers import check_wanted
from .._words import needs_extra
from ..errors import InputError, ModelError, UnsupportedError
from .downloads import candidates_among, files_named_in

# `Path` leaves one slash of the two, and on Windows turns it round.
_SCHEME = re.compile(r"hf:[/\\]{1,2}")
_ADDRESS = re.compile(r"([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")

#: Where a repository keeps its main export, among the quantized ones.
MAIN_MODEL = ("model.onnx", "onnx/model.onnx")


class Address(NamedTuple):
    """A file or folder in a repository on Hugging Face.

    `repository` is "OWNER/NAME". `revision` is a branch, tag or commit, or None for the main
    branch. `path` is within the repository, and is empty for the whole of it.
    """

    repository: str
    revision: str | None
    path: str

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://{self.repository}{revision}/{self.path}".rstrip("/")


def address_of(given: object) -> Address | None:
    """Parse `given` if it is a name of the form ``hf://OWNER/NAME[@REVISION][/PATH]``.

    Returns None for anything that does not start with ``hf://``, such as a local path or bytes. A
    name that does, but is not of that form, raises `InputError`.
    """
    if not isinstance(given, str | os.PathLike):
        return None
    if not (scheme := _SCHEME.match(text := os.fsdecode(given))):
        return None
    rest = text[scheme.end() :].replace("\\", "/")
    if not (found := _ADDRESS.fullmatch(rest)) or ".." in rest.split("/"):
        raise InputError(
            f"hf://{rest[:300]} is not of the form hf://OWNER/NAME, or hf://OWNER/NAME/PATH for a "
            "file or folder in that repository."
        )
    path = plain_path(found[3] or "").strip("/")
    return Address(found[1], found[2] and unquote(found[2]), "" if path == "." else path)


def fetch_model(address: Address) -> Path:
    """Download the model at a Hugging Face `address`, with its weights, and return its local path.

    Any other files that it names come too. If the address is a folder, its ``model.onnx`` or
    ``onnx/model.onnx`` is taken, or else its only model. It raises `ModelError` if there is none,
    or several.
    """
    if address.path.lower().endswith((*MODEL_SUFFIXES, ".zip")):
        return _with_its_files(address, address.path)
    if not (names := _names_under(address)):
        return _with_its_files(address, address.path)  # a file of any other name
    if main := next((name for name in MAIN_MODEL if name in names), None):
        return _with_its_files(address, posixpath.join(address.path, main))
    models = candidates_among(names, f"{address} is a folder", "")
    if len(models) > 1 and models[0].lower().endswith(".bin"):
        raise ModelError(f"{address} holds several models. Add one's path: {', '.join(models)}.")
    return _with_its_files(address, posixpath.join(address.path, models[0]))


def local_folder(
    given: str | os.PathLike[str],
    wanted: Iterable[str | Sequence[str]] | Callable[[list[str]], Iterable[str]],
) -> Path:
    """Return the absolute path of the folder `given`, downloading it first for an ``hf://`` name.

        local_folder(folder, ["config.json", "tokenizer*.json", ("model.onnx", "onnx/model.onnx")])

    `wanted` says which files to download, and is unused for a local folder. Each item is a pattern
    for paths from the folder, in which ``*`` does not match a slash. Of a tuple of patterns, the
    first that matches counts. An item may match nothing, but if none matches, this raises
    `ModelError`. `wanted` may also be a function that picks among the paths. An ONNX file's weights
    come with it.
    """
    if (address := address_of(given)) is None:
        return Path(os.path.abspath(os.path.expanduser(given)))
    if not (names := _names_under(address)):
        raise ModelError(f"{address} is a file. Give the folder that holds the model.")
    chosen = [*wanted(names)] if callable(wanted) else [*_matching(names, wanted)]
    if not chosen:
        raise ModelError(f"{address} holds no file that this kind of model has. Check the path.")
    for name in dict.fromkeys(chosen):
        file = _with_its_files(address, posixpath.join(address.path, name))
    return file.parents[name.count("/")]


def _matching(names: list[str], wanted: Iterable[str | Sequence[str]]) -> Iterator[str]:
    for item in wanted:
        for pattern in [item] if isinstance(item, str) else item:
            level = (name for name in names if name.count("/") == pattern.count("/"))
            if found := [name for name in level if fnmatchcase(name, pattern)]:
                yield from found
                break


def _with_its_files(address: Address, name: str) -> Path:
    """Download the file `name` from the repository of `address`, and the files that it refers to.

    Returns the local path of `name`.
    """
    path = _download(address, name)
    if name.lower().endswith((".onnx", manifest.SUFFIX)):
        for other in sorted(files_named_in(Source.of_file(path))):
            # The load refuses a model that points outside its folder, and says so.
            if not other.startswith(("/", "../")):
                _download(address, posixpath.join(posixpath.dirname(name), other))
    return path


def _download(address: Address, name: str) -> Path:
    check_wanted()
    with _client(address._replace(path=name)) as hub:
        return Path(hub.hf_hub_download(address.repository, name, revision=address.revision))


def _names_under(address: Address) -> list[str]:
    """List the files in the Hugging Face folder `address` and its subfolders, as paths from it.

    The list is empty if `address` is a file, and it raises `ModelError` if there is no such path.
    With no network, it lists what was downloaded before.
    """
    repository, revision, path = address
    with _client(address) as hub:
        try:
            names = hub.list_repo_files(repository, revision=revision)
        except (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError):
            raise
        except Exception as error:
            # With no network, what was downloaded before still loads.
            try:
                kept = hub.snapshot_download(repository, revision=revision, local_files_only=True)
            except OSError:
                raise error from None
            names = [Path(name).as_posix() for name in files_under(Path(kept))]
    prefix = f"{path}/" if path else ""
    under = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    if not under and path not in names:
        raise ModelError(f"{address} does not exist. Check the path on the repository's page.")
    return under


@contextmanager
def _client(address: Address) -> Iterator[Any]:
    """Yield the `huggingface_hub` module, and turn its errors into `ModelError` about `address`."""
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError:
        raise UnsupportedError(needs_extra(str(address), "hub")) from None
    try:
        yield huggingface_hub
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"{address.repository} is not on the hub, or is private or gated. Check the name, or "
            "log in with `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{address} names no branch, tag or commit there. Check it.") from error
    except Exception as error:  # the HTTP library's own differ from one release to the next
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(
            error, FileNotFoundError
        ):
            message = f"{address} does not exist. Check the path on the repository's page."
        else:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            message = f"{address} could not be downloaded: {cause} Check the name and the network."
        raise ModelError(message) from error
