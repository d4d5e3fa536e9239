"""Suggests the QNN op that the user probably meant by an op type that the backend does not have."""

from collections.abc import Collection

from .._words import did_you_mean

# Where ONNX's or NumPy's name for an op is too far from QNN's for spelling to find it.
_OTHER_NAMES = {
    "averagepool": "PoolAvg2d",
    "avgpool": "PoolAvg2d",
    "clip": "ReluMinMax",
    "conv": "Conv2d",
    "convtranspose": "TransposeConv2d",
    "dense": "FullyConnected",
    "flatten": "Reshape",
    "gemm": "FullyConnected",
    "leakyrelu": "Prelu",
    "linear": "FullyConnected",
    "maxpool": "PoolMax2d",
    "slice": "StridedSlice",
    "sqrt": "ElementWiseSquareRoot",
    "unsqueeze": "ExpandDims",
    "where": "ElementWiseSelect",
}


def did_you_mean_op(name: str, known: Collection[str]) -> str:
    key = name.lower()
    if _OTHER_NAMES.get(key) in known:
        return did_you_mean(_OTHER_NAMES[key], known)
    # "Mul" is nearer to "MatMul" in spelling than to the op that it means.
    family = [op for op in known if op.lower().startswith(f"elementwise{key}")]
    return did_you_mean(min(sorted(family), key=len, default=name), known)
