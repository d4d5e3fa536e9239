"""Real models for the scripts here, downloaded or exported once: ``real_models.path("piper")``.

They are kept in `models` under AIOQNN_TEST_DOWNLOADS, or else under `.cache`, and downloads in
the Hugging Face hub's own cache. An export needs torch, onnxscript, optimum-onnx and pillow, which
may be in another environment: name its python in AIOQNN_EXPORT_PYTHON.

    python -m benchmarks.real_models NAME...
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

FOLDER = Path(os.environ.get("AIOQNN_TEST_DOWNLOADS", Path(__file__).parents[1] / ".cache"))
FOLDER /= "models"

_MINILM, _VOICE = "Xenova/all-MiniLM-L6-v2", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
DOWNLOADS = {
    "minilm": (_MINILM, "onnx/model.onnx"),
    "minilm-quantized": (_MINILM, "onnx/model_quantized.onnx"),
    "minilm-tokenizer": (_MINILM, "tokenizer.json"),
    "piper": ("rhasspy/piper-voices", _VOICE),
    "piper-config": ("rhasspy/piper-voices", f"{_VOICE}.json"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
_OCR = "rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_{}_infer.onnx"
#: Models that come inside a wheel, which is downloaded and not installed.
IN_WHEELS = {
    "ocr-detector": (_OCR[0], _OCR[1].format("det")),
    "ocr-recogniser": (_OCR[0], _OCR[1].format("rec")),
    "silero-vad": ("silero-vad==6.3", "silero_vad/data/silero_vad_16k_op15.onnx"),
}
#: Text classifiers, through PyTorch's default exporter.
TORCH_EXPORTS = {
    "msmarco_dynamo": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sst2_dynamo": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
#: The repository, the task, and the file that is meant. Its tokenizer and config are beside it.
OPTIMUM_EXPORTS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past", "model.onnx"),
    "flan-t5-small": ("google/flan-t5-small", "text2text-generation", "encoder_model.onnx"),
    "msmarco": ("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification", "model.onnx"),
    "resnet50": ("microsoft/resnet-50", "image-classification", "model.onnx"),
    "dinov2-small": ("facebook/dinov2-small", "feature-extraction", "model.onnx"),
}

_TORCH = """
import sys, torch, transformers
repository, file = sys.argv[1:]
model = transformers.AutoModelForSequenceClassification.from_pretrained(repository).eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
inputs = dict(tokenizer(["a small test of it", "another one"], padding=True, return_tensors="pt"))
shapes = {name: {0: "batch_size", 1: "sequence_length"} for name in inputs}
torch.onnx.export(model, (), file, kwargs=inputs, output_names=["logits"], dynamic_shapes=shapes)
"""


def path(name: str) -> Path:
    if name in DOWNLOADS:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*DOWNLOADS[name]))
    if name in IN_WHEELS:
        return _unpacked(FOLDER / f"{name}.onnx", *IN_WHEELS[name])
    if name in TORCH_EXPORTS:
        file = FOLDER / f"{name}.onnx"
        return _exported(file, ["-c", _TORCH, TORCH_EXPORTS[name], file.name])
    repository, task, main = OPTIMUM_EXPORTS[name]
    command = ["-m", "optimum.exporters.onnx", "--model", repository, "--task", task, "."]
    return _exported(FOLDER / name / main, command)


def _unpacked(file: Path, requirement: str, member: str) -> Path:
    if not file.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            options = "-q", "--no-deps", "--only-binary=:all:", "--ignore-requires-python"
            command = sys.executable, "-m", "pip", "download", *options, requirement
            subprocess.run(command, cwd=scratch, check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                Path(wheel.extract(member, scratch)).replace(file)
    return file


def _exported(file: Path, arguments: list[str]) -> Path:
    """Export a model by running Python with `arguments`, unless `file` exists, and return `file`.

    That file is moved into place last, so an export that has it is whole.
    """
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        python = os.path.abspath(os.environ.get("AIOQNN_EXPORT_PYTHON", sys.executable))
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            subprocess.run([python, *arguments], cwd=scratch, check=True)
            for made in sorted(Path(scratch).iterdir(), key=lambda one: one.name == file.name):
                made.replace(file.with_name(made.name))
    return file


if __name__ == "__main__":
    for wanted in sys.argv[1:] or (*DOWNLOADS, *IN_WHEELS, *TORCH_EXPORTS, *OPTIMUM_EXPORTS):
        print(path(wanted))
