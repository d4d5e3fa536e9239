"""What the boundaries between NPU parts cost, while another thread runs Python.

The device is the conformance backend's stand-in, which sleeps and computes nothing. On a busy
machine eight sleeps overshoot far more than one, so a second figure leaves the overshoot out.
"""

import statistics
import time
from pathlib import Path

import numpy as np

from tests.conformance import Conformance
from tests.conformance.build import install
from tests.support.split import SHAPE, load, npu, split

from .harness import DISPATCHERS, backend_on, busy_python, report, run

PARTS, SECONDS, ROUNDS = 8, 0.016, 30


async def main(scratch: Path) -> None:
    cuts = [npu(f"t{n + 1} = Neg t{n}", binary=n) for n in range(PARTS)]
    model = await split(cuts, "t0", f"t{PARTS}")
    qnn, x = Conformance(install(scratch)), np.ones(SHAPE, np.float32)
    qnn.mode("blocking")
    whole, exact = {}, {}
    for dispatcher in DISPATCHERS:
        async with backend_on(dispatcher, qnn.path) as backend:
            one = await backend.load(bytes(model.binaries[0].binary.data or b""))
            graphs = {1: one.graph(), PARTS: (await load(backend, model)).graph()}
            times: dict[int, list[tuple[float, float]]] = {count: [] for count in graphs}
            with busy_python():
                for _ in range(ROUNDS):
                    for count, graph in graphs.items():
                        qnn.hollow(SECONDS / count)
                        busy, start = backend.statistics().busy_time, time.perf_counter()
                        await graph.execute(x)
                        took = time.perf_counter() - start
                        times[count].append((took, backend.statistics().busy_time - busy))
        took = {count: statistics.median(row[0] for row in times[count]) for count in times}
        ours = {count: statistics.median(a - b for a, b in times[count]) for count in times}
        whole[dispatcher] = took[PARTS] / took[1]
        exact[dispatcher] = (SECONDS + ours[PARTS]) / (SECONDS + ours[1])
    report("8 NPU parts of 2 ms ÷ one of 16 ms, beside busy Python", whole, "≤ 1.15")
    report("The same, counting 16 ms for the time inside the device", exact)


if __name__ == "__main__":
    run(main)
