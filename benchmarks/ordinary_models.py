"""Models as people have them, beside ONNX Runtime's CPU: where they run, and how close they come.

    python -m benchmarks.ordinary_models [--unchecked] [NAME...]

It prints the table in docs/performance.md. See `real_models` for where the models come from.
"""

import asyncio
import json
import sys
from typing import NamedTuple

import numpy as np
import onnxruntime

import aioqnn

from . import real_models
from .survey.cases import cosine

# "The quick brown fox jumps over the lazy dog.", padded.
IDS = np.array([[101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102] + [0] * 4])
TEXT = {"input_ids": IDS, "attention_mask": np.sign(IDS), "token_type_ids": 0 * IDS}
TEXT_DIMS = {"batch_size": 1, "sequence_length": 16}
HELLO = "h\u0259l\u02c8o\u028a"  # as Piper's phonemizer writes it


class Case(NamedTuple):
    title: str
    dims: dict[str, int]
    fallback: str | None = None


CASES = {
    "msmarco_dynamo": Case("ms-marco-MiniLM-L6-v2, PyTorch's default exporter", TEXT_DIMS),
    "sst2_dynamo": Case("DistilBERT SST-2, PyTorch's default exporter", TEXT_DIMS),
    "minilm-quantized": Case("all-MiniLM-L6-v2, `model_quantized.onnx`", TEXT_DIMS, "cpu"),
    "piper": Case("Piper, `en_US-ljspeech-medium`", {"batch_size": 1, "phonemes": 15}, "cpu"),
    "kokoro": Case("Kokoro-82M", {"sequence_length": 16}, "cpu"),
}


def inputs_for(name: str) -> dict[str, np.ndarray]:
    if name == "piper":
        table = json.loads(real_models.path("piper-config").read_bytes())["phoneme_id_map"]
        ids = [table[one][0] for one in "^_" + "".join(f"{sound}_" for sound in HELLO) + "$"]
        scales = np.float32([0, 1, 0])  # no noise, so that two runs can be compared
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}
    if name == "kokoro":
        rng = np.random.default_rng(0)
        style = rng.normal(0, 0.1, (1, 256)).astype(np.float32)
        return {
            "input_ids": rng.integers(43, 69, (1, 16)),
            "style": style,
            "speed": np.ones(1, "f"),
        }
    return TEXT


def closeness(actual: np.ndarray, expected: np.ndarray) -> str:
    if actual.shape != expected.shape:
        return f"{actual.size:,} values, and {expected.size:,} on the CPU"
    if actual.size < 8:  # the cosine of so few says nothing
        return f"off by {np.abs(actual - expected).max():.4f} in {np.abs(expected).max():.1f}"
    return f"cosine {cosine(actual, expected):.4f}"


async def row(backend: aioqnn.Backend, name: str, verify: bool | None) -> str:
    case, file = CASES[name], real_models.path(name)
    loading = backend.load(file, dims=case.dims, fallback=case.fallback, verify=verify)
    async with await loading as context:
        graph = context.graph()
        inputs = {key: value for key, value in inputs_for(name).items() if key in graph.inputs}
        actual = next(iter((await graph.execute(inputs)).values()))
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    cells = [case.title, f'`"{case.fallback}"`' if case.fallback else "no"]
    for on_host in (False, True):
        parts = [part for part in graph.parts if (part.backend == "onnxruntime") == on_host]
        nodes = {node for part in parts for node in part.nodes}
        cells.append(f"{len(nodes):,} in {len(parts)}" if parts else "none")
    return f"| {' | '.join(cells)} | {closeness(actual, session.run(None, inputs)[0])} |"


async def main(arguments: list[str]) -> None:
    verify = False if "--unchecked" in arguments else None
    print("| Model | Fallback | NPU nodes, in parts | Host nodes, in parts | Against the CPU |")
    print("|---|---|---|---|---|")
    async with aioqnn.Backend() as backend:
        for name in [one for one in arguments if one != "--unchecked"] or CASES:
            print(await row(backend, name, verify), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
