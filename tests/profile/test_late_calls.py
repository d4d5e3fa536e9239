"""What the span of a late call says."""

import asyncio

import numpy as np
import pytest

import aioqnn
from tests.support import graphs

X = np.ones((8, 8), np.float32)


@pytest.mark.parametrize("flooded", [False, True])
async def test_a_late_call_names_its_blockers_and_links_to_them(conformance, telemetry, flooded):
    tracing = telemetry.tracing(stage_spans_per_second=30)
    async with aioqnn.Backend(conformance.path, lanes=1, tracing=tracing) as backend:
        binary = await graphs.binary(backend, lambda builder: graphs.matmul(builder, weights=X))
        chat, camera = [(await backend.load(binary, name=n)).graph() for n in ("chat", "camera")]
        for _ in range(30 * flooded):  # calls that were on time use up their budget of spans
            await chat.execute(X)
        conformance.hold("execute", 1)
        holder = asyncio.create_task(chat.execute(X))
        [held] = await conformance.held()
        patient, cancelled = (asyncio.create_task(camera.execute(X)) for _ in range(2))
        with pytest.raises(aioqnn.TimedOutError):
            await camera.execute(X, timeout=0.01)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        held.release()
        await asyncio.gather(holder, patient)

    blocker = telemetry.named("qnn.execute chat")[-1]
    assert "qnn.blocked_by" not in blocker.attributes
    late = {span.attributes["qnn.outcome"]: span for span in telemetry.named("qnn.execute camera")}
    assert sorted(late) == ["cancelled", "ok", "timeout"]
    for outcome, span in late.items():
        assert span.attributes["qnn.blocked_by"] == ("chat",)
        assert [link.context.span_id for link in span.links] == [blocker.context.span_id]
        if outcome != "ok":
            assert [child.name for child in telemetry.children(span)] == ["queue"]
            assert span.attributes["qnn.device.duration"] == 0
    assert late["timeout"].attributes["qnn.queue.duration"] >= 0.009
    telemetry.assert_nested()


async def test_a_call_past_the_stage_budget_still_says_who_delayed_it(conformance, telemetry):
    tracing = telemetry.tracing(stage_spans_per_second=0)
    async with aioqnn.Backend(conformance.path, lanes=1, tracing=tracing) as backend:
        binary = await graphs.binary(backend, lambda builder: graphs.matmul(builder, weights=X))
        chat, camera = [(await backend.load(binary, name=n)).graph() for n in ("chat", "camera")]
        conformance.hold("execute", 1)
        holder = asyncio.create_task(chat.execute(X))
        [held] = await conformance.held()
        asyncio.get_running_loop().call_later(0.01, held.release)
        await camera.execute(X)
        await holder

    blocker, late = telemetry.one("qnn.execute chat"), telemetry.one("qnn.execute camera")
    assert late.attributes["qnn.blocked_by"] == ("chat",)
    assert [link.context.span_id for link in late.links] == [blocker.context.span_id]
    assert late.attributes["qnn.stages.omitted"] == 2 and not telemetry.children(late)
    waited, ran = (late.attributes[f"qnn.{stage}.duration"] for stage in ("queue", "device"))
    assert 0 < waited < waited + ran <= (late.end_time - late.start_time) / 1e9 + 1e-9
