"""Chooses how to prepare a model: at a list of sizes, from a compiled folder, or as one model.

The modules for the first two are imported only when they are needed, so that loading a context
binary stays quick.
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
    """Make the model in `found` ready to load on `target`, compiling and checking it if need be.

    `dims` gives each open dimension a length or a list of lengths. With a list, the model is
    compiled at each size, and the result is a `SizedModel`. A folder that ``aioqnn compile`` wrote
    with lists of sizes also gives a `SizedModel`. Otherwise the result is one compiled model, of
    one part or several. A fault that the check finds is in its accuracy report, and is not raised.

    `name` is what the errors of its calls will call a model of several sizes. `pad` gives inputs
    the values to pad them with, and raises `InputError` if `dims` has no list. `options` say how to
    compile and check the model. With `rebuild`, the cache's entry is ignored.
    """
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
