"""What a profile makes of events."""

import pickle

import numpy as np
import pytest

from aioqnn.errors import InputError
from aioqnn.profile import Event, Op, Profile, Tracing
from aioqnn.profile._profile import profile_of_call
from tests.profile.captures import (
    BYTES,
    CYCLES,
    HOSTILE,
    NONE,
    OBJECT,
    US,
    event,
    htp_events,
    profile_of,
    runs_of,
)


def test_ops_share_the_accelerators_time_without_its_waiting():
    profile = profile_of(htp_events())
    assert profile.ops == (
        Op("/stem/Conv", "Conv", 600, 0.0012, True, "/stem/Conv_2"),
        Op("/body/0/Conv", "Conv", 300, 0.0006, True, "/body/0/Conv_token_3"),
        Op("/body/0/Relu", "Relu", 0, 0.0, True, "/body/0/Relu"),
        Op("x:0", None, 100, 0.0002, True, "x:0"),
    )
    assert (profile.cycles, profile.duration) == (1000, 0.003)


def test_events_are_read_once_and_only_when_wanted():
    reads = []
    profile = profile_of_call(
        lambda: reads.append(1) or htp_events(),
        model="m",
        graph="g",
        backend="htp",
        soc=None,
        emulated=False,
    )
    assert not reads
    assert (len(profile.ops), len(profile.events), len(reads)) == (4, 6, 1)


@pytest.mark.parametrize(
    ("backend", "identifier", "name"),
    [
        ("htp", "Input OpId_2 (cycles)", "Input"),
        ("cpu", "_a:OpId_3", "a:OpId_3"),
        ("htp", "a:OpId_1:OpId_22 (cycles)", "a:OpId_1"),
        ("htp", "_private:OpId_5 (cycles)", "_private"),
        ("htp", "no number", "no number"),
        ("cpu", "__private", "_private"),
    ],
)
def test_node_names(backend, identifier, name):
    [op] = profile_of([event(identifier, 404, CYCLES, 1)], backend=backend).ops
    assert (op.name, op.type) == (name, None)


def test_cycles_alone_give_no_time():
    [op] = profile_of([event("a", 404, CYCLES, 7)]).ops
    assert (op.cycles, op.duration) == (7, None)


def test_a_node_reported_in_both_units_is_one_measured_op():
    rows = htp_events({"a": 10, "b": 30})
    rows[6:6] = [event("a:OpId_0 (us)", 404, US, 5, 1), event("b:OpId_1 (us)", 404, US, 9, 1)]
    assert profile_of(rows).ops == (
        Op("a", None, 10, 5e-6, False, "a"),
        Op("b", None, 30, 9e-6, False, "b"),
    )


def test_the_tree_keeps_nested_unknown_and_opaque_events():
    profile = profile_of(
        [
            event("execute", 400, US, 10, timestamp=77),
            event("op", 404, US, 4, depth=1),
            event("part of op", 404, US, 3, depth=2),
            event("spill", 4242, BYTES, 64, depth=1),
            event("odd", 99_999, 1234, -0.5),
            event("trace", 600, OBJECT, 0, data=b"\x00\xff", file_name="t.bin"),
        ]
    )
    op = Event("op", 404, "us", 4, children=(Event("part of op", 404, "us", 3),))
    assert profile.events == (
        Event("execute", 400, "us", 10, 77, (op, Event("spill", 4242, "bytes", 64))),
        Event("odd", 99_999, 1234, -0.5),
        Event("trace", 600, "object", 0, data=b"\x00\xff", file_name="t.bin"),
    )
    assert [op.name for op in profile.ops] == ["op"]


def test_objects_are_saved_inside_the_folder_and_replace_nothing(tmp_path):
    names = ["../../up.bin", "C:\\x\\same", "same", None, ".."]
    profile = profile_of(
        [event("t", 600, OBJECT, 0, data=bytes([i]), file_name=n) for i, n in enumerate(names)]
    )
    folder = tmp_path / "objects"
    paths = profile.save_objects(folder) + profile.save_objects(folder)
    assert [path.read_bytes() for path in paths] == [bytes([i]) for i in range(5)] * 2
    assert sorted(paths) == sorted(folder.iterdir())
    assert paths[0].name == "0-up.bin"


def test_medians_and_p95_agree_with_numpy():
    table = np.random.default_rng(1).integers(100, 10_000, (23, 3))
    nodes = ["/stem/Conv_2", "/body/0/Conv_token_3", "/body/0/Relu"]
    profile = runs_of(*(dict(zip(nodes, row.tolist(), strict=True)) for row in table))

    def figures(*columns):
        return tuple(np.percentile(table[:, columns].sum(axis=1), [50, 95]).round())

    def found(rows):
        assert sum(row.share for row in rows) == pytest.approx(1)
        assert [row.cycles for row in rows] == sorted((row.cycles for row in rows), reverse=True)
        return {row.name: (row.cycles, row.cycles_p95) for row in rows}

    assert len(profile.runs) == 23
    assert [op.cycles for op in profile.ops] == np.median(table, axis=0).tolist()
    assert found(profile.by_op())["/body/0/Relu"] == figures(2)
    assert found(profile.by_type()) == {"Conv": figures(0, 1), "Relu": figures(2)}
    assert found(profile.by_prefix()) == {"/stem": figures(0), "/body": figures(1, 2)}
    assert set(found(profile.by_prefix(2))) == {"/stem/Conv", "/body/0"}
    seconds = table[:, 2] / table.sum(axis=1) * 0.002
    [relu] = (row for row in profile.by_op() if row.type == "Relu")
    assert [relu.duration, relu.duration_p95] == pytest.approx(np.percentile(seconds, [50, 95]))


