"""What a token costs the host, a session's memory, and our time for a token beside Genie's.

python -m benchmarks.generating
"""

import gc
import json
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil

import aioqnn
from tests.conformance import Conformance
from tests.conformance.build import install
from tests.generate import bundles, genie

from .harness import report, run

LAYERS, HEADS, HEAD, LENGTH, VOCAB = 28, 8, 128, 4096, 151_936
CODES = aioqnn.Quantization(0.1, 128)
TOKENS = 150


async def write_shell(folder: Path) -> Path:
    """A bundle with a real model's inputs and outputs, and next to nothing between them."""

    def cut(name: str, result: str, shape: list[int], kept: list[int], dtype: type) -> None:
        given = builder.input(name, shape, dtype, quantization=CODES)
        made = builder.output(result, kept, dtype, quantization=CODES)
        builder.node("StridedSlice", given, made, params={"ranges": [[0, end, 1] for end in kept]})

    async with aioqnn.Backend() as backend:
        context = await backend.create_context()
        for width in (128, 1):
            builder, past = context.builder(f"ar{width}_cl{LENGTH}_1_of_1"), LENGTH - width
            for layer in range(LAYERS):
                key, value = (f"past_{kind}_{layer}" for kind in ("key", "value"))
                cut(
                    f"{key}_in",
                    f"{key}_out",
                    [HEADS, 1, HEAD, past],
                    [HEADS, 1, HEAD, width],
                    np.uint8,
                )
                cut(
                    f"{value}_in",
                    f"{value}_out",
                    [HEADS, 1, past, HEAD],
                    [HEADS, 1, width, HEAD],
                    np.uint8,
                )
            sizes = {"attention_mask": LENGTH, "position_ids_cos": 64, "position_ids_sin": 64}
            for name, size in sizes.items():
                cut(name, f"{name}_read", [1, 1, width, size], [1, 1, width, 1], np.uint16)
            table = builder.constant(
                f"table{width}", np.zeros((2, VOCAB), "u2"), quantization=CODES
            )
            ids = builder.input("input_ids", (1, width), np.int32)
            logits = builder.output("logits", (1, width, VOCAB), np.uint16, quantization=CODES)
            builder.node("Gather", [table, ids], logits, params={"axis": 0})
            await builder.finalize()
        await context.save(folder / "part.bin")
    config = {"dialog": {"engine": {"model": {"binary": {"ctx-bins": ["part.bin"]}}}}}
    (folder / "genie_config.json").write_text(json.dumps(config))
    return folder


async def host_cost(scratch: Path) -> None:
    device = Conformance(install(scratch))
    device.hollow()
    keys = [np.full((HEADS, 1, HEAD, LENGTH - 1), 128, np.uint8) for _ in range(LAYERS)]
    values = [np.full((HEADS, 1, LENGTH - 1, HEAD), 128, np.uint8) for _ in range(LAYERS)]
    key, value = np.ones((HEADS, 1, HEAD, 1), np.uint8), np.ones((HEADS, 1, 1, HEAD), np.uint8)

    def write_columns(at: int) -> float:
        start = time.perf_counter()
        for layer in range(LAYERS):
            keys[layer][..., at : at + 1] = key
            values[layer][:, :, at : at + 1] = value
        return time.perf_counter() - start

    async with aioqnn.open_generator(await write_shell(scratch), backend=device.path) as model:
        gc.collect()
        before, session, costs = psutil.Process().memory_info().rss, model.session(), {}
        for position in (128, 2048, 3840):
            await session.feed([1] * (position - len(session.tokens)))
            ours, bare = [], []
            async with session.generate([]) as tokens:
                for at in range(position, position + TOKENS):
                    start = time.perf_counter()
                    await anext(tokens)
                    ours.append(time.perf_counter() - start)
                    bare.append(write_columns(at))
            costs[f"at {position}:"] = median(ours), median(bare)
        grown = psutil.Process().memory_info().rss - before
    report("A token's cost to the host, ms", {at: ours * 1e3 for at, (ours, _) in costs.items()})
    ratios = {at: ours / bare for at, (ours, bare) in costs.items()}
    report("The same ÷ writing its columns in NumPy", ratios, "≤ 3, aim 1.5")
    cache = sum(array.nbytes for array in keys + values)
    report("A session's memory ÷ its cache", {"resident": grown / cache}, "≤ 1.1")


async def beside_genie(scratch: Path) -> None:
    (folder := scratch / "small").mkdir()
    await bundles.write(folder, (16, 1), (256,))
    prompt, ratios = [3, 9, 27, 5, 14, 8], []
    async with aioqnn.open_generator(folder) as model:
        for _ in range(5):
            [(expected, theirs)] = genie.generate([folder], prompt)
            async with model.session().generate(prompt, max_tokens=len(expected)) as tokens:
                ours = [(token, time.perf_counter()) async for token in tokens]
            assert [token for token, _ in ours] == expected
            ratios.append(median(np.diff([at for _, at in ours])) / median(np.diff(theirs)))
    report("A token's time ÷ Genie's, on the emulator", {"median": median(ratios)}, "≤ 1.2, aim 1")


async def main(scratch: Path) -> None:
    await host_cost(scratch)
    await beside_genie(scratch)


if __name__ == "__main__":
    run(main)
