"""A step is all or nothing, whatever ends it."""

import asyncio
import gc
import itertools
import random

import anyio
import numpy as np
import pytest

import aioqnn
from aioqnn import AbortedError, CancelToken, ClosedError, InputError, Sampler, TimedOutError
from tests.compose.test_memory import allocated, registrations  # noqa: F401
from tests.conformance import until
from tests.conformance.controller import RESTART

from .conftest import generated

PROMPT = [3, 9, 27, 5, 14, 8]
ANSWER = [7, 8, 5, 20, 21, 30, 21, 30]  # the likeliest by `bundles.reference`


async def test_stopping_and_going_on(model):
    session = model.session()
    assert await generated(session, np.array(PROMPT), stop=[20]) == ANSWER[:3]
    assert await generated(session, [], max_tokens=0) == []
    async with session.generate([]) as tokens:
        assert [await anext(tokens), await anext(tokens)] == ANSWER[3:5]
    assert session.tokens == PROMPT + ANSWER[:5]
    with pytest.raises(ClosedError, match="closed"):
        await anext(tokens)
    assert await generated(session, [], max_tokens=3) == ANSWER[5:]


def test_on_trio(bundle):
    async def main():
        async with aioqnn.open_generator(bundle) as model:
            return await generated(model.session(), PROMPT, max_tokens=8, timeout=600)

    assert anyio.run(main, backend="trio") == ANSWER


async def test_a_full_context_loses_nothing(model):
    session, got = model.session(), []
    with pytest.raises(InputError, match="is full: it takes 32"):
        async with session.generate(PROMPT * 5, stop=()) as tokens:
            async for token in tokens:
                got.append(token)
    assert (len(got), session.tokens) == (2, PROMPT * 5 + got)
    with pytest.raises(InputError, match="needs 1 more"):
        await session.feed([1])
    session.rewind(2)
    assert await generated(session, [], max_tokens=2, stop=()) == got


@pytest.mark.parametrize(
    ("ids", "options", "cause"),
    [
        ("hello", {}, "str that holds no token ids"),
        ([[1, 2]], {}, "flat list"),
        ([1, 48], {}, r"ids\[1\] is 48.* 0 to 47"),
        ([], {}, "empty"),
        (itertools.repeat(1), {}, "ids has over 1,048,576 ids"),
        ([1], {"stop": range(10**12)}, "stop has over 1,048,576 ids"),
        ([1], {"max_tokens": -1}, "max_tokens"),
        ([1], {"stop": "</s>"}, "stop is a str"),
        ([1], {"sample": 0.8}, "Sampler"),
        ([1], {"cancel": True}, "CancelToken"),
    ],
)
async def test_mistakes_change_nothing(model, ids, options, cause):
    session = model.session()
    with pytest.raises(InputError, match=cause):
        await generated(session, ids, **options)
    assert session.tokens == []


async def test_a_context_past_the_limit_is_refused_before_the_folder_is_read(tmp_path):
    with pytest.raises(InputError, match=r"context_length is 131073\. .* to 131072"):
        await aioqnn.open_generator(tmp_path, context_length=131_073).__aenter__()


async def test_one_task_at_a_time_and_not_after_closing(bundle):
    async with aioqnn.open_generator(bundle) as model:
        session = model.session()
        first, second = await asyncio.gather(*map(session.feed, ([1], [2])), return_exceptions=True)
        assert (first.shape, session.tokens) == ((48,), [1])
        assert "in use" in str(second)
        with pytest.raises(InputError, match="from 0 to 1"):
            session.rewind(2)
        with pytest.raises(InputError, match="no id"):
            await generated(session, [], sample=lambda logits: logits.max())
    with pytest.raises(ClosedError):
        await session.feed([1])


async def test_the_cache_is_shared_and_goes_with_its_session(bundle, conformance, allocated):  # noqa: F811
    async with aioqnn.open_generator(bundle, backend=conformance.path) as model:
        gc.disable()
        try:
            session = model.session()
            for _ in range(2):
                async with session.generate(PROMPT, max_tokens=3) as tokens:
                    assert [token async for token in tokens] == ANSWER[:3]
                session.rewind(9)
                assert (allocated.value, len(registrations(conformance))) == (1, 4 * 2)  # strides
            del session
            await until(lambda: allocated.value == 0)
        finally:
            gc.enable()


