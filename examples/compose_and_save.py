"""Compose two graphs in one context and save it, for load_and_run.py.

    python examples/compose_and_save.py classifier.bin [backend] [soc]

With a SoC, such as SM8650, an x86 machine makes the binary for that chip.
"""

import asyncio
import sys

from compose_and_run import compose_classifier

import aioqnn


async def main(path: str = "classifier.bin", library: str = "htp", soc: str | None = None) -> None:
    async with aioqnn.Backend(library, soc=soc) as backend:
        context = await backend.create_context()
        # Shapes are fixed, so each batch size is a graph.
        await compose_classifier(context, "single", batch=1)
        await compose_classifier(context, "batch", batch=8)
        await context.save(path)
        print(f"saved {', '.join(context.graphs)} in {path}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
