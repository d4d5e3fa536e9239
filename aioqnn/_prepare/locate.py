"""Finds the model in what the user gave: a file, bytes, a folder, a ZIP or an hf:// name."""

import os
from pathlib import Path

from .._formats.binary import check_sha256
from .._formats.recognise import is_an_archive, recognise
from .._model.model import Stages
from .._model.source import ModelSource, Source
from ..errors import InputError


def model_in(source: ModelSource, sha256: str | None, stages: Stages) -> tuple[Source, str | None]:
    """Find the model's file in `source`: a file, bytes, a folder, a ZIP or an ``hf://`` name.

    This blocks, and downloads or unpacks the model if need be. The time of each step is added to
    `stages`. Returns the source of the model's file and its SHA-256, which is None unless `sha256`
    was given for that file itself. For a folder that ``aioqnn compile`` wrote, that file is its
    manifest.

    If `sha256` is given, the file must match it, or for a ZIP the archive must, or this raises
    `ModelError`. Giving it for a manifest outside a ZIP raises `InputError`, since it would not
    cover the files listed.
    """
    if isinstance(source, str | os.PathLike) and os.fsdecode(source).startswith("hf:"):
        from . import hub

        if address := hub.address_of(source):
            source = hub.fetch_model(address)
    if isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source)):
        from .downloads import in_folder

        given = in_folder(Path(os.path.expanduser(os.fsdecode(source))))
    else:
        given = Source.of(source)
    with given.open() as view:
        packed = is_an_archive(view, given.label)
        if sha256 is not None and not packed:
            kind = recognise(view, given.label)  # what it is says more than a wrong checksum does
            if kind == "manifest":
                raise InputError(
                    f"sha256 vouches for one file, and {given.label} lists several. Load the ZIP "
                    "of their folder with its SHA-256, or leave sha256 out."
                )
    digest = None
    if sha256 is not None:
        with stages.timing("hash"):
            check_sha256(sha256, digest := given.sha256(), given)
    if not packed:
        return given, digest
    from .downloads import in_zip

    return in_zip(given, digest, stages), None
