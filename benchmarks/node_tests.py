"""ONNX's node tests on the emulator: ``python -m benchmarks.node_tests``, on Linux.

Each is loaded with the defaults. Those that ONNX Runtime's CPU passes are then loaded with
``fallback="cpu"`` and their inputs as `verify`. The right answers are the tests' own.
"""

import pickle
import random
import tempfile
from pathlib import Path

from benchmarks.survey import onnx_cases, running
from benchmarks.survey.cases import Case

#: Cases that have more than one right answer.
RANDOM = ("bernoulli", "training_dropout")
#: Cases whose outputs are quantized codes.
CODES = ("qlinear", "quantizelinear", "dynamicquantizelinear")


def collected(folder: Path, ops: int | None, seed: int) -> list[Case]:
    """In a seeded order, so that the start of a run is a fair sample."""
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
        if result["outcome"] == "silently wrong" and name.startswith(RANDOM):
            result["outcome"] = "random"
        elif result["outcome"] == "silently wrong" and name.startswith(CODES):
            result["outcome"] = "one step off" if result["steps"] <= 1 else "silently wrong"


def with_fallback(case: Case) -> dict:
    return {"fallback": "cpu", "verify": case.inputs}


def main(folder: Path, arguments) -> bool:
    cases = collected(folder, arguments.ops, arguments.seed)[: arguments.count]
    default = running.survey(cases, lambda _: {}, folder / "default.jsonl", arguments)
    excuse(default)
    is_sound = running.tally("By default", default, unnamed=("right", "refused"))

    # What is within the check's own 1%, with no warning, would be compiled to the same binary.
    passing = [case for case in cases if case.passes_on_cpu]
    results = {case.name: default[case.name] for case in passing}
    rest = [
        case
        for case in passing
        if results[case.name]["outcome"] != "right" or results[case.name]["error"] > 0.01
    ]
    results |= running.survey(rest, with_fallback, folder / "fallback.jsonl", arguments)
    excuse(results)
    is_sound &= running.tally("With fallback, of those the CPU passes", results, unnamed=("right",))
    right = [one for one in results.values() if one["outcome"].startswith("right")]
    print(f"{len(right):7,} right in all, {sum(one['whole'] for one in right):,} wholly on the NPU")
    return is_sound


if __name__ == "__main__":
    parser = running.parser(__doc__)
    parser.add_argument("--ops", type=int, help="only the tests of this many ops")
    parser.add_argument("--count", type=int, help="only this many tests")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        raise SystemExit(not main(folder, arguments))
