"""Real models on real inputs, with no options: ``python -m benchmarks.real_inputs [NAME...]``.

Each starts with an empty cache. It is called at once, and again on other inputs when it is ready.
ONNX Runtime's CPU judges both answers. The photographs are scikit-learn's, the text is drawn by
pillow, and the speech comes from espeak-ng and sox.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime

import aioqnn
from aioqnn._formats.tokenizer import TokenizerFile

from . import real_models
from .harness import cpu_seconds, run
from .programs import share_on_npu
from .survey.cases import agrees, distances

LEAST_ON_NPU = 0.95
SPEECH = "Heavy rain closed three roads. [[_:_:_:_:]] The police said so on Tuesday."
#: sox's effects for each recording.
RECORDINGS = {
    "loud": "gain -n -1",
    "quiet": "gain -n -40",
    "noise-gated": "gain -n -6 compand .005,.05 -inf,-35.1,-inf,-35,-35 0 -90 .005",
}


def photographs() -> Iterator[dict]:
    from PIL import Image, ImageOps

    folder = Path(find_spec("sklearn").origin).parent / "datasets" / "images"
    for name in ("china.jpg", "flower.jpg"):
        pixels = np.asarray(ImageOps.fit(Image.open(folder / name), (224, 224))) / 255
        pixels = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        yield {"pixel_values": np.float32(pixels.transpose(2, 0, 1)[None])}


def sentences() -> Iterator[dict]:
    tokenizer = TokenizerFile(real_models.path("minilm-tokenizer"))
    for text in ("How do I reset the password of my account?", "A man plays a guitar outside."):
        ids = np.int64([tokenizer.encode(text)])
        yield {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


def printed(size: tuple[int, int], *texts: str) -> Iterator[dict]:
    from PIL import Image, ImageDraw, ImageFont

    for text in texts:
        picture = Image.new("RGB", size, "white")
        ImageDraw.Draw(picture).text((12, 4), text, "black", ImageFont.load_default(32), spacing=24)
        yield {"x": np.float32(np.asarray(picture).transpose(2, 0, 1)[None] / 127.5 - 1)}


#: Two sets of inputs for each model, and whether its output holds probabilities.
MODELS: dict[str, tuple[Callable[[], Iterator[dict]], bool]] = {
    "ocr-recogniser": (lambda: printed((320, 48), "Hello world", "Total 1234.50"), True),
    "ocr-detector": (lambda: printed((320, 128), "Hello world\nTotal 1234", "Paid\nby card"), True),
    "minilm": (sentences, False),
    "resnet50": (photographs, False),
    "dinov2-small": (photographs, False),
}


def cpu_session(name: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(real_models.path(name), options, ["CPUExecutionProvider"])


async def table_row(backend: aioqnn.Backend, name: str, progress: Callable | None) -> bool:
    make, is_probability = MODELS[name]
    session, calls = cpu_session(name), list(make())
    expected = [session.run(None, inputs)[0] for inputs in calls]
    output, start = session.get_outputs()[0].name, cpu_seconds()
    async with await backend.load(real_models.path(name), progress=progress) as context:
        graph = context.graph()
        first = await graph.execute(calls[0])
        await graph.ready()
        ready = cpu_seconds() - start
        later = await graph.execute(calls[1])
    pairs = list(zip((first[output], later[output]), expected, strict=True))
    is_right = all(agrees(*pair, is_probability=is_probability) for pair in pairs)
    cells = [
        "{:.1%}, {:.1%}".format(*distances(*pair, is_probability=is_probability)) for pair in pairs
    ]
    share = share_on_npu(later.parts)
    cells += [f"{share:.1%}", f"{ready:.0f} s", "agrees" if is_right else "DIFFERS"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return is_right and share >= LEAST_ON_NPU


def recording(effects: str) -> np.ndarray:
    """Speech between pauses, at 16 kHz in 16 bits."""
    speech = subprocess.check_output(["espeak-ng", "--stdout", SPEECH])
    options = f"-R -V1 -t wav - -t s16 -r 16000 - gain -6 rate 16000 pad 0.5 0.5 {effects}"
    dither = ["-D"] if "compand" in effects else []  # a gate leaves true silence
    samples = subprocess.check_output(["sox", *dither, *options.split()], input=speech)
    return np.frombuffer(samples, np.int16).astype(np.float32) / 32768


async def voice_activity(backend: aioqnn.Backend, progress: Callable | None) -> bool:
    """Run Silero VAD over speech in aioqnn and on the CPU, and say whether all decisions agree.

    Each side carries its own state from window to window, so that errors can add up.
    """
    session, is_right = cpu_session("silero-vad"), True
    async with await backend.load(real_models.path("silero-vad"), progress=progress) as context:
        graph = context.graph()
        for kind, effects in RECORDINGS.items():
            sound, rows = recording(effects), []
            ours = theirs = np.zeros((2, 1, 128), np.float32)
            for start in range(0, len(sound) - 576, 512):
                inputs = {"input": sound[None, start : start + 576], "sr": np.array(16000)}
                expected, theirs = session.run(None, inputs | {"state": theirs})
                outputs = await graph.execute(inputs | {"state": ours})
                ours = outputs["stateN"]
                rows.append(
                    (outputs["output"].item(), expected.item(), share_on_npu(outputs.parts))
                )
                await graph.ready()  # or the CPU would have answered them all by then
            got, wanted, shares = np.transpose(rows)
            same = (got > 0.5) == (wanted > 0.5)
            is_right &= same.all()
            print(
                f"silero-vad, {kind}: {same.sum()} of {len(rows)} decisions are the CPU's "
                f"({(wanted > 0.5).sum()} are speech), and a probability is up to "
                f"{np.abs(got - wanted).max():.3f} off. The NPU ran in {(shares > 0).sum()} calls, "
                f"with up to {shares.max():.0%} of the multiplications.",
                flush=True,
            )
    return is_right


async def main(_: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*MODELS, "silero-vad"])
    parser.add_argument("--progress", action="store_true", help="show each step of the compiles")
    arguments, start = parser.parse_args(), time.monotonic()

    def show(step: str) -> None:
        print(f"{time.monotonic() - start:6.0f} s  {step}", file=sys.stderr)

    progress, failed = show if arguments.progress else None, []
    print("Errors are the RMS error's share of the RMS, and the worst value's share of the scale.")
    print("| Model | First call | Once ready | On the NPU | CPU time until ready | |", flush=True)
    async with aioqnn.Backend() as backend:
        for name in arguments.names:
            if not await (
                table_row(backend, name, progress)
                if name in MODELS
                else voice_activity(backend, progress)
            ):
                failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    run(main)
