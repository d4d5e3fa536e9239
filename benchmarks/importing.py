"""What `import aioqnn` adds to its dependencies, and what the first open leaves to a worker."""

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
end = now()
for name in aioqnn.backend._ONCE_OPEN:
    __import__(name)
print(middle - start, end - middle, now() - end)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:  # an installed package has its bytecode too
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", PROGRAM]
        runs = [subprocess.check_output(command, env=env).split() for _ in range(21)]
    names = ("dependencies", "aioqnn", "at the first open")
    times = {
        name: statistics.median(float(run[part]) for run in runs) * 1e3
        for part, name in enumerate(names)
    }
    report("importing, ms", times, "aioqnn < 50", digits=0)


if __name__ == "__main__":
    main()
