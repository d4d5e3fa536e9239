import json
import os

import pytest

from aioqnn._subprocess import run as child
from aioqnn.cli import probes
from tests.support import needs


def check(name, library):
    return probes.in_backend(probes.CHECKS[name], library, None)


def test_the_emulator_is_described_for_a_bug_report(aioqnn, monkeypatch, tmp_path):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(tmp_path / "models"))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=secret")
    monkeypatch.setenv("AIOQNN_SERVE_TOKEN", "secret")
    done = aioqnn("doctor")
    assert done.status == 0, done.out
    lines = [" ".join(line.split()) for line in done.out.splitlines()]
    for start in (
        f"cache ~{os.sep}models",
        "SoC SC8380XP, emulated",
        "dispatcher ",
        "execute ok",
        "executeAsync not offered",
        "abort not offered",
        "timeout not offered",
        "profiling ok",
        "shared memory not offered",
    ):
        assert any(line.startswith(start) for line in lines), start
    assert str(tmp_path) not in done.out
    assert "secret" not in done.out
    assert "\n\nThis is the emulator" in done.out


def test_the_checks_fit_the_cpu_backend():
    cpu = str(needs.old_sdk() / "libQnnCpu.so")
    found = {name: check(name, cpu).result for name in probes.CHECKS}
    assert [name for name in found if found[name] != "not offered"] == ["execute", "profiling"]
    assert "failed" not in found.values()


def test_without_a_backend_the_report_still_comes(aioqnn):
    done = aioqnn("doctor", "--backend", "hta", "--json")
    report = json.loads(done.out)
    assert (done.status, report["backend"], report["checks"]) == (4, None, {})
    assert "Looked in" in report["error"]
    assert "htp" in report["libraries"]
    assert "Looked in:\n  " in aioqnn("doctor", "--backend", "hta").out


@pytest.mark.parametrize("name", ["executeAsync", "abort", "timeout"])
def test_a_backend_that_offers_it_all(conformance, name):
    conformance.mode("async-signals")
    conformance.delay("execute", 0 if name == "executeAsync" else 0.3)
    result, detail = check(name, conformance.path)
    assert result == "ok", detail


@pytest.mark.parametrize("name", ["executeAsync", "abort", "timeout"])
def test_a_claim_that_is_refused(conformance, name):
    conformance.mode("blocking-signals")
    conformance.set(refuse_signals=True)
    conformance.claim(304, value=name == "executeAsync")
    result, detail = check(name, conformance.path)
    assert (result, detail.partition(";")[0]) == ("not offered", "it is claimed, but refused")


def test_a_signal_that_stops_nothing_is_a_failure(conformance):
    conformance.mode("blocking-signals")
    conformance.delay("execute:end", 0.2)  # too late for a signal
    assert check("timeout", conformance.path).result == "failed"


def test_a_crash_and_a_hang_are_findings(aioqnn, conformance, monkeypatch):
    script = """
conformance.mode("async")
conformance.hang("graphExecuteAsync")
conformance.fail("graphExecute", CRASH)
"""
    for folder in conformance.environment(script)["PYTHONPATH"].split(os.pathsep)[::-1]:
        monkeypatch.syspath_prepend(folder)  # the children search where this process does
    monkeypatch.setattr(probes, "CHECKS", dict([*probes.CHECKS.items()][:2]))
    run = child.run

    def timed_only_where_it_hangs(*arguments, timeout):
        assert timeout == 2
        hangs = probes.execute_async in arguments  # a busy machine must not fail the others
        return run(*arguments, timeout=timeout if hangs else None)

    monkeypatch.setattr(child, "run", timed_only_where_it_hangs)
    done = aioqnn("doctor", "--backend", conformance.path, "--json", "--patience", 2)
    checks = json.loads(done.out)["checks"]
    assert (done.status, [each["result"] for each in checks.values()]) == (1, ["failed"] * 2)
    assert "crashed" in checks["execute"]["detail"]
    assert "hung" in checks["executeAsync"]["detail"]
