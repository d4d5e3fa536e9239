"""Installed outside the checkout, in each way that people install, the demo runs.

The new environments borrow this one's dependencies, so nothing is downloaded.
"""

import json
import os
import shutil
import site
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.product.processes import call, python
from tests.support import needs

PROJECT = ["pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"]
# Without bytecode, each of the demo's processes would compile the package again.
ISOLATED = {"PYTHONPATH": None, "AIOQNN_DISPATCH": None, "PYTHONDONTWRITEBYTECODE": None}
REPORT = """
import asyncio, aioqnn

async def main():
    async with aioqnn.Backend() as backend:
        print(aioqnn.__file__, backend.info.dispatcher, sep="\\n", file=open("report", "w"))

asyncio.run(main())
from aioqnn._dispatch.extension import why_unused
print(why_unused(), file=open("reason", "w"))
"""


def succeed(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the project, with nothing that was built in it."""
    built = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")
    shutil.copytree(needs.ROOT / "aioqnn", tmp_path / "source/aioqnn", ignore=built)
    for name in PROJECT:
        shutil.copy(needs.ROOT / name, tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def compiler():
    if os.name != "nt":
        needs.program("cc", "install a C compiler")


@pytest.fixture
def install_and_run_demo(tmp_path):
    """Gives the dispatcher that the installed package uses."""
    home = tmp_path / "environment"
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def run(program, *arguments, **variables):
        found = shutil.which(program, path=paths["scripts"])
        return succeed(call(found, *arguments, cwd=tmp_path, **ISOLATED, **variables))

    def install_and_run_demo(target, **variables):
        options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"]
        run("python", "-m", "pip", "install", "--no-compile", *options, target, **variables)
        models = json.loads(run("aioqnn", "demo", "--json"))["models"]
        assert [model["correct"] for model in models.values()] == [True, True]
        run("python", "-c", REPORT)
        location, dispatcher = (tmp_path / "report").read_text().splitlines()
        assert Path(location).is_relative_to(home)
        return dispatcher

    return install_and_run_demo


def test_from_a_wheel_built_from_the_sdist(source, compiler, install_and_run_demo):
    succeed(python("-m", "build", "--no-isolation", cwd=source, **ISOLATED))
    (wheel,) = source.glob("dist/*.whl")
    assert "-cp311-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    files = (path for path in (source / "aioqnn").rglob("*") if path.is_file())
    wanted = {path.relative_to(source).as_posix() for path in files}
    assert {name for name in wanted - packed if not name.startswith("aioqnn/_dispatch/c/")} == set()
    assert install_and_run_demo(wheel) == "c"


def test_from_a_git_url(source, compiler, install_and_run_demo):
    git = needs.program("git", "install git")
    shutil.copy(needs.ROOT / ".gitignore", source)
    who = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    for step in (["init"], ["add", "."], [*who, "commit", "-m", "Test"]):
        succeed(call(git, *step, cwd=source))
    # The test of the wheel builds with the usual flags, which take longer.
    assert install_and_run_demo(f"git+{source.as_uri()}", CFLAGS="-O0") == "c"


@pytest.mark.skipif(os.name == "nt", reason="MSVC does not read CC")
def test_without_a_compiler(source, install_and_run_demo):
    """With no index, the download of Zig fails. .ci/no-compiler tries one that works."""
    assert install_and_run_demo(source, CC="false", PIP_NO_INDEX="1", UV=None) == "python"
    reason = (source.parent / "reason").read_text()
    assert "no C compiler works, and downloading ziglang failed: ERROR" in reason
