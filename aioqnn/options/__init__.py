"""Typed settings for each backend.

    options = HtpOptions(vtcm_mb=8, optimization=3, performance="burst")
    async with aioqnn.Backend("htp", options=options) as backend:
        context = await backend.load("model.bin", options=HtpOptions(graphs=["decoder"]))

Options given to `load` or `create_context` override those given to the `Backend`, field by field.
One that applies to the whole backend cannot be changed there, and raises `InputError`. A field that
is ``None`` in both keeps its default.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._base import CustomConfig, Options
    from ._cpu import CpuOptions
    from ._dsp import DspOptions
    from ._gpu import GpuOptions
    from ._hta import HtaOptions
    from ._htp import HtpOptions, SpillFillGroup
    from ._package import OpPackage

__all__ = [
    "CpuOptions",
    "CustomConfig",
    "DspOptions",
    "GpuOptions",
    "HtaOptions",
    "HtpOptions",
    "OpPackage",
    "Options",
    "SpillFillGroup",
]

# Making a dataclass takes most of a millisecond, so each is made when first named.
_MODULES = {
    "CpuOptions": "_cpu",
    "CustomConfig": "_base",
    "DspOptions": "_dsp",
    "GpuOptions": "_gpu",
    "HtaOptions": "_hta",
    "HtpOptions": "_htp",
    "OpPackage": "_package",
    "Options": "_base",
    "SpillFillGroup": "_htp",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)

    def __dir__():
        return __all__
