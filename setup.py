"""Builds the C dispatch core: with the system's compiler, or else with Zig from PyPI.

If both fail, the install goes on without the core, and leaves the reason for `aioqnn doctor`.
"""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from cffi import FFI
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError, CompileError

SOURCES = Path("aioqnn/_dispatch/c")
MODULE = "aioqnn._dispatch._core"
LIMITED_API = "0x030B0000"
FAILURE = "build-failure.txt"  # aioqnn/_dispatch/extension.py reads it

ZIGLANG = "ziglang>=0.17,<0.18"
NO_DOWNLOAD = "AIOQNN_NO_COMPILER_DOWNLOAD"
WINDOWS_TARGETS = {"win-amd64": "x86_64-windows-gnu", "win-arm64": "aarch64-windows-gnu"}
MOST_SECONDS = 900

# cffi lets go of the GIL around every call, and getting it back from a busy thread takes 5 ms.
# The core's calls are short, so they keep it; the long ones are called through pointers.
PREAMBLE = """
#include "api.h"
#include "convert.h"
#include "module.h"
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
    # aioqnn/_dispatch/extension.py knows by this that a checkout's build is out of date.
    checksum = runpy.run_path(str(SOURCES.with_name("checksum.py")))["checksum_of"](SOURCES)
    ffi.cdef("#define AQ_CHECKSUM ...")
    ffi.set_source(MODULE, f"{PREAMBLE}#define AQ_CHECKSUM {checksum}u\n")
    ffi.emit_c_code(str(path))


def run(doing, *command, **variables):
    """Run a program, and raise `CompileError` with the end of its output if it fails."""
    try:
        done = subprocess.run(
            [str(word) for word in command],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=MOST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CompileError(f"{doing} did not finish in {MOST_SECONDS} s") from None
    except OSError as error:
        raise CompileError(f"{doing} failed: {error}") from None
    if done.returncode:
        print(done.stdout)
        lines = done.stdout.strip().splitlines()
        errors = [line for line in lines if "error" in line.lower()] or lines or ["no output"]
        # An index's address may hold a password, and `aioqnn doctor` prints this.
        last = re.sub(r"\w+://\S+", "<address>", errors[-1].strip())
        raise CompileError(f"{doing} failed: {last[:300]}")


def find_zig(scratch):
    """The path of Zig, which is downloaded into `scratch` unless ziglang is installed.

    As a requirement of the build, a download that failed would end the whole install.
    """
    if installed := importlib.util.find_spec("ziglang"):
        return Path(installed.origin).with_name("zig")
    if os.environ.get(NO_DOWNLOAD, "") not in ("", "0"):
        raise CompileError(f"{NO_DOWNLOAD} is set, so ziglang was not downloaded")
    print(f"No C compiler works. Downloading {ZIGLANG}, unless you set {NO_DOWNLOAD}=1.")
    wanted = "--only-binary", ":all:", "--no-deps", "--target", scratch / "zig", ZIGLANG
    if uv := os.environ.get("UV"):  # uv sets it, and makes environments that have no pip
        run("downloading ziglang", uv, "pip", "install", "--python", sys.executable, *wanted)
    else:
        # pip hides itself from a build through PYTHONPATH, which -E ignores.
        pip = sys.executable, "-E", "-m", "pip", "install", "--no-compile", "--retries", "1"
        run("downloading ziglang", *pip, *wanted, PYTHONNOUSERSITE="", PIP_USER="0")
    return scratch / "zig/ziglang/zig"


def build_with_zig(output, platform, include, libraries):
    """Compile and link the core for a Python. .ci/ calls this too.

    `platform` is as `sysconfig` names it, `include` holds Python.h and `libraries` python3.lib.
    """
    if platform in WINDOWS_TARGETS:
        # Python's headers before 3.12 take only MSVC's word that Windows is of 64 bits.
        flags = ["-target", WINDOWS_TARGETS[platform], "-DMS_WIN64=", "-lws2_32"]
        flags.append(Path(libraries, "python3.lib"))
    else:
        # Zig would use all that this processor has, and the wheel may be copied to another.
        flags = ["-mcpu=baseline", "-fPIC", "-fvisibility=hidden", "-lpthread"]
    flags += ["-O3", "-s", "-DNDEBUG", f"-DPy_LIMITED_API={LIMITED_API}"]
    flags += [f"-I{SOURCES}", f"-I{include}"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        zig, cache = find_zig(scratch), os.environ.get("ZIG_GLOBAL_CACHE_DIR", folder)
        write_glue(glue := scratch / "_core.c")
        built = scratch / Path(output).name  # for Windows, Zig writes more files beside it
        command = (
            zig,
            "cc",
            "-shared",
            *sorted(SOURCES.glob("*.c")),
            glue,
            *flags,
            "-o",
            built,
        )
        caches = dict.fromkeys(["ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"], cache)
        run("building with Zig", *command, **caches)
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(built, output)


class BuildCore(build_ext):
    failure = None

    def run(self):
        super().run()
        note = Path(self.get_ext_fullpath(MODULE)).with_name(FAILURE)
        note.unlink(missing_ok=True)
        if self.failure:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(self.failure, "utf-8")

    def build_extension(self, ext):
        include = sysconfig.get_path("include")
        try:
            if not any(Path(one, "Python.h").exists() for one in [include, *self.include_dirs]):
                raise CompileError("Python's headers are missing (on Debian, install python3-dev)")
            if self.compiler_works():
                self.build_with_compiler(ext)
                return
            try:
                libraries = Path(sys.base_exec_prefix, "libs")
                build_with_zig(self.get_ext_fullpath(MODULE), self.plat_name, include, libraries)
            except (CompileError, OSError) as error:
                raise CompileError(f"no C compiler works, and {error}") from None
        except (BaseError, CCompilerError) as error:
            self.failure = str(error)
            raise  # the extension is optional, so setuptools warns and goes on

    def compiler_works(self):
        probe = Path(self.build_temp, "probe.c")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_text("#include <stdlib.h>\nint probe(void) { return rand(); }\n")
        try:
            objects = self.compiler.compile([str(probe)], output_dir=self.build_temp)
            self.compiler.link_shared_object(objects, "probe.library", self.build_temp)
        except (BaseError, CCompilerError, OSError):
            return False
        return True

    def build_with_compiler(self, ext):
        write_glue(glue := Path(self.build_temp, "_core.c"))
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
    define_macros=[("Py_LIMITED_API", LIMITED_API)],
    py_limited_api=True,
    optional=True,
)

if __name__ == "__main__":
    setup(
        ext_modules=[core],
        cmdclass={"build_ext": BuildCore},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
