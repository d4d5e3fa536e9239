"""What checking finds and what it costs, on the emulator: ``python -m benchmarks.accuracy PART...``

The parts are `wrong` (the small faulty models under AIOQNN_SAMPLES), `cost`, `quantized`, and the
names in `MODELS`. Results are judged here by ONNX Runtime's CPU, not by aioqnn's own report. Each
part compiles into a cache of its own.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import aioqnn
from aioqnn._formats.tokenizer import TokenizerFile
from benchmarks import real_models
from benchmarks.harness import cpu_seconds
from benchmarks.survey.cases import cosine

TEXT = (
    "The capital of France is Paris, and the capital of Italy is the old city of Rome, of course."
)
#: To calibrate on. `TEXT`, which the result is judged on, is not among them.
SENTENCES = (
    "A man is playing a guitar on the street.",
    "How do I reset the password of my account?",
    "Heavy rain closed 3 roads north of the river on Tuesday night, the police said.",
    "Cats sleep all day.",
    "She bought flour, eggs and butter, and baked a cake for her brother's birthday.",
    "The patient was given a lower dose after the second test.",
    "Shares fell by 4% when the company cut its forecast.",
    "Thanks!",
)
TOKENS = 16
IMAGE = {"batch_size": 1, "num_channels": 3, "height": 224, "width": 224}
WORDS = {"batch_size": 1, "sequence_length": TOKENS}
#: The options of each model's load.
MODELS = {
    "minilm": {"dims": WORDS, "verify": True},
    "resnet50": {"dims": IMAGE, "verify": True},
    "dinov2-small": {"dims": IMAGE, "verify": True},
    "smollm2": {"dims": WORDS | {"past_sequence_length": 1}, "verify": True},
    "flan-t5-small": {"dims": {"batch_size": 1, "encoder_sequence_length": TOKENS}},
}


@contextmanager
def empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AIOQNN_CACHE_DIR"] = folder
        yield


def on_cpu(model: Path | bytes, inputs: dict) -> dict:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def largest_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference between two arrays, as a share of the expected one's peak."""
    wanted = expected.astype(np.float64)
    return np.abs(actual - wanted).max() / (np.abs(wanted).max() or 1)


async def outcome(backend: aioqnn.Backend, model: Path, inputs: dict, **options) -> str:
    """Load and run a model with these options, and say how that went, for a table's cell."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            context = await backend.load(model, **options)
        except aioqnn.ModelError as error:
            return f"refused: {str(error).partition('. ')[2].split()[0]}"
    async with context:
        outputs, expected = await context.graph().execute(inputs), on_cpu(model, inputs)
    error = max(largest_error(outputs[name], one) for name, one in expected.items())
    warned = any(one.category is aioqnn.AccuracyWarning for one in caught)
    return ("right" if error <= 0.02 else f"WRONG by {error:.0%}") + ", warned of" * warned


async def wrong(backend: aioqnn.Backend) -> None:
    print("| File | Default | No fallback | No rewrites | No rewrites, checked on its inputs |")
    for model in sorted(Path(os.environ["AIOQNN_SAMPLES"], "wrong").glob("*.onnx")):
        inputs = dict(np.load(model.with_suffix(".npz")))
        ways = {}, {"fallback": None}, {"rewrite": False}, {"rewrite": False, "verify": inputs}
        results = [await outcome(backend, model, inputs, **options) for options in ways]
        print(f"| {model.stem} | {' | '.join(results)} |", flush=True)


def inputs_for(name: str, path: Path, graph: aioqnn.Graph) -> dict:
    """Inputs for a model: a sentence, or noise with the spread of a normalised image."""
    shapes = {key: info.shape for key, info in graph.inputs.items()}
    if "pixel_values" in shapes:
        random = np.random.default_rng(1)
        return {"pixel_values": random.standard_normal(shapes["pixel_values"], np.float32)}
    file = (
        real_models.path("minilm-tokenizer") if name == "minilm" else path.parent / "tokenizer.json"
    )
    inputs = {key: np.zeros(info.shape, info.dtype) for key, info in graph.inputs.items()}
    ids = TokenizerFile(file).encode(TEXT)
    inputs["input_ids"][0] = [*ids[: TOKENS - 1], ids[-1]]  # the end of the text is a token too
    inputs["attention_mask"][0, -TOKENS:] = 1
    if "position_ids" in inputs:
        inputs["position_ids"][0] = range(TOKENS)
    return inputs


def multiplications_on_npu(path: Path, inputs: dict, graph: aioqnn.Graph) -> float:
    """The share of the multiplications in a model's MatMul nodes that `graph` runs on the NPU."""
    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.op_type == "MatMul"]
    for name in {name for node in nodes for name in (node.input[0], node.output[0])}:
        model.graph.output.add(name=name)
    values = on_cpu(model.SerializeToString(), inputs)
    counts = {n.name: values[n.output[0]].size * values[n.input[0]].shape[-1] for n in nodes}
    host = {name for part in graph.parts if part.backend == "onnxruntime" for name in part.nodes}
    return sum(count for name, count in counts.items() if name not in host) / sum(counts.values())


