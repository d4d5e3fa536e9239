"""Sends a model with lists in `dims` to `sizes`, and any other to `load`.

`sizes` is imported only when it is needed, so that loading a context binary stays quick.
"""

from collections.abc import Mapping
from typing import Any, cast

from .._model.model import Model, Target
from .._model.options import DEFAULTS, ModelOptions
from .._model.parts import SplitModel
from .._model.sizes import Dims, SizedModel, is_list
from .._model.source import ModelSource, name_of
from .._tasks.workers import import_off_loop, offload
from ..errors import InputError
from .load import Found, identify, prepare


async def prepare_any(
    source: "ModelSource | Found",
    target: Target,
    *,
    name: str | None = None,
    dims: Dims | None = None,
    pad: Mapping[str, object] | None = None,
    sha256: str | None = None,
    options: ModelOptions = DEFAULTS,
    rebuild: bool = False,
) -> Model | SplitModel | SizedModel:
    """Like `prepare`, but `dims` may list several sizes for a dimension."""
    if isinstance(dims, Mapping) and any(map(is_list, dims.values())):
        await import_off_loop([f"{__package__}.sizes"])
        from .sizes import prepare_sizes

        given: Any = source.source if isinstance(source, Found) else source
        name = name_of(source) if name is None else name
        return await prepare_sizes(given, target, name, dims, pad, sha256, options, rebuild)
    if not isinstance(pad, Mapping | None) or pad:
        raise InputError(
            "pad= is for a model with a list of sizes in dims, and nothing else is padded. "
            'Leave it out, or give a list, as in dims={"length": [16, 64]}.'
        )
    fixed = cast("Mapping[str, int] | None", dims)
    if not isinstance(source, Found):
        name = name_of(source) if name is None else name
        source = await offload(identify, source, target, sha256, options)
    if source.manifest and not dims:
        await import_off_loop([f"{__package__}.folder"])
        from .folder import prepare_folder

        return await prepare_folder(source, target, name or source.manifest[1].name, options)
    return await prepare(source, target, dims=fixed, options=options, rebuild=rebuild)
