"""Sends a model with lists in `dims` to `sizes`, and any other to `load`.

`sizes` is imported only when it is needed, so that loading a context binary stays quick.
"""

from collections.abc import Mapping
from typing import cast

from .._model.model import Model, Target
from .._model.options import ModelOptions
from .._model.parts import SplitModel
from .._model.sizes import Dims, SizedModel, is_list
from .._tasks.workers import import_off_loop
from ..errors import InputError
from .load import Found, prepare


async def prepare_any(
    found: Found,
    target: Target,
    *,
    name: str,
    dims: Dims | None,
    pad: Mapping[str, object] | None,
    options: ModelOptions,
    rebuild: bool = False,
) -> Model | SplitModel | SizedModel:
    """Make a model ready to load, at each size that `dims` lists. Errors of calls use `name`."""
    if isinstance(dims, Mapping) and any(map(is_list, dims.values())):
        await import_off_loop([f"{__package__}.sizes"])
        from .sizes import prepare_sizes

        return await prepare_sizes(found, target, name, dims, pad, options, rebuild)
    if not isinstance(pad, Mapping | None) or pad:
        raise InputError(
            "pad= is for a model with a list of sizes in dims, and nothing else is padded. "
            'Leave it out, or give a list, as in dims={"length": [16, 64]}.'
        )
    if found.manifest and not dims:
        await import_off_loop([f"{__package__}.folder"])
        from .folder import prepare_folder

        return await prepare_folder(found, target, name or found.manifest[1].name, options)
    fixed = cast("Mapping[str, int] | None", dims)
    return await prepare(found, target, dims=fixed, options=options, rebuild=rebuild)
