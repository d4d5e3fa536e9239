import numpy as np
import pytest

from aioqnn.tensor import TensorInfo


def described(shape=(2, 3), dtype=np.float32, storage=None, names=("x",)):
    """A graph's `inputs`, without the graph."""
    dtypes = np.dtype(dtype), np.dtype(storage or dtype)
    return {name: TensorInfo(name, shape, *dtypes) for name in names}


def near(array):
    """Equal to `array` but for the last bit of a float32, which the HTP sets as it likes."""
    return pytest.approx(np.asarray(array), rel=1e-6, abs=1e-6)
