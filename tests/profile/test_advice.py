"""Fused groups, findings and comparisons, on events written by hand."""

import csv
import json
import pickle

import pytest

from aioqnn.cli.app import invoke
from aioqnn.profile import Profile
from aioqnn.profile._details import Detail, Details, OpTable, table_of_parts
from aioqnn.profile._parts import backend_part, host_part
from aioqnn.profile._reports.compare import compare_profiles
from tests.profile.captures import htp_events, parsed, profile_of


def profile(*lines, **details):
    """Each line is a node, its type, its cycles and perhaps its user's name."""
    rows = [line.split() for line in lines]
    names = {node: ((*name, node)[0], kind) for node, kind, _, *name in rows}
    events = htp_events({node: int(cycles) for node, _, cycles, *_ in rows})
    return profile_of(events, ops=OpTable(names, Details.of(details)))


def shares(rows):
    return {row.name: round(row.share, 2) for row in rows if row.share}


def changes(before, after):
    groups = compare_profiles(before, after, 0.1, 0).groups
    return {(one.name, one.type, one.verdict) for one in groups}


def test_all_that_is_known_of_an_op_is_in_its_fields():
    found = profile("a Relu 5", a=Detail("m", ((1, 2),), ((1, 2),), "int8"))
    for row in (*found.ops, *found.by_op(), pickle.loads(pickle.dumps(found.ops[0]))):
        fields = row._asdict()
        assert (fields["module"], fields["output_shapes"], row.dtype) == ("m", ((1, 2),), "int8")
        assert "module='m'" in repr(row)


def test_cycles_that_land_on_the_next_op_are_shown_as_a_group(telemetry):
    found = profile(
        *("c1 Conv2d 0", "r1 Relu 5000", "c2 Conv2d 3", "r2 Relu 1000"),
        *("c3 Conv2d 2997", "add ElementWiseAdd 0", "r3 Relu 1000"),
    )
    assert shares(found.by_type()) == {
        "Conv2d+Relu": 0.6,
        "Conv2d": 0.3,
        "ElementWiseAdd+Relu": 0.1,
    }
    first = found.by_op()[0]
    assert (first[:3], first.fused) == (("c1", "Conv2d+Relu", 2), ("r1",))
    assert [(op.name, op.type) for op in found.ops[:2]] == [("c1", "Conv2d"), ("r1", "Relu")]
    for report in (found.table(), found.waterfall(), found.to_html(), found.to_csv()):
        assert "Conv2d+Relu" in report
    found.emit_spans(telemetry.tracing())
    assert telemetry.one("r1").attributes["qnn.op.fused"] == "Conv2d+Relu"


def test_programs_still_find_each_op_of_a_group_under_its_own_name():
    found = profile("c Conv2d 0 /a/c", "r Relu 900 /b/r", "p PoolMax2d 100 /b/p")
    own = [("/b/r", "Relu", 900), ("/b/p", "PoolMax2d", 100), ("/a/c", "Conv2d", 0)]
    summary = json.loads(found.to_json())["summary"]
    sheet = list(csv.DictReader(found.to_csv().splitlines()))
    for rows in ([row._asdict() for row in found.by_op(fused=False)], summary["ops"], sheet):
        assert [(row["name"], row["type"], int(row["cycles"])) for row in rows] == own
    assert shares(found.by_type(fused=False)) == {"Relu": 0.9, "PoolMax2d": 0.1}
    assert shares(found.by_prefix(fused=False)) == {"/b": 1}
    assert [row["name"] for row in summary["types"]] == ["Relu", "PoolMax2d", "Conv2d"]
    assert [row["group"] for row in sheet] == ["Conv2d+Relu", "", "Conv2d+Relu"]
    assert summary["fused_ops"][0]["fused"] == ["/b/r"]
    assert summary["fused_types"][0]["name"] == "Conv2d+Relu"


@pytest.mark.parametrize(
    ("conv", "relu", "verdicts", "status"),
    [(0, 1800, ("same", "slower"), 1), (800, 100, ("same", "same"), 0)],
)
def test_compare_lists_each_op_and_judges_its_group(tmp_path, capsys, conv, relu, verdicts, status):
    profile("c Conv2d 0", "r Relu 900").save(before := tmp_path / "before")
    profile(f"c Conv2d {conv}", f"r Relu {relu}").save(after := tmp_path / "after")
    assert invoke(["compare", str(before), str(after), "--json"]) == status
    report = json.loads(capsys.readouterr().out)
    assert sorted(tuple(op.values()) for op in report["ops"]) == [
        ("c", "Conv2d", 0, conv, verdicts[0]),
        ("r", "Relu", 900, relu, verdicts[1]),
    ]
    [group] = report["fused_ops"]
    assert (group["type"], group["after"]) == ("Conv2d+Relu", conv + relu)


