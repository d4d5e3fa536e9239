"""Other people's programs, unchanged, inside `patch_onnxruntime()`.

Each runs on ONNX Runtime's CPU, and then twice under the patch: at once, and when its compiles have
ended. All answers must be the same, and the last must come from the NPU. Piper need only speak.

    python -m benchmarks.programs fastembed rapidocr optimum piper

Each needs its package: fastembed, rapidocr_onnxruntime, optimum-onnx or piper-tts.
"""

import argparse
import operator
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import aioqnn

from . import real_models


class Program(NamedTuple):
    ask: Callable[[], Any]
    sessions: list[Any]


def fastembed() -> Program:
    from fastembed import TextEmbedding
    from huggingface_hub import snapshot_download

    name = "Xenova/all-MiniLM-L6-v2"
    folder = snapshot_download(name, allow_patterns=["*.json", "onnx/model.onnx"])
    if all(one["model"] != name for one in TextEmbedding.list_supported_models()):
        from fastembed.common.model_description import ModelSource, PoolingType

        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, specific_model_path=folder)
    texts = ["A cat sat on the mat.", "The NPU takes over once the model is compiled."]
    return Program(lambda: np.stack([*model.embed(texts)]), [model.model.model])


def rapidocr() -> Program:
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    picture = Image.new("RGB", (320, 128), "white")
    font = ImageFont.load_default(28)
    ImageDraw.Draw(picture).multiline_text(
        (12, 16), "Hello world\nTotal 1234", "black", font, spacing=24
    )
    engine = RapidOCR(det_limit_side_len=128)  # the emulator takes minutes over the usual 736
    stages = engine.text_det.infer, engine.text_cls.infer, engine.text_rec.session
    return Program(
        lambda: [text for _, text, _ in engine(np.asarray(picture))[0]],
        [stage.session for stage in stages],
    )


def optimum() -> Program:
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from transformers import AutoTokenizer

    folder = real_models.path("msmarco").parent
    model = ORTModelForSequenceClassification.from_pretrained(folder)
    passages = ["Berlin has 3.5 million people.", "Cats sleep for most of the day."]
    inputs = AutoTokenizer.from_pretrained(folder)(
        ["How many live in Berlin?"] * 2, passages, padding=True, return_tensors="pt"
    )
    return Program(lambda: model(**inputs).logits.numpy(), [model.session])


def piper() -> Program:
    from piper import PiperVoice

    voice = PiperVoice.load(real_models.path("piper"), real_models.path("piper-config"))

    def speak() -> Any:
        return np.concatenate([one.audio_float_array for one in voice.synthesize("Hello there.")])

    return Program(speak, [voice.session])


def is_close(answer: Any, expected: Any) -> bool:
    return bool(np.abs(answer - expected).max() <= 0.02 * np.abs(expected).max())


def is_speech(answer: Any, expected: Any) -> bool:
    """Whether two recordings are of similar length and loudness. The model is random, so nothing
    more can be compared.
    """
    return all(0.5 < of(answer) / of(expected) < 2 for of in (len, np.std))


PROGRAMS = {
    "fastembed": (fastembed, is_close),
    "rapidocr": (rapidocr, operator.eq),
    "optimum": (optimum, is_close),
    "piper": (piper, is_speech),
}


def watch(session: Any) -> list[aioqnn.Part]:
    """A list that holds the parts which ran the session's latest call."""
    ran: list[aioqnn.Part] = []
    if (graph := session._aioqnn_router._graph) is not None:

        async def execute(inputs: Any) -> aioqnn.Outputs:
            outputs = await aioqnn.Graph.execute(graph, inputs)
            ran[:] = outputs.parts
            return outputs

        graph.execute = execute
    return ran


def share_on_npu(parts: list[aioqnn.Part]) -> float:
    work = [(part.backend != "onnxruntime", part.multiplications or 1) for part in parts]
    return sum(count for on_npu, count in work if on_npu) / max(sum(n for _, n in work), 1)


def try_program(name: str, *, waits: bool, verify: bool | None) -> bool:
    build, agrees = PROGRAMS[name]
    expected = build().ask()
    start = time.perf_counter()
    with aioqnn.patch_onnxruntime(verify=verify):
        program = build()
    first = program.ask()
    answered = time.perf_counter() - start
    says = "agrees" if agrees(first, expected) else "DIFFERS"
    print(f"{name}: the first answer came after {answered:.1f} s, and {says}", flush=True)
    if not waits:
        return agrees(first, expected)
    for session in program.sessions:
        session.ready()
    ready = time.perf_counter() - start
    watched = [watch(session) for session in program.sessions]
    last = program.ask()
    shares = [share_on_npu(parts) for parts in watched]
    is_right = agrees(first, expected) and agrees(last, expected)
    print(
        f"{name}: compiled after {ready:.1f} s, "
        f"{'agrees' if is_right else 'DIFFERS'}, each model's share on the NPU:",
        *(f"{one:.0%}" for one in shares),
    )
    if isinstance(expected, list):
        print(f"    {last}")
    elif last.shape == expected.shape:
        print(f"    largest error {np.abs(last - expected).max() / np.abs(expected).max():.2%}")
    return is_right and (name == "piper" or min(shares) > 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", choices=PROGRAMS, nargs="+")
    parser.add_argument(
        "--first-only", action="store_true", help="end without waiting for compiles"
    )
    parser.add_argument("--no-verify", action="store_true", help="compile with no check")
    arguments = parser.parse_args()
    names, waits = arguments.programs, not arguments.first_only
    verify = False if arguments.no_verify else None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["AIOQNN_CACHE_DIR"] = cache
        failed = [name for name in names if not try_program(name, waits=waits, verify=verify)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
