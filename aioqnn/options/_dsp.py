"""Options of the DSP backend, for Hexagon before the HTP."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ._base import Level, Options, setting
from ._checks import between, flag, one_of
from ._structs import tagged

_FOLD_RELU_OFF, _SIGNED_PROCESS, _ARCHITECTURE = 0, 2, 3
_OPTIMIZATION, _ENCODING = 1, 2
_FINALIZE_OPTIMIZATION_FLAG = 3
_ENCODINGS = {"dynamic": 1, "static": 2}


@dataclass(frozen=True, kw_only=True, repr=False)
class DspOptions(Options):
    """Options of the DSP backend.

    For the `Backend` only: ``architecture`` is the Hexagon version, ``signed_process`` runs in a
    signed process domain, and ``fold_relu`` merges a ReLU into the convolution before it.

    For a graph: ``optimization`` goes from 1 to 3, and ``encoding`` says whether quantization
    ranges are the model's own or found at each run.
    """

    architecture: int | None = setting("backend", one_of((65, 66, 68, 69, 73)))
    signed_process: bool | None = setting("backend", flag)
    fold_relu: bool | None = setting("backend", flag)
    optimization: Literal[1, 2, 3] | None = setting("graph", between(1, 3))
    encoding: Literal["dynamic", "static"] | None = setting("graph", one_of(_ENCODINGS))

    _backend = "dsp"

    def _structs(self, level: Level) -> Iterator[bytes]:
        if level == "backend":
            if self.architecture is not None:
                yield tagged(_ARCHITECTURE, 4, "I", self.architecture)
            if self.signed_process is not None:
                yield tagged(_SIGNED_PROCESS, 4, "?", self.signed_process)
            if self.fold_relu is not None:
                yield tagged(_FOLD_RELU_OFF, 4, "?", not self.fold_relu)
        elif level == "graph":
            if self.optimization is not None:
                yield tagged(_OPTIMIZATION, 4, "If", _FINALIZE_OPTIMIZATION_FLAG, self.optimization)
            if self.encoding is not None:
                yield tagged(_ENCODING, 4, "I", _ENCODINGS[self.encoding])
