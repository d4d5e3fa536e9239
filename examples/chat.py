"""A chat at low priority, beside a model that keeps its deadline. Ctrl-C stops an answer.

    optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct \
        --task text-generation-with-past smollm2
    python examples/chat.py smollm2 [backend]

An empty line ends it.
"""

import asyncio
import collections
import signal
import sys

import numpy as np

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


async def answer(session: aioqnn.Session, messages: list[dict[str, str]]) -> str:
    stopped, text, loop = aioqnn.CancelToken(), "", asyncio.get_running_loop()
    signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(stopped.cancel))
    try:
        async with session.chat(messages, cancel=stopped) as reply:
            async for piece in reply:
                print(piece, end="", flush=True)
                text += piece
    except aioqnn.AbortedError:
        print(" [stopped]", end="")
    except aioqnn.InputError as too_long:
        print(f" [{too_long}]", end="")
    finally:
        signal.signal(signal.SIGINT, lambda *_: print("\nAn empty line ends the chat."))
    return text


async def main(folder: str, library: str = "htp") -> None:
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
            messages.append({"role": "assistant", "content": await answer(session, messages)})
            print(f"\n({len(session.tokens)} tokens so far; camera frames: {dict(frames)})")
        watching.cancel()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__))
