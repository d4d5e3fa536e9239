"""Warns the user when much of a model's work runs on the host instead of the NPU."""

import logging
from collections.abc import Iterable

from .model import Model
from .parts import HostPart, SplitModel
from .sizes import SizedModel

_logger = logging.getLogger("aioqnn")

#: The share of a model's multiplications that the host may do without a warning.
QUIET_SHARE = 0.1
#: Why a float node is on the host, on a chip that has no floats. It follows the node's name.
NO_FLOATS = "computes in floats, and this chip has only integers"
#: The ops of a model that is quantized dynamically.
FOR_CPUS = {"ConvInteger", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulInteger"}


def host_share(model: Model | SplitModel) -> float:
    """The share of a model's multiplications that the host does, from 0 to 1.

    It is 0 for a model of one graph, and where the counts are not known. It is 1 for a model that
    has no part on the backend.
    """
    if isinstance(model, Model):
        return 0.0
    if not model.binaries:
        return 1.0
    on_host = sum(part.multiplications or 0 for part in host_parts(model))
    return on_host / max(sum(part.multiplications or 0 for part in model.parts), 1)


def log_host_work(model: Model | SplitModel | SizedModel, name: str) -> bool:
    """Log a warning if the host does over a tenth of a model's multiplications.

    Returns whether it warned. `name` is the model's name in the warning. For a model with several
    sizes, the size with the largest share on the host counts.
    """
    sizes: Iterable[Model | SplitModel]
    sizes = model.models.values() if isinstance(model, SizedModel) else [model]
    worst = max(sizes, key=host_share)
    if (share := host_share(worst)) <= QUIET_SHARE or not (parts := host_parts(worst)):
        return False
    largest = max(parts, key=lambda part: part.multiplications or 0)
    where = f"does {share:.0%} of its multiplications" if share < 1 else "runs wholly"
    _logger.warning(
        "%s %s on the host's CPU: %s. %s To refuse such a model, pass fallback=None.",
        name,
        where,
        largest.reason,
        _remedy(largest),
    )
    return True


def host_parts(model: Model | SplitModel) -> list[HostPart]:
    parts = model.parts if isinstance(model, SplitModel) else ()
    return [part for part in parts if isinstance(part, HostPart)]


def nodes_on_host(model: Model | SplitModel) -> set[str]:
    """The user's names for the nodes that a compiled model runs on the host."""
    return {name for part in host_parts(model) for name in part.nodes}


def _remedy(part: HostPart) -> str:
    """A sentence that tells the user how to get this part's nodes onto the NPU."""
    if any(op_type in FOR_CPUS for _, op_type in part.ops.values()):
        return "It is quantized dynamically, for CPUs: take the model's float or QDQ variant."
    if NO_FLOATS in part.reason:
        return "Quantize it to a QDQ model, as with `aioqnn quantize`."
    return "To keep that work on the backend, change the model at the nodes named."
