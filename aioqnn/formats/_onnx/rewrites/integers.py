"""Integer arithmetic and casts."""

import numpy as np

from .editor import Edit


def bytes_to_float(edit: Edit) -> str | None:
    """Where the HTP computes in float16, it casts uint8 to float32 as if it were bool.

    QAIRT 2.47 and 2.51 both do, with no error, and an image comes out all ones.
    """
    if (edit.dtype(edit.input()), edit.dtype(edit.node.output[0])) != (np.uint8, np.float32):
        return None
    return edit.cast(edit.cast(edit.input(), np.int32), np.float32)
