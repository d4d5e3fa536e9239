"""Whatever could be called, and typed, in the release still can.

The lists were read from the released code. In signatures.txt, `=` marks a default, and a name
without brackets need only exist.
"""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import typer

from aioqnn.cli.app import app

SAMPLES = Path(__file__).with_name("samples")


def lines(name):
    return (SAMPLES / name).read_text("utf-8").splitlines()


def assert_accepts(function, released):
    names = [name.rstrip("=") for name in released if name != "*"]
    positional = names[: released.index("*")] if "*" in released else names
    required = [name for name in released if name[-1] not in "*="]
    signature = inspect.signature(function)
    assert set(names) <= set(signature.parameters)
    signature.bind(**dict.fromkeys(required))
    signature.bind(**dict.fromkeys(names))
    bound = signature.bind_partial(*positional).arguments
    assert bound == {name: name for name in positional}


@pytest.mark.parametrize("line", lines("signatures.txt"), ids=lambda line: line.split("(")[0])
def test_a_name_takes_its_released_arguments(line):
    awaited, name, parameters = re.fullmatch(r"(async )?([\w.]+)(?:\((.*)\))?", line).groups()
    found = pkgutil.resolve_name(name)
    assert inspect.iscoroutinefunction(found) == bool(awaited)
    if parameters is not None:
        assert_accepts(found, parameters.replace(",", " ").split())


@pytest.mark.parametrize("line", lines("commands.txt"), ids=lambda line: line.split(" -")[0])
def test_a_command_takes_its_released_options(line):
    command, words = typer.main.get_command(app), line.split()
    while not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    known = {name for option in command.params for name in option.opts + option.secondary_opts}
    assert set(words) <= known