def test_an_op_that_the_compiler_added_is_slower_with_its_group():
    before, after = (
        profile("c Conv2d 0", f"t Transpose {cycles}", t=Detail(inserted=True)) for cycles in (5, 9)
    )
    assert compare_profiles(before, after, 0.1, 0).ops[0] == ("t", "Transpose", 5, 9, "slower")


def test_a_group_follows_the_graph_and_not_the_order():
    lines = "c Conv2d 0", "pool PoolMax2d 50", "r Relu 50", "folded Relu 0", "d Conv2d 100"
    found = profile(*lines, c=Detail(readers=("r",)))
    assert shares(found.by_type()) == {
        "Conv2d": 0.5,
        "PoolMax2d": 0.25,
        "Conv2d+Relu": 0.25,
    }


def test_a_model_that_got_faster_has_no_slower_op():
    before = profile(
        *("c Conv2d 0", "r Relu 900", "m ReduceMean 10", "d ElementWiseDivide 90"),
        *("g Gather 50", "g_cast Cast 1 g", "t Transpose 1"),
        t=Detail(input_shapes=((1, 2),), inserted=True),
    )
    after = profile(
        *("c Conv2d 200", "m LayerNorm 40", "g Gather 50", "t Transpose 20"),
        t=Detail(input_shapes=((8, 8),), inserted=True),
    )
    assert changes(before, after) == {
        ("c", "Conv2d", "faster"),
        ("m", "ReduceMean", "gone"),
        ("d", "ElementWiseDivide", "gone"),
        ("m", "LayerNorm", "new"),
        ("g", "Gather", "same"),
        ("t", "Transpose", "gone"),
        ("t", "Transpose", "new"),
    }
    assert ("c", "Conv2d+Relu", "slower") in changes(after, before)


def test_two_parts_keep_their_own_types_for_one_name():
    tables = {"part 0": {"n": ("first", "Cast")}, "part 1": {"n": ("second", "Softmax")}}
    rows = [row for name in tables for row in backend_part(name, 9, htp_events({"n": 5}))]
    found = profile_of(rows, ops=table_of_parts(tables))
    for each in (found, parsed(found.to_json().encode()), pickle.loads(pickle.dumps(found))):
        assert [op[:2] for op in each.ops] == [("first", "Cast"), ("second", "Softmax")]


def test_findings_have_their_shares():
    found = profile(
        *("in Transpose 100", "own Transpose 50", "cast Cast 200", "square ElementWisePower 100"),
        *("mean ReduceMean 50", "eps ElementWiseAdd 50", "root ElementWiseSquareRoot 50"),
        *("div ElementWiseDivide 50", "c Conv2d 0", "landed Transpose 350"),
        **{"in": Detail(inserted=True)},
    )
    expected = [("norm", 0.3), ("conversions", 0.2), ("layout", 0.1), ("transposes", 0.05)]
    assert [(one.kind, round(one.share, 2)) for one in found.findings()] == expected
    assert "What to change:\n- 30% of the ops' time goes to normalization" in str(found)
    assert "<b>20%</b>" in found.to_html()
    assert json.loads(found.to_json())["summary"]["findings"][0]["kind"] == "norm"
    assert not profile("c Conv2d 1000", "t Transpose 10").findings()


def test_findings_about_the_call():
    rows = [*backend_part("part 0", 3000, htp_events({"a": 5})), *host_part("part 1", 1000, ["h"])]
    found = profile_of(rows, ops={"h": ("h", "NonZero")})
    found.size, found.padding, found.queued = "length=64", 0.75, 0.004
    for each in (found, parsed(Profile.aggregate([found, found]).to_json().encode())):
        padding, queue, host = each.findings()
        assert (padding.share, queue.share, host.share) == (0.75, 0.5, 0.25)
        assert "length=64" in padding.cause and "NonZero" in host.cause


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 2}', '{"version":1,"ops":{"a":[1]}}'])
def test_details_that_cannot_be_read_are_left_out(text):
    assert Details(text).get("a") == Detail()


def test_details_of_version_1():
    text = '{"version":1,"ops":{"a":["m.fc",[[1,4],[4,2]],[[1,2]],"uint8",["b"],false]}}'
    assert Details(text).get("a") == ("m.fc", ((1, 4), (4, 2)), ((1, 2),), "uint8", ("b",), False)


def test_ops_that_overlap_in_a_trace_get_a_track_each():
    rows = htp_events({f"op{n}": 1 for n in range(3000)}, busy=10, accelerator=10, whole=10)
    slices = json.loads(profile_of(rows).to_chrome_trace())["traceEvents"]
    places = [(one["tid"], one["ts"]) for one in slices if one["name"].startswith("op")]
    assert len(set(places)) == len(places) == 3000
    assert len({track for track, _ in places}) <= 2991
