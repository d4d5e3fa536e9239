"""--performance, --optimization and --vtcm-mb."""

import pytest

from aioqnn._prepare.target import make_target
from aioqnn.cli import compile as compile_command

ONE_CALL = {"bench": ("-c", 1, "--calls", 1), "profile": ("--runs", 1)}


@pytest.mark.parametrize("command", ONE_CALL)
def test_a_command_that_measures_votes_for_burst_and_says_so(aioqnn, conformance, matmul, command):
    words = command, matmul.path, "--backend", conformance.path, "--no-verify", *ONE_CALL[command]
    done = aioqnn(*words, "--performance", "default")
    assert "performance mode default" in done.out and not conformance.journal("setPowerConfig")
    assert "performance mode burst" in aioqnn(*words).out
    called = [entry.function for entry in conformance.journal("setPowerConfig", "execute")]
    assert "execute" in called[called.index("setPowerConfig") :]

    conformance.fail("setPowerConfig", 1000, count=9)
    done = aioqnn(*words)
    assert done.status == 0 and "system's clocks" in done.err and "mode default" in done.out
    assert aioqnn(*words, "--performance", "burst").status != 0


def test_the_options_of_compiling_reach_the_compiler_and_a_binary_refuses_them(
    aioqnn, matmul, monkeypatch
):
    async def noting(*arguments):
        targets.append(await make_target(*arguments))
        return targets[-1]

    targets, options = [], ("--optimization", 3, "--vtcm-mb", 4)
    monkeypatch.setattr(compile_command, "make_target", noting)
    assert aioqnn("compile", matmul.path, "-o", "m.bin", "--no-verify", *options).status == 0
    given = targets[0].settings.compile_options()
    assert (given["htp_graph_finalization_optimization_mode"], given["vtcm_mb"]) == ("3", "4")
    for words in (("compile", "m.bin", "-o", "again.bin"), ("bench", "m.bin")):
        done = aioqnn(*words, *options)
        assert done.status == 2 and "already compiled, so --optimization" in done.err
