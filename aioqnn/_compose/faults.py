"""Refuses the nodes of a composed graph that a backend would accept, but compute wrongly."""

from .._qnn.nodes import Node
from .._qnn.packages import BUILT_IN
from ..errors import GraphError


def check_faults(backend: str, node: Node) -> None:
    if node.package != BUILT_IN or not node.inputs:
        return
    source, result = node.inputs[0].tensor, node.outputs[0].tensor
    slope = node.inputs[-1].tensor
    sizes = zip(reversed(slope.shape), reversed(source.shape), strict=False)
    if node.op_type == "Prelu" and any(size not in (1, full) for size, full in sizes):
        raise GraphError(
            f'{node} has slopes "{slope.name}" of shape {slope.shape}, which does not '
            f"broadcast to its input's {source.shape}. Give one slope, or one for each channel."
        )
    fault = backend, node.op_type
    stored, codes = source.storage_dtype, source.quantization
    types = stored.name, result.storage_dtype.name
    if fault == ("htp", "Cast") and types == ("uint8", "float32") and not codes:
        raise GraphError(
            f"{node} would give only 0 and 1: the HTP backend casts uint8 to float32 as if it "
            "were bool. Cast to int32 first, and from that to float32."
        )
    if fault == ("cpu", "Dequantize") and stored.itemsize == 1 and codes and codes.axis is not None:
        raise GraphError(
            f"{node} may give wrong values: of 8-bit codes quantized per axis, the CPU "
            "backend at times reads only four bits. Store the codes in 16 bits."
        )
