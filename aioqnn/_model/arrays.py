"""Type names for NumPy arrays."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
#: A model's inputs or outputs, by name.
Tensors: TypeAlias = dict[str, Array]
