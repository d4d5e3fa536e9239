"""Random small graphs on the emulator: ``python -m benchmarks.random_graphs``, on Linux.

Each is loaded with no options, run on inputs that the check has not seen, and judged by ONNX
Runtime's CPU.
"""

from benchmarks.survey import generator, running

if __name__ == "__main__":
    parser = running.parser(__doc__)
    parser.add_argument("--count", type=int, default=1000)
    arguments = parser.parse_args()
    cases = [generator.graph(arguments.seed, number) for number in range(arguments.count)]
    with running.results_folder(arguments) as folder:
        file = folder / f"random-{arguments.seed}.jsonl"
        results = running.survey(cases, file, arguments)
    running.write(results, arguments.results)
    raise SystemExit(not running.tally("Random graphs", results))
