"""Rank sentences by meaning with all-MiniLM-L6-v2.

    pip install ".[qnn,generate,hub]"
    python examples/semantic_search.py "How do I make my laptop last longer unplugged?"

The first run downloads the model (90 MB). The CPU answers while each new length of text is compiled
for the NPU, and later runs find what was compiled in a cache.
"""

import asyncio
import sys

import aioqnn

QUESTION = "How do I make my laptop last longer unplugged?"
SENTENCES = [
    "Knead the dough for ten minutes, then let it rise.",
    "Dimming the screen saves a lot of battery.",
    "The night train to Vienna leaves at half past nine.",
    "Cats sleep for most of the day.",
    "Restart the router if the connection keeps dropping.",
]


async def main(question: str) -> None:
    # This repository does not say how its model pools. Its page does.
    async with aioqnn.open_embedder("hf://Xenova/all-MiniLM-L6-v2", pooling="mean") as model:
        wanted, *vectors = await model.embed([question, *SENTENCES])
        print(question)
        scores = [vector @ wanted for vector in vectors]
        for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
            print(f"{score:6.2f}  {sentence}")
        await model.graph.ready()  # leaving sooner would give the compile up


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:]) or QUESTION))
