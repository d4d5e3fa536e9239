"""The CSV of qnn-profile-viewer."""

import pytest

from aioqnn import InputError
from aioqnn.profile import Profile
from tests.profile.captures import parsed
from tests.support import needs

START = """\
input log file location, out/qnn-profiling-data_0.log
Backend version, v2.47.0
Msg Timestamp, Message, Time, Unit of Measurement, Timing Source, Event Level, Event Identifier
10,INIT,80,US,NETRUN,ROOT,null
20,FINALIZE,70,US,NETRUN,ROOT,Graph 0: tiny
20,FINALIZE,60,US,BACKEND,ROOT,QNN (finalize) time
20,FINALIZE,50,US,BACKEND,SUB-EVENT,VTCM Allocation
90,DE-INIT,40,US,NETRUN,ROOT,null
"""
RUN = """\
30,EXECUTE,990,US,NETRUN,ROOT,Graph 0: tiny
30,EXECUTE,950,US,BACKEND,ROOT,RPC (execute) time
30,EXECUTE,700,CYCLES,BACKEND,ROOT,Accelerator (execute) time (cycles)
30,EXECUTE,200,CYCLES,BACKEND,SUB-EVENT,Input OpId_2 (cycles)
30,EXECUTE,500,CYCLES,BACKEND,SUB-EVENT,a,b:OpId_17 (cycles)
30,EXECUTE,350,US,BACKEND,ROOT,Accelerator (execute) time
30,EXECUTE,970,US,BACKEND,ROOT,QNN (execute) time
"""
RATE = "99,EXECUTE IPS,1010.1,INF/SEC,NETRUN,ROOT,null\n"


@pytest.mark.parametrize("end", [RATE, ""])
def test_it_reads_with_and_without_its_last_row(end):
    profile = parsed((START + RUN * 3 + end).encode())
    assert [part.operation for part in profile.setup] == ["load", "finalize", "free"]
    assert (len(profile.runs), profile.graph, profile.cycles) == (3, "tiny", 700)
    assert profile.duration == 970e-6
    assert [(op.name, op.cycles) for op in profile.ops] == [("Input", 200), ("a,b", 500)]
    assert profile.ops[1].duration == pytest.approx(250e-6)


def test_the_sample():
    profile = Profile.load(needs.public_folder("AIOQNN_SAMPLES") / "profile_viewer.csv")
    assert [(len(run.ops), run.cycles) for run in profile.runs] == [(2, 3000), (2, 3200)]


def test_one_of_several_graphs_is_chosen(tmp_path):
    path = tmp_path / "two.csv"
    path.write_text(START + RUN * 2 + RUN.replace("0: tiny", "1: other") + RATE)
    with pytest.raises(InputError, match=r'"other", "tiny"\. Choose one with --graph'):
        Profile.load(path)
    assert [len(Profile.load(path, graph=name).runs) for name in ("tiny", "other")] == [2, 1]


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        (RUN + "".join(RUN.splitlines(keepends=True)[:4]), "line 16 is cut short"),
        ("".join(sorted((RUN * 2).splitlines(keepends=True))), "must keep their order"),
        ("".join(reversed((RUN * 2).splitlines(keepends=True))), "must keep their order"),
    ],
)
def test_rows_that_would_give_wrong_figures_are_refused(runs, message):
    with pytest.raises(InputError, match=message):
        parsed((START + runs).encode())
