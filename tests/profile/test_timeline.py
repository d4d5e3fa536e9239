"""Where events land in time."""

from hypothesis import given, settings
from hypothesis import strategies as st

from aioqnn._qnn.events import RawEvent
from aioqnn.profile import Profile, _groups, _timeline
from aioqnn.profile._data import CallRows
from aioqnn.profile._profile import profile_of_rows
from tests.profile.captures import US, event, htp_events, parsed, profile_of
from tests.profile.conftest import Telemetry


def accelerator(rows, window, max_ops=128, clocks=()):
    [found] = _timeline.device(profile_of(rows)._as_run(), window, max_ops, clocks).children
    return found._replace(children=list(found.children))


def places(parent):
    return [(child.name, child.start, child.end) for child in parent.children]


def test_cycles_lie_end_to_end_after_the_waiting():
    found = accelerator(htp_events({"a": 600, "b": 300, "c": 100}), (0, 3500))
    assert (found.start, found.end) == (500, 3000)
    assert places(found) == [("a", 1000, 2200), ("b", 2200, 2800), ("c", 2800, 3000)]
    assert {child.attributes["qnn.timing"] for child in found.children} == {"estimated"}


def test_an_op_of_no_cycles_is_still_seen():
    found = accelerator(htp_events({"a": 0, "b": 5, "c": 0}, 100, 100), (0, 100))
    assert places(found) == [("a", 0, 1), ("b", 1, 99), ("c", 99, 100)]


def test_the_heaviest_keep_their_order_and_one_interval_stands_for_the_rest():
    found = accelerator(htp_events({"a": 1, "b": 3, "c": 2, "d": 4}, 100, 100), (0, 100), 2)
    assert places(found) == [("b", 0, 30), ("d", 30, 70), ("other ops", 70, 100)]
    assert found.children[2].attributes["qnn.op.cycles"] == 3
    assert (found.attributes["qnn.ops.count"], found.attributes["qnn.ops.omitted"]) == (4, 2)


def test_timestamps_are_used_on_a_known_clock_and_on_an_unknown_one():
    rows = [event("all", 400, US, 50, 0, 7020), event("a", 404, US, 10, 1, 7025)]
    rows.append(event("b", 404, US, 20, 1, 7045))
    known = accelerator(rows, (100, 200), clocks=(0, -6900))
    assert places(known) == [("a", 125, 135), ("b", 145, 165)]
    assert {child.attributes["qnn.timing"] for child in known.children} == {"measured"}
    assert places(accelerator(rows, (100, 200))) == [("a", 105, 115), ("b", 125, 145)]


def test_measured_times_that_had_to_shrink_are_called_estimates():
    rows = [event("all", 400, US, 100), event("a", 404, US, 150, 1), event("b", 404, US, 50, 1)]
    found = accelerator(rows, (0, 100))
    assert places(found) == [("a", 0, 75), ("b", 75, 100)]
    assert {child.attributes["qnn.timing"] for child in found.children} == {"estimated"}


_numbers = st.integers(0, 300) | st.integers(0, 2**64 - 1)
_events = st.builds(
    RawEvent,
    depth=st.integers(0, 3),
    type=st.sampled_from([0, 100, 300, 400, 404, 404, 404, 407, 3003, 3004, 3012, 9999]),
    unit=st.sampled_from([0, 1, 1, 1, 2, 3, 3, 3, 5, 1000]),
    value=_numbers | st.floats() | st.integers(-9, 0),
    timestamp=st.just(0) | _numbers,
    identifier=st.sampled_from(["a:OpId_1 (cycles)", "a:OpId_1 (us)", ""])
    | st.text("a/: <\n\0é模", max_size=3),
    data=st.none(),
    file_name=st.none(),
)


def assert_inside(intervals, start, end):
    for interval in intervals:
        assert start <= interval.start < interval.end <= end
        assert_inside(interval.children, interval.start, interval.end)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(_events, max_size=12), st.integers(1, 2000), st.integers(0, 5))
def test_children_lie_inside_their_parents_for_any_events(rows, length, max_ops):
    window = 50, 50 + length
    assert_inside([_timeline.device(profile_of(rows)._as_run(), window, max_ops, (0,))], *window)
    assert_inside(_timeline.stages(rows, window)[1], *window)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(_events, max_size=12), st.sampled_from(["execute", "load"]))
def test_any_events_make_nested_spans_and_every_report(rows, operation):
    profile = profile_of_rows(CallRows(rows, {"operation": operation}))
    telemetry = Telemetry()
    profile.emit_spans(telemetry.tracing())
    telemetry.assert_nested()
    for report in (str, Profile.waterfall, Profile.to_html, Profile.to_chrome_trace):
        assert report(profile)
    assert parsed(profile.to_json().encode(), "").ops == profile.ops


def layers(count):
    """Each layer has 100 cycles: 60 in its attention's four ops, and 40 in two others."""
    cycles = {"/embed/Gather": 7}
    for layer in (f"/encoder/layer.{number}" for number in range(count)):
        cycles |= {f"{layer}/attention/self/op{at}": 6 * (at + 1) for at in range(4)}
        cycles |= {f"mask{layer[-1]}": 1, f"{layer}/output/Add": 5, f"{layer}/output/Norm": 35}
    return cycles


def tree(interval):
    return {child.name: tree(child) for child in interval.children}


def test_ops_nest_by_name_prefix_and_keep_their_names():
    found = tree(accelerator(htp_events(layers(2), 2090, 2090), (0, 2090)))
    assert list(found) == ["/embed/Gather", "encoder", "mask0", "mask1"]
    assert found["encoder"]["layer.1"] == {
        "attention/self": {f"/encoder/layer.1/attention/self/op{at}": {} for at in range(4)},
        "/encoder/layer.1/output/Add": {},
        "/encoder/layer.1/output/Norm": {},
    }


def test_groups_count_against_the_budget_and_cover_the_ops_that_it_leaves_out():
    found = accelerator(htp_events(layers(3), 3100, 3100), (0, 3100), 10)
    encoder, rest = found.children
    assert (rest.name, rest.attributes["qnn.op.cycles"]) == ("other ops", 7 + 3)
    assert (found.attributes["qnn.ops.count"], found.attributes["qnn.ops.omitted"]) == (22, 19)
    for number, layer in enumerate(encoder.children):
        assert (layer.start, layer.end) == (1000 * number, 1000 * number + 1000)
        assert layer.attributes == {
            "qnn.group.name": f"encoder/layer.{number}",
            "qnn.group.ops": 6,
            "qnn.group.cycles": 100,
            "qnn.timing": "estimated",
        }
        inside = [(child.name, child.end - child.start) for child in layer.children]
        assert inside == [("attention/self", 600), (f"/encoder/layer.{number}/output/Norm", 350)]
    assert number == 2


def test_a_group_of_ops_with_timestamps_reaches_from_the_first_to_the_last():
    rows = [event(f"/block/op{at}", 404, US, 5, 0, 110 + 10 * at) for at in range(4)]
    [block] = accelerator(rows, (100, 200), clocks=(0,)).children
    assert (block.name, block.start, block.end) == ("block", 110, 145)
    assert [child.start for child in block.children] == [110, 120, 130, 140]


def test_a_module_has_a_level_for_each_word_but_its_numbers():
    assert _groups._module_prefixes("model.layers.10.mlp")[-1] == ("model", "layers.10", "mlp")
