"""Backends that share one loaded library, which is not safe to load on from two threads."""

import asyncio

import pytest

import aioqnn
from tests.conformance import until

from .marks import modes
from .rig import Model, settle

LOAD = "contextCreateFromBinary"


@modes("blocking")
@pytest.mark.parametrize("second", ["load", "create", "free"])
async def test_one_backend_waits_for_the_load_of_another(rig, second):
    binary = rig.sources[0].binary
    async with rig.open() as one, aioqnn.Backend(rig.qnn.path) as other:
        running = Model(await other.load(binary), rig.sources[0])
        spare = await other.load(binary)
        rig.qnn.hold(LOAD, 1)
        first = asyncio.ensure_future(one.load(binary))
        await until(lambda: rig.qnn.holding(LOAD), "the first load to be held")
        steps = {
            "load": lambda: other.load(binary),
            "create": other.create_context,
            "free": spare.aclose,
        }
        waiting = asyncio.ensure_future(steps[second]())
        for tag in range(50):  # calls go on meanwhile, and give the other step time to go wrong
            await running.works(tag)
            await settle()
        assert not waiting.done()
        rig.qnn.resume()
        await asyncio.gather(first, waiting)


async def test_two_backends_load_at_once_on_the_real_library(sources):
    async def rounds(source):
        async with aioqnn.Backend() as backend:
            for tag in range(300):
                async with await backend.load(source.binary) as context:
                    if not tag % 100:
                        await Model(context, source).works(tag)

    await asyncio.gather(*map(rounds, sources[:2]))
