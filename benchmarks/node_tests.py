"""ONNX's node tests on the emulator: ``python -m benchmarks.node_tests``, on Linux.

Each test that ONNX Runtime's CPU passes is loaded with no options, and run once. The right answers
are the tests' own.
"""

import pickle
import random
from pathlib import Path

from benchmarks.survey import onnx_cases, running
from benchmarks.survey.cases import Case

#: Cases that have more than one right answer.
RANDOM = ("bernoulli", "training_dropout")
#: Cases whose outputs are quantized codes.
CODES = ("qlinear", "quantizelinear", "dynamicquantizelinear")


def collected(folder: Path, ops: int | None, seed: int) -> list[Case]:
    """ONNX's node tests, for all ops or for a random choice of `ops` of them.

    They are shuffled by `seed`, so that the start of a run is a fair sample.
    """
    chance, modules = random.Random(seed), onnx_cases.modules()
    file = folder / f"cases-{ops or 'all'}-{seed}.pickle"
    if not file.exists():
        cases = onnx_cases.cases(chance.sample(modules, ops) if ops else modules)
        file.write_bytes(pickle.dumps(list(cases)))
    cases = sorted(pickle.loads(file.read_bytes()), key=lambda case: case.name)
    random.Random(seed).shuffle(cases)
    return cases


def excuse(results: dict[str, dict]) -> None:
    for name, result in results.items():
        if result["outcome"] == "wrong" and name.startswith(RANDOM):
            result["outcome"] = "random"
        elif result["outcome"] == "wrong" and name.startswith(CODES):
            result["outcome"] = "one step off" if result["steps"] <= 1 else "wrong"


def main(folder: Path, arguments) -> bool:
    cases = collected(folder, arguments.ops, arguments.seed)
    cases = [case for case in cases if case.passes_on_cpu or arguments.all][: arguments.count]
    results = running.survey(cases, folder / "node-tests.jsonl", arguments)
    excuse(results)
    running.write(results, arguments.results)
    passing = {case.name: results.pop(case.name) for case in cases if case.passes_on_cpu}
    is_sound = running.tally("Those that the CPU passes", passing)
    if results:
        is_sound &= running.tally("The others", results)
    return is_sound


if __name__ == "__main__":
    parser = running.parser(__doc__)
    parser.add_argument("--ops", type=int, help="only the tests of this many ops")
    parser.add_argument("--count", type=int, help="only this many tests")
    parser.add_argument("--all", action="store_true", help="also those that the CPU fails")
    arguments = parser.parse_args()
    with running.results_folder(arguments) as folder:
        raise SystemExit(not main(folder, arguments))
