"""Rank sentences by meaning with all-MiniLM-L6-v2 on the NPU.

    pip install huggingface_hub tokenizers
    python examples/semantic_search.py "How do I make my laptop last longer unplugged?"

The first run downloads the model (90 MB) and compiles it for two lengths; later runs find all
that in caches. A question of more than 64 tokens is cut there.
"""

import asyncio
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import aioqnn

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOKENS = [16, 64]  # an NPU runs fixed shapes, and each call gets the smallest that fits
QUESTION = "How do I make my laptop last longer unplugged?"
SENTENCES = [
    "Knead the dough for ten minutes, then let it rise.",
    "Dimming the screen saves a lot of battery.",
    "The night train to Vienna leaves at half past nine.",
    "Cats sleep for most of the day.",
    "Restart the router if the connection keeps dropping.",
]


def load_tokenizer():
    """It cuts long texts, and leaves padding to aioqnn."""
    settings = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    settings["padding"], settings["truncation"]["max_length"] = None, max(TOKENS)
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # new in 1.0


async def embed(graph, tokenizer, text):
    """A vector of length 1 for `text`: the mean of its tokens' vectors."""
    tokens = tokenizer.encode(text)
    outputs = await graph.execute(
        {
            "input_ids": [tokens.ids],
            "attention_mask": [tokens.attention_mask],
            "token_type_ids": [tokens.type_ids],
        }
    )
    vector = outputs["last_hidden_state"][0].mean(axis=0)
    return vector / np.linalg.norm(vector)


async def search(model, tokenizer, question):
    dims = {"batch_size": 1, "sequence_length": TOKENS}
    async with aioqnn.open_graph(model, dims=dims) as graph:
        calls = (embed(graph, tokenizer, text) for text in [question, *SENTENCES])
        wanted, *vectors = await asyncio.gather(*calls)
    return sorted(zip(np.dot(vectors, wanted), SENTENCES, strict=True), reverse=True)


def main():
    question = " ".join(sys.argv[1:]) or QUESTION
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = load_tokenizer()
    print(question)
    for score, sentence in asyncio.run(search(model, tokenizer, question)):
        print(f"{score:6.2f}  {sentence}")


if __name__ == "__main__":
    main()
