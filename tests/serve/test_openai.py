"""OpenAI's routes, through OpenAI's own client."""

import asyncio
import inspect
import shutil
from contextlib import AsyncExitStack

import numpy as np
import openai
import pytest

import aioqnn
from aioqnn._serve import fields
from aioqnn._serve.access import Access
from aioqnn._serve.app import create_app
from aioqnn._serve.limits import Limits
from aioqnn._serve.models import Catalog, Served
from aioqnn._serve.server import Server, listen
from aioqnn.cli import terminal
from aioqnn.cli.parameters import Loading
from aioqnn.cli.served import wanted_models
from aioqnn.cli.served_tasks import TASKS
from tests.conformance import until
from tests.embed import folders
from tests.generate import bundles
from tests.generate.bundles import greedy
from tests.generate.conftest import bundle  # noqa: F401
from tests.product.serving import client_for
from tests.serve import fuzz_openai, wire
from tests.serve.running import serving

# The client marks /v1/completions so, but editors still use it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = {"model": "talk-0.5b", "messages": [{"role": "user", "content": "t27 t5 t14"}]}
PROMPT = "t3 t9 t27 t5 t14 t8"


@pytest.fixture(scope="module")
def paths(bundle, matmul, tmp_path_factory):  # noqa: F811
    root = tmp_path_factory.mktemp("served")
    talk = shutil.copytree(bundle, root / "talk-0.5b")
    (talk / "chat_template.jinja").write_text(bundles.TEMPLATE)
    words = folders.write(root / "words", folders.LONGEST)
    return [str(talk), f"base={bundle}", str(words), f"camera={matmul.path}"]


@pytest.fixture
async def start(conformance, paths):
    """Starts a server of all the models on this loop, and gives an async client."""

    async def start(**limits):
        limits = Limits(**limits)
        options = {"priority": ["camera:high"]}
        wanted = wanted_models(paths, Loading(verify=False), options)
        backend = await stack.enter_async_context(aioqnn.Backend(conformance.path))
        catalog = Catalog(TASKS[one.task].served(one.name) for one in wanted)
        for one in wanted:
            catalog.find(one.name, Served).loaded(await TASKS[one.task].open(backend, one, limits))
        server = Server(create_app(backend, catalog, limits, Access("secret")), limits)
        listener = listen("127.0.0.1", 0)
        running = asyncio.create_task(server.serve([listener]))

        async def stop():
            conformance.resume()
            server.should_exit = True
            await running

        stack.push_async_callback(stop)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)
        client.url, client.backend = url, backend
        client.talk = catalog.find("talk-0.5b", Served)
        return await stack.enter_async_context(client)

    async with AsyncExitStack() as stack:
        yield start


async def result(call):
    """What a call of either client gives. A stream becomes a list."""
    value = await call if inspect.isawaitable(call) else call
    if isinstance(value, openai.AsyncStream):
        return [chunk async for chunk in value]
    return list(value) if isinstance(value, openai.Stream) else value