async def test_a_shared_cache_is_registered_again_after_a_restart(bundle, conformance, allocated):  # noqa: F811
    async with (
        aioqnn.open_generator(bundle, backend=conformance.path) as model,
        model.session().generate(PROMPT, max_tokens=6) as tokens,
    ):
        given = [await anext(tokens) for _ in range(3)]
        before = len(registrations(conformance))
        conformance.restart()
        assert [*given, *[token async for token in tokens]] == ANSWER[:6]
        assert len(registrations(conformance)) > before and conformance.breaches() == []


async def test_a_cache_that_the_driver_cannot_allocate_is_ordinary_memory(model, monkeypatch):
    async def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(aioqnn.Backend, "shared_array", refuse)
    async with model.session().generate(PROMPT, max_tokens=3) as tokens:
        assert [token async for token in tokens] == ANSWER[:3]


async def test_a_feed_that_is_cancelled_in_its_last_chunk(bundle, conformance):
    async with aioqnn.open_generator(bundle, backend=conformance.path) as model:
        session, token = model.session(), CancelToken()
        conformance.hang()
        feeding = asyncio.ensure_future(session.feed(PROMPT, cancel=token))
        for _ in range(2):
            [held] = await conformance.held()
            held.release()
            await until(lambda held=held: held not in conformance.holding())
        await conformance.held()
        token.cancel()
        with pytest.raises(AbortedError):
            await feeding  # while the device still has the call
        assert session.tokens == []
        conformance.resume()
        assert await generated(session, PROMPT, max_tokens=8) == ANSWER


async def test_a_high_priority_call_waits_for_one_step_at_most(bundle, conformance):
    async with (
        aioqnn.Backend(conformance.path, lanes=1) as backend,
        aioqnn.open_generator(bundle, backend=backend, priority="low") as chat,
        aioqnn.open_generator(bundle, backend=backend, priority="high") as urgent,
    ):
        quick = urgent.session()
        await quick.feed([1])
        conformance.hold(count=1)
        chats = [asyncio.ensure_future(chat.session().feed(PROMPT * 5)) for _ in range(4)]
        await conformance.held()
        await until(lambda: backend.statistics().waiting == 3)
        before = len(conformance.journal("execute"))
        feeding = asyncio.ensure_future(quick.feed([41]))
        await until(lambda: backend.statistics().waiting == 4)
        conformance.resume()
        await asyncio.gather(feeding, *chats)
        graphs = [entry.handle for entry in conformance.journal("execute")]
        assert graphs.index(graphs[0], 1) - before <= 2  # the parts of the step that was running


@pytest.mark.parametrize("mode", ["blocking", "async-signals"])
@pytest.mark.repeats(mode="blocking")
async def test_a_storm_gives_the_tokens_of_an_undisturbed_run(bundle, conformance, mode):
    chance, endings = random.Random(mode), set()

    async def disturbed(model, seed):
        session, sample, ids, got = model.session(), Sampler(2, seed=seed), [*PROMPT, seed], []
        while len(got) < 20:
            how, token, delay = chance.choice("ctsbr"), CancelToken(), chance.uniform(0, 0.02)
            if how == "c":
                asyncio.get_running_loop().call_later(delay, token.cancel)
            if how == "r" and not conformance.failures_left("execute") and chance.random() < 0.3:
                conformance.fail("execute", RESTART, after=chance.randrange(4))
            options = {"sample": sample, "stop": (), "timeout": delay if how == "t" else None}
            try:
                async with (
                    asyncio.timeout(delay if how == "s" else None),
                    session.generate(ids, cancel=token, **options) as tokens,
                ):
                    async for one in tokens:
                        got.append(one)
                        if len(got) == 20 or chance.random() < 0.5:
                            break
            except (AbortedError, TimeoutError, aioqnn.DeviceLostError) as error:
                endings.add(type(error))
            ids = []
            assert session.tokens == [*PROMPT, seed, *got]
        return got

    conformance.mode(mode)
    conformance.set(memory=mode != "blocking")
    async with (
        aioqnn.Backend(conformance.path) as backend,
        aioqnn.open_generator(bundle, backend=backend) as model,
    ):
        expected = [
            await generated(
                model.session(),
                [*PROMPT, seed],
                max_tokens=20,
                sample=Sampler(2, seed=seed),
                stop=(),
            )
            for seed in range(6)
        ]
        assert await asyncio.gather(*(disturbed(model, seed) for seed in range(6))) == expected
        assert backend.statistics().restarts > 0
    assert endings >= {AbortedError, TimedOutError, TimeoutError}
    assert (conformance.live(), conformance.breaches()) == ({}, [])
