"""A voice assistant: hear a question, find the passage that answers it, and reply.

Its three models share the NPU with a camera model that keeps its deadline, and all four show in one
trace. It is sent to OTEL_EXPORTER_OTLP_ENDPOINT if that is set.

    pip install ".[all]"
    optimum-cli export onnx -m openai/whisper-tiny \
        --task automatic-speech-recognition-with-past whisper
    optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct \
        --task text-generation-with-past smollm2
    python examples/assistant.py question.wav whisper hf://Xenova/all-MiniLM-L6-v2 smollm2 [backend]
"""

import asyncio
import collections
import os
import sys

from chat import camera_model, watch
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import aioqnn

PASSAGES = [
    "The ferry leaves at 7:45.",
    "Dimming the screen saves battery.",
    "The museum is closed on Mondays.",
]


async def answer(
    recording: str, whisper: aioqnn.Transcriber, embedder: aioqnn.Embedder, model: aioqnn.Generator
) -> None:
    question = (await whisper.transcribe(recording)).text
    print("Heard:", question or "nothing")
    if not question:
        return
    vectors = await embedder.embed([question, *PASSAGES], truncate=True)
    passage = PASSAGES[(vectors[1:] @ vectors[0]).argmax()]
    print("Found:", passage)
    messages = [{"role": "user", "content": f"{passage}\n\n{question}"}]
    print("Answer: ", end="")
    async with model.session().chat(messages, max_tokens=40) as reply:
        async for text in reply:
            print(text, end="", flush=True)
    print()


async def main(recording: str, speech: str, search: str, talk: str, library: str = "htp") -> None:
    async with (
        aioqnn.Backend(library) as backend,
        aioqnn.open_transcriber(speech, backend=backend) as whisper,
        aioqnn.open_embedder(search, backend=backend, pooling="mean") as embedder,
        aioqnn.open_generator(talk, backend=backend, priority="low") as model,
    ):
        camera, frames = await camera_model(backend), collections.Counter()
        with trace.get_tracer("assistant").start_as_current_span("question"):
            watching = asyncio.create_task(watch(camera, frames))  # a task inherits the span
            try:
                await answer(recording, whisper, embedder, model)
            finally:
                watching.cancel()
        print("Camera frames:", dict(frames))


if __name__ == "__main__":
    if len(sys.argv) not in (5, 6):
        sys.exit(__doc__)
    trace.set_tracer_provider(provider := TracerProvider())
    if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    asyncio.run(main(*sys.argv[1:]))
