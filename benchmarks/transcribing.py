"""What a window of speech costs the host, beside transformers' feature extractor alone, and memory.

python -m benchmarks.transcribing

It needs transformers, whose extractor uses PyTorch where that is installed and NumPy elsewhere.
USE_TORCH=0 makes it use NumPy.
"""

import json
import math
import time
import tracemalloc
import wave
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat

import numpy as np
from transformers import WhisperFeatureExtractor
from transformers.utils import is_torch_available

import aioqnn
from aioqnn.generate._logits import LogitsReader
from aioqnn.transcribe._features import LogMel
from tests.conformance import Conformance
from tests.conformance.build import install
from tests.transcribe import whispers

from .harness import report, run

# whisper-tiny's sizes.
LAYERS, HEADS, HEAD, LENGTH, STATES, VOCAB = 4, 6, 64, 200, 1500, 51_865
END, TIME = 50_257, 50_364
#: The tokens of one window: a sentence of dictation, and half a minute of steady speech.
SENTENCE, FULL = 20, 110
TURNS, IN_A_ROW = 5, 7


async def write_shell(folder: Path) -> Path:
    """AI Hub's layout with a real model's inputs and outputs, and next to nothing between them."""

    def link(name: str, shape: list[int], result: str, kept: list[int], dtype: type) -> None:
        given, made = builder.input(name, shape, dtype), builder.output(result, kept, dtype)
        builder.node("StridedSlice", given, made, params={"ranges": [[0, end, 1] for end in kept]})

    def fill(name: str, shape: list[int]) -> None:
        flat = [1, 1, *sorted([math.prod(shape) // max(shape), max(shape)])]
        zeros = builder.constant(f"{name}_zeros", np.zeros(flat, np.float16))
        filled = builder.tensor(f"{name}_filled", flat, np.float16)
        builder.node("ElementWiseAdd", [zeros, corner], filled)
        builder.node("Reshape", filled, builder.output(name, shape, np.float16))

    def kv_tensors(part: str, size: int) -> dict[str, list[int]]:
        shapes = {"k": [HEADS, 1, HEAD, size], "v": [HEADS, 1, size, HEAD]}
        return {f"{k}_cache_{part}_{n}": shapes[k] for n in range(LAYERS) for k in shapes}

    async with aioqnn.Backend() as backend:
        for part in ("encoder", "decoder"):
            context = await backend.create_context()
            builder, one = context.builder(part), [1, 1, 1, 1]
            name = "input_features" if part == "encoder" else "attention_mask"
            shape = [1, 80, 2 * STATES] if part == "encoder" else [1, 1, 1, LENGTH]
            first = builder.tensor("first", one[: len(shape)], np.float16)
            ranges = {"ranges": [[0, 1, 1]] * len(shape)}
            given = builder.input(name, shape, np.float16)
            builder.node("StridedSlice", given, first, params=ranges)
            builder.node("Reshape", first, corner := builder.tensor("corner", one, np.float16))
            for name, shape in kv_tensors("cross", STATES).items():
                if part == "encoder":
                    fill(name, shape)
                else:
                    link(name, shape, f"{name}_read", one, np.float16)
            if part == "decoder":
                for name, shape in kv_tensors("self", LENGTH - 1).items():
                    link(f"{name}_in", shape, f"{name}_out", shape, np.float16)
                link("input_ids", [1, 1], "ids_read", [1, 1], np.int32)
                link("position_ids", [1], "position_read", [1], np.int32)
                fill("logits", [1, VOCAB, 1, 1])
            await builder.finalize()
            await context.save(folder / f"{part}.bin")
    whispers.write_vocabulary(folder)
    tokens = {"decoder_start_token_id": END + 1, "eos_token_id": END}
    tokens |= {"no_timestamps_token_id": TIME - 1, "suppress_tokens": [*range(100, 188)]}
    (folder / "generation_config.json").write_text(json.dumps(tokens))
    return folder


class Script:
    """The device computes nothing, so its logits are noise, and the next token's is raised.

    whisper-tiny's logits for clear speech are much like these: they have a standard deviation of
    1.9, and their peak is 20 over their median.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.step, self._stored, self._raised = 0, None, 0
        noise, read = np.random.default_rng(0).normal(0, 2, VOCAB), LogitsReader.__call__

        def scripted(reader: LogitsReader, stored: np.ndarray, count: int) -> np.ndarray:
            if stored is not self._stored:  # every step of a model writes to the same array
                self._stored, stored[...] = stored, noise.reshape(stored.shape)
            logits = read(reader, stored, count)
            logits[self._raised] = 0
            self._raised = self.tokens[self.step % len(self.tokens)]
            logits[self._raised] = 20
            self.step += 1
            return logits

        LogitsReader.__call__ = scripted

    def say(self, count: int) -> None:
        words = np.random.default_rng(0).integers(0, whispers.END, count - 2).tolist()
        self.tokens, self.step = [0, TIME, *words, TIME + 1400, END], 0


async def time_of_a_window(whisper: aioqnn.Transcriber, script: Script) -> None:
    extractor, features = WhisperFeatureExtractor(), LogMel(80, 2 * STATES)
    for seconds, count in ((6, SENTENCE), (30, FULL)):
        samples, ours, alone, theirs = whispers.sound(seconds), [], [], []
        script.say(count)
        # Each runs several times in a row, since PyTorch's threads spin on after its last call.
        for _ in range(TURNS):
            for _ in range(IN_A_ROW):
                start = time.perf_counter()
                [segment] = (await whisper.transcribe(samples)).segments
                ours.append(time.perf_counter() - start)
                assert len(segment.tokens) == count
            alone += repeat(partial(features, samples), number=1, repeat=IN_A_ROW)
            extract = partial(extractor, samples, sampling_rate=16_000)
            theirs += repeat(extract, number=1, repeat=IN_A_ROW)
        what = f"{seconds} s and {count} tokens"
        spent = {"ours": ours, "our features": alone, "the extractor": theirs}
        report(f"{what}, ms", {name: median(each) * 1e3 for name, each in spent.items()})
        ratio = {
            "on PyTorch" if is_torch_available() else "on NumPy": median(ours) / median(theirs)
        }
        report(f"{what} ÷ the extractor", ratio, "≤ 1.5, aim 0.5")


async def memory(whisper: aioqnn.Transcriber, script: Script, scratch: Path) -> None:
    script.say(SENTENCE)
    minute, beyond = np.int16(whispers.sound(60) * 32767).tobytes(), {}
    for minutes in (1, 30):
        with wave.open(str(path := scratch / "long.wav"), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(minute * minutes)
        await whisper.transcribe(path.read_bytes()[:1000])  # the first file imports FFmpeg
        script.step = 0
        tracemalloc.start()
        await whisper.transcribe(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        beyond[f"{minutes} min:"] = (peak - len(minute) * minutes) / 1e6
    report("Peak memory beyond a file's samples, MB", beyond, digits=0)


async def main(scratch: Path) -> None:
    device, script = Conformance(install(scratch)), Script()
    device.hollow()
    (folder := scratch / "whisper").mkdir()
    async with aioqnn.open_transcriber(await write_shell(folder), backend=device.path) as whisper:
        await time_of_a_window(whisper, script)
        await memory(whisper, script, scratch)


if __name__ == "__main__":
    run(main)
