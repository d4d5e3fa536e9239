"""The manual's code runs, its commands exist, and its links lead somewhere."""

import re
import shlex

import pytest
import typer

from aioqnn.cli.app import app
from tests.product import run_page
from tests.product.processes import python
from tests.support import models
from tests.support.jaeger import otlp_receiver
from tests.support.needs import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [page for page in PAGES if any(runs for _, runs in run_page.blocks(page, "python"))]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def prose(page):
    return run_page.FENCE.sub("", page.read_text("utf-8"))


@each(WITH_CODE)
def test_the_code_runs(page, tmp_path):
    models.matmul(tmp_path / "model.onnx")
    with otlp_receiver() as receiver:
        done = python(
            run_page.__file__, page, cwd=tmp_path, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url
        )
    assert done.returncode == 0, done.stderr


@each(PAGES)
def test_the_fragments_are_python(page):
    for source, _ in run_page.blocks(page, "python"):
        assert run_page.compiled(source, page)


@each(PAGES)
def test_the_commands_and_their_options_exist(page):
    for language in ("sh", "bash", "shell", "console"):
        for source, _ in run_page.blocks(page, language):
            for line in re.findall(r"(?:^|\s)aioqnn ([a-z].*)", source.replace("\\\n", " ")):
                words = shlex.split(re.split(r" [|&;>]", line)[0], comments=True)
                command = typer.main.get_command(app)
                while words and words[0] in getattr(command, "commands", ()):
                    command = command.commands[words.pop(0)]
                assert command.name != "aioqnn", line
                known = {name for option in command.params for name in option.opts}
                used = {word.split("=")[0] for word in words if word.startswith("-")}
                assert used <= {"--help", *known}, line


@each(PAGES)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(README)] == []
