"""Saved profiles, and exports for other tools."""

import csv
import io
import json
import math
from pathlib import Path

import pytest

from aioqnn.errors import InputError
from aioqnn.profile import Profile
from aioqnn.profile._reports import files
from tests.profile.captures import (
    HOSTILE,
    NONE,
    OBJECT,
    US,
    event,
    htp_events,
    parsed,
    profile_of,
    runs_of,
)

SAMPLE = Path(__file__).with_name("profile-v1.json")


def test_a_saved_profile_loses_nothing(tmp_path):
    odd = [
        event("trace", 600, OBJECT, 0, data=bytes(range(256)), file_name="é.bin"),
        event(HOSTILE, 77, 4321, -math.inf, timestamp=2**63),
        event("ratio", 78, NONE, 0.25, depth=1),
    ]
    profile = Profile.aggregate([profile_of(htp_events() + odd), profile_of(htp_events())])
    profile.save(tmp_path / "profile")
    loaded = Profile.load(tmp_path / "profile")
    assert loaded.events == profile.events
    assert [run.ops for run in loaded.runs] == [run.ops for run in profile.runs]
    assert str(loaded) == str(profile)
    assert [path.name for path in tmp_path.iterdir()] == ["profile"]


def assert_holds(now, released):
    """Keys may be added, and nothing else may differ."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert_holds(now[key], value)
    elif isinstance(released, list):
        for pair in zip(now, released, strict=True):
            assert_holds(*pair)
    else:
        assert now == released


def test_version_1_stays_readable():
    profile = Profile.load(SAMPLE)
    assert (profile.model, profile.backend, profile.emulated) == ("net", "htp", True)
    assert [(op.name, op.type, op.cycles) for op in profile.ops] == [("/stem/Conv", "Conv", 150)]
    [load] = profile.setup
    assert (load.operation, load.cache, load.duration) == ("load", "miss", 0.5)
    assert profile.runs[1].events[-1].data == b"optrace"
    assert_holds(json.loads(profile.to_json()), json.loads(SAMPLE.read_text()))


def test_the_tables_of_version_1_stay_readable_and_are_written_alike():
    saved = json.loads(SAMPLE.read_text())
    node = Profile.load(SAMPLE).ops[0].node
    details = '{"version":1,"ops":{"NODE":["m.fc",[[1,4]],[[1,2]],"uint8",[],false]}}'
    names = {node: ["own", "Gelu"]}
    saved["tables"] = [{"names": names, "details": details.replace("NODE", node), "parts": {}}]
    for call in saved["calls"]:
        call["table"] = 0
    profile = parsed(json.dumps(saved).encode())
    op = profile.ops[0]
    assert (op.name, op.type, op.module, op.output_shapes) == ("own", "Gelu", "m.fc", ((1, 2),))
    written = json.loads(profile.to_json())
    assert (written["tables"], written["calls"]) == (saved["tables"], saved["calls"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2, and this aioqnn reads version 1"),
        ("aioqnn.profile", "other", "not a profile"),
        ('"calls"', '"cols"', "'calls' is missing"),
        ('"emulated": true', '"emulated": "yes"', r"damaged in calls\[0\]"),
        ("3003", "-1", r"damaged in calls\[1\]"),
        ("3003, ", "", "an event has 5 fields"),
        ("b3B0cmFjZQ==", "!", r"damaged in calls\[2\]"),
        ('"version": 1,', '"version": 1', "line 4: it is not valid JSON"),
        ('"version": 1', '"version": ' + "[" * 100_000, "not a profile"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_file_says_where(old, new, message):
    text = SAMPLE.read_text()
    assert old in text
    with pytest.raises(InputError, match=message):
        files.parse(text.replace(old, new).encode(), "")


def test_a_failed_save_names_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere.a\.json"):
        profile_of([]).save(tmp_path / "nowhere" / "a.json")


def slices(profile):
    entries = json.loads(profile.to_chrome_trace())["traceEvents"]
    assert entries[0]["args"]["name"] == "net (emulator timings)"
    return [entry for entry in entries if entry["ph"] == "X"]


def test_a_chrome_trace_has_every_op_of_every_run():
    found = slices(runs_of(*[{f"op{i}": 1 for i in range(200)}] * 2))
    ops = [entry for entry in found if "qnn.op.name" in entry["args"]]
    assert [op["name"] for op in ops] == [f"op{i}" for i in range(200)] * 2
    assert {(op["dur"], op["cat"], op["tid"]) for op in ops} == {(10, "estimated", 1)}
    assert [entry["ts"] for entry in found if entry["name"] == "qnn.execute net"] == [0, 3000]


def test_ops_that_ran_at_once_get_tracks_of_their_own():
    rows = [event("all", 400, US, 100, timestamp=1000)]
    rows += [
        event(name, 404, US, 40, 1, at) for name, at in (("a", 1000), ("b", 1010), ("c", 1050))
    ]
    found = {entry["name"]: (entry["ts"], entry["tid"]) for entry in slices(profile_of(rows))}
    assert [found[name] for name in "abc"] == [(0, 1), (10, 2), (50, 1)]


def test_names_stay_text_in_a_csv():
    names = [HOSTILE, "+1", "-1", "@a", " =1", "\t=1", "a,b"]
    text = profile_of(htp_events(dict.fromkeys(names, 5))).to_csv()
    rows = list(csv.DictReader(io.StringIO(text)))
    assert rows[0]["name"].startswith("'=cmd")
    assert [row["name"] for row in rows[1:]] == ["'+1", "'-1", "'@a", "' =1", "\\t=1", "a,b"]
    assert {(row["cycles"], row["estimated"], row["emulated"]) for row in rows} == {
        ("5", "True", "True")
    }
