import numpy as np

from aioqnn.tensor import TensorInfo


def described(shape=(2, 3), dtype=np.float32, storage=None, names=("x",)):
    """A graph's `inputs`, without the graph."""
    dtypes = np.dtype(dtype), np.dtype(storage or dtype)
    return {name: TensorInfo(name, shape, *dtypes) for name in names}
