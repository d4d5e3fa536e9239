"""Builds the C dispatch core. Without a working compiler the install goes on without it."""

import sys
from pathlib import Path

from cffi import FFI
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("aioqnn/_dispatch/c")
MODULE = "aioqnn._dispatch._core"

# cffi lets go of the GIL around every call, and getting it back from a busy thread takes 5 ms.
# The core's calls are short, so they keep it; the long ones are called through pointers.
PREAMBLE = """
#include "api.h"
#include "convert.h"
#undef Py_BEGIN_ALLOW_THREADS
#undef Py_END_ALLOW_THREADS
#define Py_BEGIN_ALLOW_THREADS {
#define Py_END_ALLOW_THREADS }
"""


def write_glue(path):
    """The C file between Python and the core. .ci/emulation/common.sh calls this too."""
    ffi = FFI()
    for header in ("api.h", "convert.h"):
        ffi.cdef((SOURCES / header).read_text("ascii"))
    ffi.set_source(MODULE, PREAMBLE)
    ffi.emit_c_code(str(path))


class BuildCore(build_ext):
    def build_extension(self, ext):
        glue = Path(self.build_temp, "_core.c")
        glue.parent.mkdir(parents=True, exist_ok=True)
        write_glue(glue)
        written = ext.sources
        ext.sources = [*written, str(glue)]
        try:
            super().build_extension(ext)
        finally:
            ext.sources = written


windows = sys.platform == "win32"
core = Extension(
    MODULE,
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    include_dirs=[SOURCES.as_posix()],
    libraries=["ws2_32"] if windows else ["pthread"],
    extra_compile_args=[] if windows else ["-fvisibility=hidden"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    optional=True,
)

if __name__ == "__main__":
    setup(
        ext_modules=[core],
        cmdclass={"build_ext": BuildCore},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
