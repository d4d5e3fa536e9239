"""The ways to pool a text's token vectors into one vector, named as in sentence-transformers."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from .._model.arrays import Array

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

#: Each takes a row for each token, with no padding. Several are joined in this order.
POOLINGS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
    "lasttoken": lambda rows: rows[-1],
}
