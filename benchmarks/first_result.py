"""One new process for `benchmarks.guarding`: all-MiniLM-L6-v2's first result, in one of four ways.

It prints a line once it has the result, and then its memory at rest. Each way imports only what
its own users would.
"""

import asyncio
import os
import sys
from pathlib import Path

import numpy as np

#: "A cat sat on the mat, and the dog slept by the door."
IDS = [
    101,
    1037,
    4937,
    2938,
    2006,
    1996,
    13523,
    1010,
    1998,
    1996,
    3899,
    7771,
    2011,
    1996,
    2341,
    102,
]
DIMS = {"batch_size": 1, "sequence_length": len(IDS)}
INPUTS = {
    "input_ids": np.int64([IDS]),
    "attention_mask": np.ones((1, len(IDS)), np.int64),
    "token_type_ids": np.zeros((1, len(IDS)), np.int64),
}
OPTIONS = {"no dims": {}, "dims": {"dims": DIMS}, "unchecked": {"dims": DIMS, "verify": False}}
#: The CPU's copy of a model is dropped two seconds after a comparison.
REST = 2.5


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def announce(who: str) -> None:
    """Say who gave the result, and the CPU time so far of this process and its children."""
    print(who, sum(os.times()[:4]), flush=True)


def on_provider(model: str) -> None:
    from .harness import ort_session

    ort_session(Path(model), dims=DIMS).run(None, INPUTS)
    announce("QNNExecutionProvider")


async def on_aioqnn(model: str, way: str, *, rests: bool) -> None:
    import aioqnn

    before = resident()
    if rests:
        import onnxruntime  # noqa: F401
    imported = resident() - before
    async with aioqnn.open_graph(model, **OPTIONS[way]) as graph:
        outputs = await graph.execute(INPUTS)
        announce("+".join({part.backend for part in outputs.parts}))
        if rests:
            await graph.ready()
            await asyncio.sleep(REST)
            print(resident() - imported, flush=True)


if __name__ == "__main__":
    model, way, *rest = sys.argv[1:]
    if way == "provider":
        on_provider(model)
    else:
        asyncio.run(on_aioqnn(model, way, rests=bool(rest)))
