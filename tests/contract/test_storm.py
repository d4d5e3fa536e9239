"""A short storm. storm.py runs a long one."""

import asyncio

import aioqnn
from tests.conformance import MODES

from .rig import Model, settle
from .storm import storm


async def test_a_storm_leaves_nothing_wrong_lost_or_leaked(rig, mode):
    outcomes = await storm(rig, seed=MODES.index(mode), calls=600)
    assert min(outcomes[outcome] for outcome in ("completed", "cancelled", "timed_out")) > 0


async def test_a_storm_of_cancellations_on_the_real_library(dispatcher, sources):
    """Without the conformance backend's lock, which could hide a race from ThreadSanitizer."""

    async def caller(model, tags):
        for tag in tags:
            task = asyncio.create_task(model.works(tag, profile=("off", "detailed")[tag % 2]))
            if tag % 3 == 0:
                await settle(tag % 5)
                task.cancel()
            await asyncio.wait([task])
            assert (tag % 3 == 0 and task.cancelled()) or task.result()

    async with aioqnn.Backend() as backend:
        models = [Model(await backend.load(source.binary), source) for source in sources]
        tags = iter(range(900))
        await asyncio.gather(*(caller(models[index % 3], tags) for index in range(24)))
        assert backend.statistics().completed >= 600
