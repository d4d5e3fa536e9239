"""What `import aioqnn` adds to the imports of its dependencies."""

import os
import statistics
import subprocess
import sys
import tempfile

from .harness import report

PROGRAM = """
from time import perf_counter as now
start = now()
import asyncio, anyio.lowlevel, cffi, numpy.typing, opentelemetry.metrics, opentelemetry.trace
middle = now()
import aioqnn
print(middle - start, now() - middle)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:  # an installed package has its bytecode too
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", PROGRAM]
        runs = [subprocess.check_output(command, env=env).split() for _ in range(21)]
    theirs, ours = (statistics.median(float(run[part]) for run in runs) * 1e3 for part in (0, 1))
    report("importing, ms", {"dependencies": theirs, "aioqnn": ours}, "aioqnn < 50", digits=0)


if __name__ == "__main__":
    main()
