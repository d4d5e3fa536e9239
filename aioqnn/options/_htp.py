"""Options of the HTP backend, the NPU."""

# ruff: noqa: RUF009  (setting() makes a field, not a shared default)

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .._qnn.power import MODES, PerformanceMode
from .._qnn.socs import soc_number
from ._base import Level, Options, setting
from ._checks import between, flag, instance_of, one_of, text
from ._structs import tagged

_WEIGHT_SHARING = 1
_OPTIMIZATION, _PRECISION, _VTCM_MB, _HVX_THREADS = 1, 2, 3, 6
_FINALIZE_OPTIMIZATION_FLAG = 3
_PRECISIONS = {"float32": 0, "float16": 1}


@dataclass(frozen=True)
class SpillFillGroup:
    """A group of contexts that share one spill-fill buffer, the NPU's scratch memory.

    Contexts whose ``HtpOptions.spill_fill`` has the same ``name`` share a buffer of ``size`` bytes,
    which must cover the largest need among them. Their calls run one at a time.
    """

    name: str
    size: int

    def __post_init__(self) -> None:
        text("SpillFillGroup.name", self.name)
        object.__setattr__(self, "size", between(1, 2**40)("SpillFillGroup.size", self.size))


@dataclass(frozen=True, kw_only=True, repr=False)
class HtpOptions(Options):
    """Options of the NPU.

    For the `Backend` only:

    - ``soc``: the chip to compile for, as `Backend`'s own ``soc``.
    - ``architecture``: the Hexagon version to compile for, such as 73. It must be that of ``soc``.
    - ``device_id``, ``core_id``: which NPU and core to use; see ``backend.device.platform()``.
    - ``signed_process``: run in a signed process domain.
    - ``performance``: the power mode to start in, which ``device.set_performance`` replaces and
      a ``device.performance`` block overrides.
    - ``optrace``: add the NPU's own trace to detailed profiles.

    For a context:

    - ``weight_sharing``: store once the weights that composed graphs have in common.
    - ``spill_fill``: share scratch memory with other loaded contexts.

    For a graph that is compiled or composed (a context binary has them built in):

    - ``vtcm_mb``: on-chip memory to use, in MB; 0 is all that the chip has.
    - ``optimization``: 1 compiles fastest and 3 runs fastest.
    - ``precision``: what float32 tensors are computed in, on chips that have the choice.
    - ``hvx_threads``: vector threads to use. ONNX Runtime's QNN provider cannot set this, so it
      raises `UnsupportedError` when that provider compiles an ONNX model.
    """

    soc: int | str | None = setting("device", lambda _, value: soc_number(value))
    architecture: int | None = setting("device", one_of((68, 69, 73, 75, 79, 81, 85)))
    device_id: int | None = setting("device", between(0, 255))
    core_id: int | None = setting("device", between(0, 255))
    signed_process: bool | None = setting("device", flag)
    performance: PerformanceMode | None = setting("device", one_of(MODES))
    optrace: bool | None = setting("backend", flag)
    weight_sharing: bool | None = setting("context", flag)
    spill_fill: SpillFillGroup | None = setting("context", instance_of(SpillFillGroup))
    vtcm_mb: int | None = setting("graph", between(0, 64))
    optimization: Literal[1, 2, 3] | None = setting("graph", between(1, 3))
    precision: Literal["float32", "float16"] | None = setting("graph", one_of(_PRECISIONS))
    hvx_threads: int | None = setting("graph", between(1, 8))

    _backend = "htp"

    def _structs(self, level: Level) -> Iterator[bytes]:
        # The device's structs and the spill-fill group's need more than these fields: see Settings.
        if level == "context" and self.weight_sharing is not None:
            yield tagged(_WEIGHT_SHARING, 8, "?", self.weight_sharing)
        if level != "graph":
            return
        if self.optimization is not None:
            yield tagged(_OPTIMIZATION, 8, "If", _FINALIZE_OPTIMIZATION_FLAG, self.optimization)
        if self.precision is not None:
            yield tagged(_PRECISION, 8, "I", _PRECISIONS[self.precision])
        if self.vtcm_mb is not None:
            yield tagged(_VTCM_MB, 8, "I", self.vtcm_mb)
        if self.hvx_threads is not None:
            yield tagged(_HVX_THREADS, 8, "Q", self.hvx_threads)

    def _provider_options(self) -> dict[str, tuple[str, str]]:
        return {
            "architecture": ("htp_arch", str(self.architecture)),
            "device_id": ("device_id", str(self.device_id)),
            "optimization": ("htp_graph_finalization_optimization_mode", str(self.optimization)),
            "optrace": ("profiling_level", "optrace" if self.optrace else "off"),
            "precision": ("enable_htp_fp16_precision", "1" if self.precision == "float16" else "0"),
            "vtcm_mb": ("vtcm_mb", str(self.vtcm_mb)),
        }
