"""`check`: how near a model's results are to the CPU's, and which nodes are to blame."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._model.options import Fallback, ModelOptions
from ._model.report import AccuracyReport, Culprit, LayerAccuracy, OutputAccuracy
from ._model.sizes import Dims
from ._model.source import ModelSource
from ._prepare.progress import following
from ._prepare.target import make_target
from ._words import SOC_IS_FIXED
from .backend import Backend, target_of
from .errors import InputError

if TYPE_CHECKING:
    from .options import Options

__all__ = ["AccuracyReport", "Culprit", "LayerAccuracy", "OutputAccuracy", "check"]


async def check(
    source: ModelSource,
    inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    *,
    backend: str | os.PathLike[str] | Backend = "htp",
    soc: int | str | None = None,
    dims: Dims | None = None,
    fallback: Fallback = None,
    pad: Mapping[str, object] | None = None,
    rewrite: bool = True,
    options: "Options | None" = None,
    reference: "ModelSource | None" = None,
    layers: bool = False,
    progress: Callable[[str], object] | None = None,
) -> AccuracyReport:
    """Run a model on the backend and on the CPU, and report how well the results agree.

        report = await aioqnn.check("model.onnx", {"image": image})
        print(report)

    A fault is only reported, and neither warns nor raises. The model runs in a child process, so it
    cannot crash this one.

    `source` is the model's path, bytes or ``hf://`` name. `inputs` is a dict of arrays by name, or
    a list of such dicts. By default, sample inputs are generated. `reference` is the float ONNX
    model that `source` came from, which the CPU then runs instead. A quantized model may have one,
    and a model that is not plain ONNX needs one. With `layers`, the report has the error of the
    tensors inside the model too, node by node. `progress` is called with a phrase as each step
    starts.

    `backend` is a name, a library's path or an open `Backend`, and `options` are its settings.
    `soc` is the chip to compile for, and cannot be given with an open `Backend`. `dims` gives sizes
    to open dimensions, and `pad` gives inputs the values to pad them with, unless there is a
    `reference`. With ``fallback="cpu"``, nodes that the backend refuses or gets wrong move to the
    CPU, as they do in a load. ``rewrite=False`` keeps the patterns that the backend gets wrong,
    instead of replacing them.
    """
    from ._prepare.check import check_model

    several = inputs if isinstance(inputs, list | tuple) and inputs else [inputs]
    if inputs is not None and not all(isinstance(one, Mapping) for one in several):
        raise InputError(
            f"inputs is a {type(inputs).__name__}. Give a dict of them by name, or a list of one "
            "or more such dicts."
        )
    verify = True if inputs is None else inputs
    wanted = ModelOptions(fallback, verify, rewrite, bool(layers), reports_only=True).checked()
    if not isinstance(backend, Backend):
        target = await make_target(backend, soc, options)
    elif soc is None:
        target = await target_of(backend, options)
    else:
        raise InputError(SOC_IS_FIXED)
    async with following(progress) as path:
        wanted = wanted._replace(progress=path)
        return await check_model(source, reference, target, dims, pad, wanted)
