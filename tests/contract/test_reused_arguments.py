"""Mappings and lists that the caller fills again once a call has taken them."""

import asyncio
import collections

import numpy as np
import pytest

from aioqnn._execute import binding

from .marks import modes
from .rig import inputs, settle

pytestmark = modes("blocking")


@pytest.fixture(params=["for room", "for a conversion"])
def waits(request, monkeypatch):
    """Options for a backend whose calls wait before they read their arguments."""
    if request.param == "for room":
        return {"max_pending": 1}
    monkeypatch.setattr(binding, "_HEAVY", 0)
    return {}


def refiller(kind):
    """A function that puts a tag's input into the one container that it always returns."""
    mapping = collections.UserDict() if kind == "mapping" else {}
    rows = collections.deque() if kind == "deque" else []
    nested = [[] for _ in range(8)]

    def fill(tag):
        x = np.asfortranarray(inputs(tag))  # cannot be borrowed
        if kind in ("list", "deque"):
            rows.clear()
            rows.extend(x)
            return rows
        for row, values in zip(nested, x.tolist(), strict=True):
            row[:] = values
        mapping["x"] = nested if kind == "dict of lists" else x
        return mapping

    return fill


KINDS = "dict", "mapping", "list", "deque", "dict of lists"


async def test_a_stream_may_use_one_container_for_every_frame(rig, waits):
    async with rig.open(**waits):
        for kind in KINDS:
            async with rig.model.graph.stream(map(refiller(kind), range(40)), depth=8) as results:
                got = [outputs async for outputs in results]
            for tag, outputs in zip(range(40), got, strict=True):
                rig.model.check(tag, outputs)


async def test_execute_uses_its_arguments_as_they_were(rig, waits):
    async with rig.open(**waits):
        for kind in KINDS:
            first = await rig.running(99)
            fill, out, calls = refiller(kind), {}, []
            for tag in range(8):
                out["y"] = y = np.zeros((8, 8), np.float32)
                calls.append((y, asyncio.create_task(rig.model.graph.execute(fill(tag), out=out))))
                await settle(1)
            fill(50)
            out.clear()
            first.release()
            for tag, (y, call) in enumerate(calls):
                assert (await call)["y"] is y
                rig.model.check(tag, {"y": y})
