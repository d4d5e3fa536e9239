"""What each size of all-MiniLM-L6-v2 costs in memory, and what padding does to its answer.

    python -m benchmarks.sizes [LENGTH...]

Memory is the growth of this process's resident set, so this needs Linux. On a device, some of
a model's memory is the NPU's and is not counted.
"""

import asyncio
import sys

import numpy as np
import onnxruntime

import aioqnn
from aioqnn._model.options import DEFAULTS
from aioqnn._prepare.choice import prepare_any
from aioqnn._prepare.load import identify
from aioqnn._prepare.target import make_target
from benchmarks import real_models
from benchmarks.harness import kilobytes
from benchmarks.survey.cases import cosine


async def main(lengths):
    model, dims = real_models.path("minilm"), {"batch_size": 1, "sequence_length": lengths}
    target = await make_target("htp", None)
    found = identify(model, target, None, DEFAULTS)
    compiled = await prepare_any(
        found, target, name="minilm", dims=dims, pad=None, options=DEFAULTS
    )
    async with aioqnn.Backend() as backend:
        print("length  binary MB  resident MB once loaded")
        kept = []
        for (length,), one in compiled.models.items():
            before = kilobytes("VmRSS")
            kept.append(await backend.load(model, dims=dims | {"sequence_length": length}))
            grown = (kilobytes("VmRSS") - before) * 1024
            print(f"{length:6}  {one.binary.size / 1e6:9.1f}  {grown / 1e6:11.1f}")
        for context in kept:
            await context.aclose()

        graph = (await backend.load(model, dims=dims)).graph()
        ids = np.random.default_rng(0).integers(1000, 20000, (1, max(min(lengths) // 2, 1)))
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        ours = (await graph.execute(inputs))["last_hidden_state"]
    theirs = onnxruntime.InferenceSession(model).run(None, inputs)[0]
    alike = cosine(ours, theirs)
    print(f"{ids.size} tokens, padded, against the CPU without padding: cosine {alike:.6f}")


if __name__ == "__main__":
    asyncio.run(main([int(word) for word in sys.argv[1:]] or [16, 64, 256]))
