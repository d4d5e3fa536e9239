"""The JSON manifest in a folder that `aioqnn compile` wrote.

It names the compiled file for each size of the model, and says how a call is padded to a size.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._model.evidence import Evidence
from .._model.report import AccuracyReport, report_from_dict
from .._model.sizes import Cut, Size, Sizes
from .._model.source import Source
from ..errors import ModelError

SUFFIX = ".aioqnn.json"
FORMAT, VERSION = "aioqnn compiled model", 1

_LARGEST = 32 << 20
_DAMAGE = ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError


class Manifest(NamedTuple):
    """The index of a folder that ``aioqnn compile`` wrote: its files, sizes and accuracy report.

    `name` is the model's name. `sizes` says which sizes were compiled, and how inputs are padded to
    them. `models` maps each size, a tuple of lengths, to the name of its EPContext file. A model of
    one size has the single key ``()``. `files` names those files and the context binaries beside
    them.

    `padding` says of each dimension whether it is safe to pad, and `cuts` says of each output how
    the padding is cut off it. `report` is the accuracy report, or None if there is none.
    """

    name: str
    sizes: Sizes
    models: Mapping[Size, str]
    files: Sequence[str]
    cuts: Mapping[str, tuple[Cut, ...]]
    padding: Mapping[str, Evidence]
    report: AccuracyReport | None

    def to_bytes(self) -> bytes:
        sizes = self.sizes
        inputs = {
            # A fill is text, since JSON has no infinity.
            name: {"shape": sizes.shapes[name], "dtype": fill.dtype.name, "fill": str(fill * 1)}
            for name, fill in sizes.fills.items()
        }
        saved = {
            "format": FORMAT,
            "version": VERSION,
            "name": self.name,
            "dims": [{"name": name, "sizes": its} for name, its in sizes.lists.items()],
            "models": [{"size": size, "file": file} for size, file in self.models.items()],
            "files": self.files,
            "inputs": inputs,
            "cuts": {name: [cut._asdict() for cut in cuts] for name, cuts in self.cuts.items()},
            "padding": {name: one._asdict() for name, one in self.padding.items()},
            "report": self.report and self.report.to_dict(),
        }
        return json.dumps(saved, indent=1).encode()


def read_manifest(source: Source) -> Manifest:
    try:
        if source.size > _LARGEST:
            raise ValueError(f"it is over {_LARGEST >> 20} MB")
        saved = json.loads(b"".join(source.chunks()))
        if saved["version"] != VERSION:
            raise ModelError(
                f"{source.label} is in version {str(saved['version'])[:20]} of its format, and "
                f"this aioqnn reads version {VERSION}. Upgrade aioqnn, or compile the model again."
            )
        return _from_json(saved)
    except _DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise damaged(source, str(cause)[:200]) from None


def damaged(source: Source, cause: str) -> ModelError:
    return ModelError(
        f"{source.label} is damaged: {cause}. Copy the whole folder again, or run "
        "`aioqnn compile` again."
    )


def _from_json(saved: Any) -> Manifest:
    lists = {str(one["name"]): tuple(map(int, one["sizes"])) for one in saved["dims"]}
    inputs = saved["inputs"].items()
    shapes = {
        name: tuple(axis if axis in lists else int(axis) for axis in one["shape"])
        for name, one in inputs
    }
    fills = {name: _fill(one["fill"], np.dtype(one["dtype"])) for name, one in inputs}
    sizes = Sizes(str(saved["name"]), lists, shapes, fills)
    models = {tuple(map(int, one["size"])): str(one["file"]) for one in saved["models"]}
    if not models or np.prod([*map(len, lists.values())]) != len(models):
        raise ValueError("it does not name one file for each size")
    if sorted(models) != sizes.each():
        raise ValueError("its files are not those of its sizes")
    cuts = {
        name: tuple(Cut(**{key: int(value) for key, value in cut.items()}) for cut in its)
        for name, its in saved["cuts"].items()
    }
    for cut in (cut for its in cuts.values() for cut in its):
        if cut.axis < 0 or cut.over < 1 or not 0 <= cut.dimension < len(lists):
            raise ValueError("it cuts an output in a way that cannot be done")
    padding = {name: Evidence(**saved["padding"][name]) for name in lists}
    if not all(isinstance(one.harmless, bool | None) for one in padding.values()):
        raise ValueError('"harmless" is not true, false or null')
    files, report = [*map(str, saved["files"])], report_from_dict(saved["report"])
    return Manifest(sizes.label, sizes, dict(sorted(models.items())), files, cuts, padding, report)


def _fill(text: str, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    return np.array(float(text) if dtype.kind == "f" else int(text), dtype)


def file_of(manifest: Source, name: str) -> Source:
    """Find the compiled model that the file `manifest` refers to by the relative path `name`.

    If they are in a ZIP, the result can also reach the other files beside the manifest, such as its
    context binaries.
    """
    file = manifest.beside(name, "graphs")
    if manifest.member and file.member:
        return file._replace(member=manifest.member._replace(name=name, label=file.label))
    return file