async def drive_every_route(client):
    chat, complete, embed = client.chat.completions, client.completions, client.embeddings
    listed = await result(client.models.list())
    assert [model.id for model in listed.data] == ["talk-0.5b", "base", "words"]
    assert (await result(client.models.retrieve("words"))).object == "model"

    text = greedy(PROMPT, 4)
    harmless = {"n": 1, "tools": [], "presence_penalty": 0.0, "user": "me", "store": False}
    whole = await result(chat.create(**HELLO, max_completion_tokens=4, **harmless))
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (6, 10)
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = await result(chat.create(**HELLO, stop=[text[4:7]], **streamed))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text[:4]
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert (chunks[-1].choices[0].finish_reason, last.choices) == ("stop", [])
    assert last.usage.prompt_tokens_details.cached_tokens == 5
    parts = [{"role": "developer", "content": [{"type": "text", "text": "t1"}]}]
    hot = {"model": "talk-0.5b", "messages": parts, "temperature": 2, "extra_body": {"top_k": -1}}
    texts = [
        (await result(chat.create(**hot, max_tokens=8, seed=seed))).choices[0].message.content
        for seed in (-1, -1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]

    both = await result(complete.create(model="base", prompt=[PROMPT, PROMPT], max_tokens=4))
    assert [(one.index, one.text) for one in both.choices] == [(0, f" {text}"), (1, f" {text}")]
    ids = [int(word[1:]) for word in PROMPT.split()]
    chunks = await result(complete.create(model="base", prompt=ids, max_tokens=4, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == f" {text}"

    for form in ({}, {"encoding_format": "float", "dimensions": 8}):
        answer = await result(embed.create(model="words", input=["a b", "c"], **form))
        expected = [folders.reference("a b"), folders.reference("c")]
        np.testing.assert_allclose([one.embedding for one in answer.data], expected, atol=5e-3)
        assert answer.usage.prompt_tokens == 7

    async def refused(create, request, status, cause, param=None, code=None):
        with pytest.raises(openai.APIStatusError, match=cause) as caught:
            await result(create(**request))
        assert (caught.value.status_code, caught.value.param) == (status, param)
        assert code in (None, caught.value.code)

    def saying(content, role="user"):
        return HELLO | {"messages": [{"role": role, "content": content}]}

    for key, value in {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "n": 2,
        "logit_bias": {"1": 5},
        "response_format": {"type": "json_object"},
        "frequency_penalty": 0.5,
        "presence_penalty": -1,
        "temperature": 3,
        "max_tokens": 0,
        "stop": [1],
        "messages": [],
    }.items():
        await refused(chat.create, HELLO | {key: value}, 400, key, key)
    words, too_long = {"model": "words", "input": "a"}, (None, "context_length_exceeded")
    stranger = client.with_options(api_key="wrong")
    page = client.with_options(default_headers={"Origin": "https://example.com"})
    for case in (
        (chat.create, saying("t1 " * 40) | {"stream": True}, 400, "43 tokens", *too_long),
        (chat.create, saying([{"type": "image_url"}]), 400, "only text", "messages"),
        (chat.create, saying("", "tool"), 400, "support", "tool_calls"),
        (chat.create, saying("x" * 9_000_000), 413, "over the limit"),
        (chat.create, HELLO | {"extra_headers": {wire.LENGTH: "0"}}, 400, "not JSON"),
        (chat.create, HELLO | {"model": "gpt"}, 404, "talk", "model", "model_not_found"),
        (chat.create, HELLO | {"model": "words"}, 400, "Use /v1/embeddings", "model"),
        (chat.create, HELLO | {"model": "base"}, 400, "no chat template", "model"),
        (complete.create, {"model": "base", "prompt": [48]}, 400, "from 0 to 47"),
        (embed.create, words | {"input": [[1, 2]]}, 400, "check_embedding_ctx_length", "input"),
        (embed.create, words | {"input": "a " * 7}, 400, "9 tokens", *too_long),
        (embed.create, words | {"dimensions": 4}, 400, "8 dimensions", "dimensions"),
        (client.moderations.create, words, 404, "/v1/chat/completions"),
        (stranger.models.list, {}, 401, "Bearer", None, "invalid_api_key"),
        (page.chat.completions.create, HELLO, 403, "--allow-origin"),
    ):
        await refused(*case)


async def test_the_async_client_drives_every_route_and_error(start):
    await drive_every_route(await start())


async def test_the_sync_client_does_so_with_the_command(paths):
    with (
        serving(paths, "--no-verify", AIOQNN_SERVE_TOKEN="secret") as (url, _),
        openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0) as client,
    ):
        await drive_every_route(client)


async def test_overload_a_hang_up_and_a_failure_in_the_middle_of_a_stream(start, conformance):
    client = await start(requests=1)
    create = client.chat.completions.create
    conformance.hold("execute")
    stream = await create(**HELLO, stream=True)
    await conformance.held("execute")
    with pytest.raises(openai.InternalServerError, match="overloaded"):
        await create(**HELLO)
    await stream.close()
    await until(lambda: client.talk.counts["cancel"] == 1)
    conformance.resume()
    answer = await create(**HELLO, max_tokens=4)
    assert answer.choices[0].message.content == greedy(PROMPT, 4)
    # A step has three parts. That was five steps, and the hang-up's one.
    assert len(conformance.executed()) <= 3 * (5 + 1)

    conformance.fail("execute", 1000, after=6)
    with pytest.raises(openai.APIError, match="its log says why"):
        await result(create(**HELLO, stream=True))


async def test_four_chats_embeddings_and_an_urgent_model_share_the_server(start, conformance):
    client = await start()

    async def converse(word):
        messages = [{"role": "system", "content": "t2 t4 t6"}, {"role": "user", "content": word}]
        first = await client.chat.completions.create(**HELLO | {"messages": messages}, max_tokens=3)
        text = first.choices[0].message.content
        messages += {"role": "assistant", "content": text}, {"role": "user", "content": "t1"}
        second = await client.chat.completions.create(
            **HELLO | {"messages": messages}, max_tokens=3
        )
        cached = second.usage.prompt_tokens_details.cached_tokens
        assert cached >= first.usage.total_tokens - 1
        return text, second.choices[0].message.content

    def calls():
        now = client.backend.statistics()
        return now.waiting + now.running

    words = ["t10", "t11", "t12", "t13"]
    alone = [await converse(word) for word in words]
    conformance.hold("execute")
    chats = asyncio.gather(*map(converse, words))
    flood = asyncio.gather(
        *(client.embeddings.create(model="words", input=["a b"] * 5) for _ in range(8))
    )
    await until(lambda: calls() == 12)
    before = len(conformance.executed())
    async with client_for(client.url) as http:
        http.headers["Authorization"] = "Bearer secret"
        [info] = (await http.get("/v2/models/camera")).json()["inputs"]
        request = wire.request({info["name"]: np.full(info["shape"], 777, np.float32)})
        urgent = asyncio.create_task(http.post("/v2/models/camera/infer", **request))
        await until(lambda: calls() == 13)
        conformance.resume()
        assert (await urgent).status_code == 200
    assert await chats == alone
    assert [len(answer.data) for answer in await flood] == [5] * 8
    assert conformance.executed()[before:].index(777) <= 2  # the rest of one step's three parts


async def test_chats_take_turns_where_memory_allows_only_one_cache(start):
    client = await start(cache_memory=1)
    assert client.talk.get().sessions.size == 1
    calls = (client.chat.completions.create(**HELLO, max_tokens=4) for _ in range(3))
    texts = [answer.choices[0].message.content for answer in await asyncio.gather(*calls)]
    assert texts == [greedy(PROMPT, 4)] * 3


async def test_a_pooling_for_all_models_is_only_for_those_that_name_none(
    paths, tmp_path, monkeypatch
):
    silent = shutil.copytree(paths[2], tmp_path / "silent-v1.5")
    shutil.rmtree(silent / "1_Pooling")
    (silent / "modules.json").unlink()
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(tmp_path / "cache"))  # so that there are steps
    monkeypatch.setattr(terminal, "tell_step", (steps := []).append)
    given, options = [paths[2], str(silent), f"told={paths[2]}"], {"pooling": ["max", "told:cls"]}
    pools = {"words": np.mean, "silent-v1.5": np.max, "told": lambda rows, _: rows[0]}
    async with aioqnn.Backend() as backend:
        for one in wanted_models(given, Loading(verify=False), options):
            [vector] = await (await TASKS[one.task].open(backend, one, Limits())).embed(["a b"])
            expected = folders.reference("a b", lambda rows, one=one: pools[one.name](rows, 0))
            np.testing.assert_allclose(vector, expected, atol=5e-3)
    assert steps


def test_any_value_in_any_field_is_parsed_or_refused():
    for data in fuzz_openai.seeds():
        fuzz_openai.check(data)


def test_a_body_may_start_with_a_byte_order_mark():
    assert fields.decoded(b'\xef\xbb\xbf{"n": 1}', if_too_large="", if_invalid="") == {"n": 1}