def test_aggregate_skips_unsampled_calls_and_refuses_a_mixture():
    one = profile_of(htp_events())
    assert len(Profile.aggregate([None, one, Profile.aggregate([one, one])]).runs) == 3
    with pytest.raises(InputError, match="takes profiles, and got dict"):
        Profile.aggregate([{}])
    with pytest.raises(InputError, match="no profile to aggregate"):
        Profile.aggregate([None])
    with pytest.raises(InputError, match=r"different graphs: net \(main\), other"):
        Profile.aggregate([one, profile_of(htp_events(), model="other")])


def test_the_table_lists_the_heaviest_and_labels_emulator_and_estimates():
    lines = profile_of(htp_events()).table(2).splitlines()
    assert lines[0] == "net (htp, soc, emulator): 4 ops, 3.00 ms, 1,000 cycles"
    assert lines[2].split() == ["/stem/Conv", "Conv", "60.0%", "600", "~1.20", "ms"]
    assert lines[4] == "and 2 more, 10.0% in all"
    assert "Emulator timings" in lines[5]
    assert "~ marks an estimate" in lines[6]


def test_a_profile_without_ops_prints_its_events():
    text = str(profile_of([event("QNN (execute) time", 400, US, 1500), event("mode", 7, NONE, 3)]))
    assert "QNN (execute) time  1.50 ms" in text
    assert str(profile_of([])).startswith("net (htp, soc, emulator): no events")


def test_the_waterfall_puts_each_bar_where_its_op_ran():
    lines = profile_of(htp_events()).waterfall(width=79).splitlines()[2:6]
    bars = [line.split("|")[1] for line in lines]
    assert {len(line) for line in lines} == {79}
    assert [bar.rstrip() for bar in bars] == [
        "█" * 24,
        " " * 24 + "█" * 12,
        " " * 36 + "·",
        " " * 36 + "█" * 4,
    ]


def test_a_tiny_op_on_the_edge_of_a_cell_is_still_tiny():
    for first in range(400, 440):
        text = profile_of(htp_events({"a": first, "tiny": 2, "b": 998 - first})).waterfall()
        assert text.splitlines()[3].split("|")[1].strip() == "·"


def test_names_cannot_drive_the_terminal():
    profile = profile_of(htp_events({HOSTILE: 5}), model=HOSTILE)
    for text in (profile.table(), profile.waterfall(), repr(profile)):
        assert all(line.isprintable() for line in text.split("\n"))
    assert len(profile.table().split("\n")) == 5


def test_a_profile_can_go_to_another_process():
    profile = profile_of(htp_events())
    assert pickle.loads(pickle.dumps(profile)).ops == profile.ops


@pytest.mark.parametrize(
    "setting", [{"op_spans_per_call": -1}, {"op_spans_per_second": 1.5}, {"tracer_provider": "x"}]
)
def test_bad_tracing_settings_are_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Tracing(**setting)


def test_htps_own_op_does_not_take_the_type_of_a_node_with_its_name():
    rows = [event(f"Input{gap}OpId_2 (cycles)", 404, CYCLES, 5) for gap in " :"]
    profile = profile_of(rows, ops={"Input": ("Input", "Softmax")})
    assert [op.type for op in profile.ops] == [None, "Softmax"]


def test_wide_characters_keep_the_columns_aligned():
    lines = runs_of({"畳み込み": 60, "abcdefgh": 40}).table().split("\n")
    assert lines[2].startswith("畳み込み  60.0%")
    assert lines[3].startswith("abcdefgh  40.0%")


def test_the_waterfall_tells_the_layers_of_a_transformer_apart():
    names = {f"/encoder/layer.{n}/attention/output/LayerNorm/ReduceMean": 5 for n in (3, 4)}
    lines = runs_of(names).waterfall().split("\n")[2:4]
    assert [line.split()[0] for line in lines] == [
        f"/encoder/layer.{n}/a...ayerNorm/ReduceMean" for n in (3, 4)
    ]


def test_reports_tell_when_most_of_the_time_is_outside_the_ops():
    slow_link = profile_of(htp_events(busy=900, accelerator=950, whole=6000))
    for report in (slow_link.table(), slow_link.waterfall(), slow_link.to_html()):
        assert "85% of a call" in report
    assert "outside the ops" not in profile_of(htp_events(busy=2400, whole=3000)).table()
