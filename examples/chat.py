"""A chat at low priority, beside a model that keeps its deadline. Ctrl-C stops an answer.

    optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct \
        --task text-generation-with-past smollm2
    python examples/chat.py smollm2 [backend]

An empty line ends it. The folder needs tokenizer.json, tokenizer_config.json and
chat_template.jinja.
"""

import asyncio
import collections
import json
import signal
import sys
from pathlib import Path

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

import aioqnn

FRAME_TIME = 0.1


async def camera_model(backend: aioqnn.Backend) -> aioqnn.Graph:
    """Stands in for `backend.load(path, priority="high")`, so that it needs no download."""
    builder = (await backend.create_context(name="camera", priority="high")).builder("camera")
    frame = builder.input("frame", (1, 64), np.float32)
    builder.node("Sigmoid", frame, builder.output("scores", (1, 64), np.float32))
    return await builder.finalize()


async def watch(camera: aioqnn.Graph, frames: collections.Counter[str]) -> None:
    while True:
        try:
            await camera.execute(np.zeros((1, 64), np.float32), timeout=FRAME_TIME)
            frames["on time"] += 1
        except aioqnn.TimedOutError:
            frames["late"] += 1
        await asyncio.sleep(FRAME_TIME)


async def answer(session: aioqnn.Session, tokenizer: Tokenizer, conversation: str) -> str:
    """The session keeps what it has in common with the conversation, so only the rest is run."""
    ids = tokenizer.encode(conversation, add_special_tokens=False).ids
    pairs = enumerate(zip([*session.tokens, None], ids, strict=False))
    common = next((at for at, (had, wanted) in pairs if had != wanted), len(ids))
    session.rewind(len(session.tokens) - common)

    stopped, written, text = aioqnn.CancelToken(), [], ""
    loop = asyncio.get_running_loop()
    signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(stopped.cancel))
    try:
        sample = aioqnn.Sampler(temperature=0.2, top_p=0.9)
        async with session.generate(ids[common:], sample=sample, cancel=stopped) as tokens:
            async for token in tokens:
                written.append(token)
                whole = tokenizer.decode(written).rstrip("\ufffd")  # a character may be unfinished
                print(whole[len(text) :], end="", flush=True)
                text = whole
    except aioqnn.AbortedError:
        print(" [stopped]", end="")
    except aioqnn.InputError as full:
        print(f" [{full}]", end="")
    finally:
        signal.signal(signal.SIGINT, lambda *_: print("\nAn empty line ends the chat."))
    return text


async def main(folder: str, library: str = "htp") -> None:
    tokenizer = Tokenizer.from_str(Path(folder, "tokenizer.json").read_text("utf-8-sig"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    templates = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    template = templates.from_string(
        Path(folder, "chat_template.jinja").read_text("utf-8-sig"),
        json.loads(Path(folder, "tokenizer_config.json").read_bytes()),  # bos_token and the like
    )
    async with (
        aioqnn.Backend(library) as backend,
        aioqnn.open_generator(folder, backend=backend, priority="low") as model,
    ):
        frames, session, messages = collections.Counter(), model.session(), []
        watching = asyncio.create_task(watch(await camera_model(backend), frames))
        while print("> ", end="", flush=True) or (
            line := (await asyncio.to_thread(sys.stdin.readline)).strip()
        ):
            messages.append({"role": "user", "content": line})
            conversation = template.render(messages=messages, add_generation_prompt=True)
            text = await answer(session, tokenizer, conversation)
            messages.append({"role": "assistant", "content": text})
            print(f"\n({len(session.tokens)} tokens so far; camera frames: {dict(frames)})")
        watching.cancel()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__))