async def real(backend: aioqnn.Backend, name: str) -> None:
    path, options = real_models.path(name), dict(MODELS[name])
    if name == "smollm2":  # exporters spell the mask's length in several ways
        mask = next(one for one in onnx.load(path).graph.input if one.name == "attention_mask")
        length = mask.type.tensor_type.shape.dim[1].dim_param
        options["dims"] = options["dims"] | {length: TOKENS + 1}
    async with await backend.load(path, **options) as context:
        graph = context.graph()
        print(context.accuracy, flush=True)
        inputs = inputs_for(name, path, graph)
        outputs = await graph.execute(inputs)
    first, expected = next(iter(on_cpu(path, inputs).items()))
    alike, error = cosine(outputs[first], expected), largest_error(outputs[first], expected)
    print(f"{name}, {first} on other inputs: cosine {alike:.5f}, {error:.2%} of its peak")
    if name == "smollm2":
        chosen = np.take_along_axis(expected, outputs[first].argmax(-1)[..., None], -1)[..., 0]
        gaps = expected.max(-1) - chosen
        print(
            f"top tokens: {(gaps == 0).sum()} of {gaps.size} the same; widest gap {gaps.max():.3f}"
        )
    if len(graph.parts) > 1:
        print(
            f"{multiplications_on_npu(path, inputs, graph):.0%} of its multiplications on the NPU"
        )
    print(f"parts: {[part.backend for part in graph.parts]}\n", flush=True)


async def quantized(backend: aioqnn.Backend) -> None:
    """all-MiniLM-L6-v2 through `aioqnn quantize`, beside the float model on the CPU."""
    path = real_models.path("minilm")
    tokenizer = TokenizerFile(real_models.path("minilm-tokenizer"))
    ids = np.zeros((len(SENTENCES), TOKENS), np.int64)
    for row, sentence in zip(ids, SENTENCES, strict=True):
        tokens = tokenizer.encode(sentence)[:TOKENS]
        row[: len(tokens)] = tokens
    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "sentences.npz"), Path(folder, "quantized.onnx")
        np.savez(given, input_ids=ids, attention_mask=np.sign(ids), token_type_ids=0 * ids)
        dims = [f"--dim={name}={size}" for name, size in WORDS.items()]
        command = "-m", "aioqnn", "quantize", path, given, "-o", made, *dims
        await (await asyncio.create_subprocess_exec(sys.executable, *command)).wait()
        async with await backend.load(made, verify=False) as context:
            inputs = inputs_for("minilm", path, context.graph())
            outputs = await context.graph().execute(inputs)
    first, expected = next(iter(on_cpu(path, inputs).items()))
    alike = cosine(outputs[first], expected)
    print(f"quantized minilm, on another sentence: cosine {alike:.4f} (target 0.98)", flush=True)


async def cost(backend: aioqnn.Backend, rounds: int = 3) -> None:
    """Print how much longer the default check makes a load, by the clock and in CPU time."""
    path, times = real_models.path("minilm"), {}
    for verify in (False, None) * rounds:
        with empty_cache():
            for load in ("first", "cached"):
                start, cpu = time.perf_counter(), cpu_seconds()
                async with await backend.load(path, dims=WORDS, verify=verify) as context:
                    taken = time.perf_counter() - start, cpu_seconds() - cpu
                    assert (context.accuracy is None) == (verify is False)
                times.setdefault((load, verify), []).append(taken)
    for load in ("first", "cached"):
        for at, kind in enumerate(("clock", "CPU")):
            bare, checked = (
                statistics.median(one[at] for one in times[load, verify])
                for verify in (False, None)
            )
            print(
                f"{load} load, {kind}: {bare:.2f} s, checked {checked:.2f} s, x{checked / bare:.2f}"
            )


async def main(parts: list[str]) -> None:
    async with aioqnn.Backend() as backend:
        for part in parts:
            with empty_cache():
                await (
                    real(backend, part)
                    if part in MODELS
                    else {"wrong": wrong, "quantized": quantized, "cost": cost}[part](backend)
                )


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["wrong", *MODELS, "quantized", "cost"]))
