"""Puts cases through `load` and `execute`, in a process whose crash is seen, and notes each."""

import argparse
import asyncio
import json
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx.parser

import aioqnn

from .cases import TOLERANCE, Case, error, on_cpu, steps
from .forking import fork_children

_PATIENCE = 120  # seconds for one case
_SOUND = '<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
#: The outcomes that must never occur.
BAD = ("wrong", "crashed the caller", "broke")

#: Runs one case, and returns its "outcome" with anything else worth keeping.
Run = Callable[[aioqnn.Backend, Case], Awaitable[dict]]


def parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--keep", type=Path, help="a folder for results, to go on from next time")
    made.add_argument("--results", type=Path, help="write a sorted line for each case, to diff")
    made.add_argument("--again", nargs="+", default=[], help="outcomes or cases to run again")
    made.add_argument("--seed", type=int, default=0)
    made.add_argument("--turns", type=int, default=200, help="how often a compile child is used")
    return made


@contextmanager
def results_folder(arguments: argparse.Namespace) -> Iterator[Path]:
    """The folder that ``--keep`` names, or else a temporary one."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        yield folder


def survey(
    cases: Sequence[Case], file: Path, arguments: argparse.Namespace, run: Run | None = None
) -> dict[str, dict]:
    """Each case's result when loaded with no options. Those in `file` are not run again."""
    file.touch()
    for name, one in _results(file).items():
        if {name, one["outcome"]} & {"started", *arguments.again}:
            _note(file, name, outcome=None)
    while left := _left(cases, _results(file)):
        sys.stdout.flush()
        with tempfile.TemporaryDirectory() as cache:
            if not (process := os.fork()):
                _be_the_caller(left, file, cache, arguments.turns, run or _result)
            status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
        results = _results(file)
        started = [case for case in left if results.get(case.name, {}).get("outcome") == "started"]
        if started:
            _note(file, started[0].name, outcome="crashed the caller", detail=f"status {status}")
        elif status:
            raise SystemExit(f"the survey itself failed, with status {status}")
    results = _results(file)
    return {case.name: results[case.name] for case in cases}


def _left(cases: Sequence[Case], results: dict[str, dict]) -> list[Case]:
    return [case for case in cases if not results.get(case.name, {}).get("outcome")]


def _results(file: Path) -> dict[str, dict]:
    return {one["name"]: one for one in map(json.loads, file.read_text().splitlines())}


def _note(file: Path, name: str, **result: object) -> None:
    with file.open("a") as lines:
        print(json.dumps({"name": name, **result}), file=lines)


def _be_the_caller(cases: Sequence[Case], file: Path, cache: str, turns: int, run: Run) -> None:
    async def main() -> None:
        async with aioqnn.Backend() as backend:
            sound = onnx.parser.parse_model(_SOUND).SerializeToString()
            async with await backend.load(sound, verify=False):
                pass
            for case in cases:
                _note(file, case.name, outcome="started")
                try:
                    async with asyncio.timeout(_PATIENCE):
                        result = await run(backend, case)
                except Exception as failure:
                    result = {"outcome": "broke", "detail": repr(failure)}
                _note(file, case.name, **result)

    try:
        os.environ["AIOQNN_CACHE_DIR"] = cache
        logging.getLogger("aioqnn").setLevel(logging.ERROR)  # host work is counted instead
        fork_children(turns)
        asyncio.run(main())
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


async def _result(backend: aioqnn.Backend, case: Case) -> dict:
    """Load and run one case, and return its outcome with details.

    A right answer that came with a warning counts as "warned of", and a wrong one still as "wrong".
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            async with await backend.load(case.model) as context:
                graph = context.graph()
                parts = graph.parts
                outputs = await graph.execute(case.inputs)
        except aioqnn.QnnError as refusal:
            return {"outcome": "refused", "detail": str(refusal)[:400]}
    alarms = [str(one.message) for one in caught if issubclass(one.category, RuntimeWarning)]
    off = error(outputs, case.expected)
    if off <= TOLERANCE:
        outcome = "warned of" if alarms else "right"
    elif error(outputs, case.expected, only_finite=True) <= TOLERANCE or not all(
        np.isfinite(one).all() for one in case.inputs.values()
    ):
        outcome = "differs on NaN or infinity"
    elif not case.passes_on_cpu and _is_as_on_cpu(case.model, case.inputs, outputs):
        outcome = "differs as the CPU does"
    else:
        outcome = "wrong"
    on_host = [part for part in outputs.parts if part.backend == "onnxruntime"]
    notes = context.accuracy.notes[:1] if context.accuracy and off > TOLERANCE else ()
    return {
        "outcome": outcome,
        "error": off,
        "steps": steps(outputs, case.expected) if outcome == "wrong" else None,
        "whole": not on_host,
        "cpu_answered": outputs.parts != parts,
        "on_host": str(on_host)[:400] if on_host else None,
        "detail": " ".join(alarms or notes)[:400],
    }


def _is_as_on_cpu(model: bytes, inputs: dict, outputs: dict) -> bool:
    try:
        return error(outputs, on_cpu(model, inputs)) <= TOLERANCE
    except Exception:  # its errors share no base class
        return False


def tally(title: str, results: dict[str, dict]) -> bool:
    """Print how many had each outcome, and which. True if none is bad."""
    print(f"{title}: {len(results):,} cases")
    for outcome in sorted({one["outcome"] for one in results.values()}):
        names = [name for name, one in results.items() if one["outcome"] == outcome]
        if outcome != "right":
            print(f"{len(names):7,} {outcome}: {' '.join(sorted(names))}")
    right = [one for one in results.values() if one["outcome"] == "right"]
    print(f"{len(right):7,} right\n{sum(one['whole'] for one in right):7,} wholly on the NPU")
    if answered := [name for name, one in results.items() if one.get("cpu_answered")]:
        print(f"{len(answered):7,} not run as loaded: {' '.join(sorted(answered))}")
    return not any(one["outcome"] in BAD for one in results.values())


def write(results: dict[str, dict], file: Path | None) -> None:
    """Write a sorted line to `file`, if given, with each case's outcome and where it ran.

    Errors and messages are left out, since they differ between two runs that are equally good.
    """
    if file:
        places = {True: "npu", False: "host", None: "-"}
        rows = [(name, one["outcome"], places[one.get("whole")]) for name, one in results.items()]
        file.write_text("".join("\t".join(row) + "\n" for row in sorted(rows)))
