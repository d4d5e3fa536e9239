"""What a streamed token costs the server, and the server's memory under chats and hang-ups.

python -m benchmarks.chatting            # the cost
python -m benchmarks.chatting 600        # the memory, over that many seconds
"""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import psutil

import aioqnn
from aioqnn._serve.access import Access
from aioqnn._serve.app import create_app
from aioqnn._serve.limits import Limits
from aioqnn._serve.models import Catalog
from aioqnn._serve.openai.models import LanguageModel, ServedGenerator
from aioqnn._serve.server import Server, listen
from tests.conformance import Conformance
from tests.conformance.build import install
from tests.embed import folders
from tests.generate import bundles
from tests.product.serving import client_for
from tests.serve import wire
from tests.serve.running import serving
from tests.support import models

from .generating import VOCAB, write_shell
from .harness import report, run

TOKENS, ROUNDS = 500, 7
#: After these, each of the toy model's choices leads by over 0.4 in `bundles.reference`. Its logits
#: move by 0.1 with how much of a prompt was cached, which would tip a closer choice.
OPENINGS = "t21", "t31", "t43", "t46"
#: A client in a process of its own, so that its work is not counted.
CLIENT = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
for request in sys.stdin:
    connection.request("POST", "/v1/chat/completions", request)
    print(connection.getresponse().read().count(b"data: "), flush=True)
"""


def chat(*texts: str, **fields: object) -> dict[str, object]:
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"model": "talk", "messages": messages, **fields}


async def token_costs(folder: Path, library: str) -> tuple[float, float]:
    """The process's CPU time for a token, through `Session.generate` and through the server."""
    (folder / "chat_template.jinja").write_text(bundles.TEMPLATE)
    limits, served, listener = Limits(), ServedGenerator("talk"), listen("127.0.0.1", 0)
    async with aioqnn.Backend(library) as backend:
        model = await aioqnn.open_generator(folder, backend=backend)
        served.loaded(await LanguageModel.of(model, 1))
        server = Server(create_app(backend, Catalog([served]), limits, Access()), limits)
        running = asyncio.create_task(server.serve([listener]))
        pipe, port = asyncio.subprocess.PIPE, str(listener.getsockname()[1])
        client = await asyncio.create_subprocess_exec(
            sys.executable, "-c", CLIENT, port, stdin=pipe, stdout=pipe
        )
        request = json.dumps(chat("t1", max_tokens=TOKENS, stream=True, stop=["\n\n"]))
        session, direct, streamed = model.session(), [], []
        await session.feed([3, 9, 1, 8])
        for _ in range(ROUNDS):
            session.rewind(len(session.tokens) - 4)
            start = time.process_time()
            async with session.generate([], max_tokens=TOKENS) as tokens:
                assert len([token async for token in tokens]) == TOKENS
            middle = time.process_time()
            client.stdin.write(request.encode() + b"\n")
            assert int(await client.stdout.readline()) == TOKENS + 3
            direct.append(middle - start)
            streamed.append(time.process_time() - middle)
        await client.communicate(b"")
        server.should_exit = True
        await running
    return median(direct) / TOKENS, median(streamed) / TOKENS


async def cost(scratch: Path) -> None:
    for name in ("small", "large"):
        (scratch / name).mkdir()
    small = await bundles.write(scratch / "small", (16, 1), (512,))
    large = await write_shell(scratch / "large")
    tokenizer = json.loads((small / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {f"t{number}": number for number in range(VOCAB)}
    (large / "tokenizer.json").write_text(json.dumps(tokenizer))
    bundles.configure(small, 512, eos=())
    device = Conformance(install(scratch))
    device.hollow()
    for what, folder in (("a 1.7B model's tensors", large), ("a toy model's", small)):
        direct, streamed = await token_costs(folder, device.path)
        figures = {"generate µs": direct * 1e6, "server µs": streamed * 1e6, "÷": streamed / direct}
        report(f"A streamed token, with {what}", figures, "≤ 2, aim 1.3")


async def converse(http: httpx.AsyncClient, word: str, counts: Counter[str]) -> None:
    """Two turns, again and again, whose text must not change. Every other round hangs up too."""
    expected = None
    while True:
        texts = [word]
        for _ in range(2):
            answer = await http.post("/v1/chat/completions", json=chat(*texts, max_tokens=4))
            texts += answer.json()["choices"][0]["message"]["content"], "t1"
            counts["chats"] += 1
        assert texts == (expected := expected or texts)
        if random.random() < 0.5:
            request = chat(word, stream=True)
            async with http.stream("POST", "/v1/chat/completions", json=request) as stream:
                await anext(stream.aiter_raw())
            counts["hang-ups"] += 1
        await asyncio.sleep(random.uniform(1, 3))


async def repeat(http: httpx.AsyncClient, path: str, request: dict, counts: Counter[str]) -> None:
    while True:
        for answer in await asyncio.gather(*(http.post(path, **request) for _ in range(3))):
            counts[path] += answer.raise_for_status().is_success
        await asyncio.sleep(1)


async def soak(scratch: Path, seconds: float) -> None:
    (talk := scratch / "talk").mkdir()
    (await bundles.write(talk) / "chat_template.jinja").write_text(bundles.TEMPLATE)
    words, camera = folders.write(scratch / "words"), models.matmul(scratch / "camera.onnx")
    device, counts, sizes = Conformance(install(scratch)), Counter(), []
    options = "--backend", device.path, "--priority", "camera:high"
    variables = device.environment("conformance.set(journaling=False)")
    with serving([talk, words, camera.path], *options, **variables) as (url, process):
        async with client_for(url) as http, asyncio.TaskGroup() as group:
            texts = {"json": {"model": "words", "input": ["a b c", "d", "e f"] * 3}}
            work = [converse(http, word, counts) for word in OPENINGS]
            work.append(repeat(http, "/v1/embeddings", texts, counts))
            work.append(
                repeat(http, "/v2/models/camera/infer", wire.request(camera.sample()), counts)
            )
            tasks = [group.create_task(each) for each in work]
            for _ in range(20):
                await asyncio.sleep(seconds / 20)
                sizes.append(psutil.Process(process.pid).memory_info().rss / 2**20)
            for task in tasks:
                task.cancel()
    print(dict(counts), np.round(sizes, 1))
    report("The server's growth after the first quarter, MiB", {"": sizes[-1] - sizes[4]}, "flat")


async def main(scratch: Path) -> None:
    await (soak(scratch, float(sys.argv[1])) if sys.argv[1:] else cost(scratch))


if __name__ == "__main__":
    run(main, settle_malloc=False)
