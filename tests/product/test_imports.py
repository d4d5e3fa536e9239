"""`lint-imports` keeps the layers in order. This looks inside them too, file by file."""

import graphlib

import grimp
import pytest


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count."""
    graph = grimp.build_graph("aioqnn", cache_dir=None)
    importers = {name: graph.find_modules_that_directly_import(name) for name in graph.modules}
    assert "aioqnn" in importers["aioqnn.builder"]  # late or type-only, so those are seen
    try:
        graphlib.TopologicalSorter(importers).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(error.args[1]), pytrace=False)
