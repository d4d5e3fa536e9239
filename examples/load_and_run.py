"""Load the binary that compose_and_save.py wrote, and run its graphs with no compiling.

python examples/load_and_run.py classifier.bin [backend]
"""

import asyncio
import sys

from compose_and_run import check_classifier

import aioqnn


async def main(path: str = "classifier.bin", library: str = "htp") -> None:
    async with aioqnn.Backend(library) as backend:
        context = await backend.load(path)
        for graph in context.graphs.values():
            await check_classifier(graph)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
