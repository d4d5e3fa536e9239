"""One profile and one span for the call, with each part in them."""

import json

import pytest

import aioqnn
from aioqnn._telemetry.parts import MAX_PARTS
from aioqnn.profile import Profile, Tracing
from tests.profile.conftest import telemetry  # noqa: F401
from tests.support.split import host, load, split

from .conftest import inputs

PARTS = ["part 0 (htp)", "part 1 (htp)", "part 2 (onnxruntime)", "part 3 (htp)"]


@pytest.mark.usefixtures("dispatcher")
async def test_one_profile_marks_the_hosts_nodes(htp, mixed, tmp_path):
    graph = (await load(htp, mixed)).graph()
    runs = [(await graph.execute(inputs(), profile="detailed")).profile for _ in range(2)]
    assert [event.name for event in runs[0].events] == PARTS
    assert runs[0].duration == sum(event.value for event in runs[0].events) / 1e6
    assert sum(op.duration for op in runs[0].ops) <= runs[0].duration * 1.001
    Profile.aggregate(runs).save(tmp_path / "saved.json")
    saved = Profile.load(tmp_path / "saved.json")
    assert saved.runs[0].ops == runs[0].ops
    for profile in (runs[0], saved):
        assert [(op.name, op.type) for op in profile.ops if op.host] == [("d", "Max"), ("e", "Neg")]
        assert {"a", "y"} <= {op.name for op in profile.ops if not op.host and op.cycles}
        for report in (profile.table(None), profile.waterfall(None), profile.to_csv()):
            assert "Max (host)" in report
        assert "Max (host)" in profile.to_html()
        slices = [event["name"] for event in json.loads(profile.to_chrome_trace())["traceEvents"]]
        assert {*PARTS, "a", "d"} <= set(slices)
    basic = (await graph.execute(inputs(), profile="basic")).profile
    assert not basic.ops and PARTS[2] in basic.table(None)


async def traced(sdk, model, profile, given, **budgets):
    tracing = Tracing(tracer_provider=sdk.provider, **budgets)
    async with aioqnn.Backend(tracing=tracing) as backend:
        await (await load(backend, model)).graph().execute(given, profile=profile)
    sdk.assert_nested()
    return sdk.one("qnn.execute split")


@pytest.mark.parametrize("profile", ["off", "sampled"])
async def test_each_part_is_a_span_below_the_call(telemetry, mixed, profile):  # noqa: F811
    call = await traced(telemetry, mixed, profile, inputs())
    queue, *parts = telemetry.children(call)
    assert [span.name for span in (queue, *parts)] == ["queue", *PARTS]
    times = [time for span in parts for time in (span.start_time, span.end_time)]
    assert times == sorted(times)
    assert parts[2].attributes["qnn.part.reason"] == "other"  # free text stays out
    if profile == "sampled":
        assert [span.name for span in telemetry.children(parts[2])] == ["d", "e"]
        [accelerator] = telemetry.children(parts[3])
        assert "y" in [span.name for span in telemetry.children(accelerator)]


@pytest.mark.parametrize("ops", [0, 2, 6])
async def test_its_parts_share_one_budget_of_op_spans(telemetry, mixed, ops):  # noqa: F811
    await traced(telemetry, mixed, "detailed", inputs(), op_spans_per_call=ops)
    made = [s for s in telemetry.spans if "qnn.op.name" in s.attributes or s.name == "other ops"]
    assert (ops > 3) <= len(made) <= ops + 1


async def test_past_the_budget_there_is_only_the_call(telemetry, mixed):  # noqa: F811
    call = await traced(telemetry, mixed, "sampled", inputs(), stage_spans_per_second=4)
    assert not telemetry.children(call) and call.attributes["qnn.stages.omitted"] == 9
    assert call.attributes["qnn.parts.backends"] == ("htp", "onnxruntime")


async def test_outputs_say_what_ran_where(htp, mixed):
    outputs = await (await load(htp, mixed)).graph().execute(inputs())
    assert [part.backend for part in outputs.parts] == ["htp", "htp", "onnxruntime", "htp"]
    assert outputs.parts[2].nodes == ("d", "e")


async def test_of_very_many_parts_the_longest_have_spans(telemetry):  # noqa: F811
    count = MAX_PARTS + 3
    model = await split([host(f"t{n + 1} = Neg t{n}") for n in range(count)], "t0", f"t{count}")
    call = await traced(telemetry, model, "off", inputs(names="t0"))
    assert call.attributes["qnn.parts.count"] == count
    assert len(telemetry.children(call)) == 1 + MAX_PARTS
