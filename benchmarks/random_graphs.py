"""Random small graphs on the emulator: ``python -m benchmarks.random_graphs``, on Linux.

Each is loaded with the defaults, run on inputs that the check has not seen, and judged by ONNX
Runtime's CPU. An alarm counts as false if the model is right on those inputs.
"""

import tempfile
from pathlib import Path

from benchmarks.survey import generator, running

if __name__ == "__main__":
    parser = running.parser(__doc__)
    parser.add_argument("--count", type=int, default=1000)
    arguments = parser.parse_args()
    cases = [generator.graph(arguments.seed, number) for number in range(arguments.count)]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        file = folder / f"random-{arguments.seed}.jsonl"
        results = running.survey(cases, lambda _: {}, file, arguments)
    is_sound = running.tally("Random graphs", results, unnamed=("right",))
    false = sum(one["outcome"] == "right, and warned of" for one in results.values()) / len(results)
    print(f"{false:.1%} false alarms (target: at most 2%)")
    raise SystemExit(not is_sound or false > 0.02)
