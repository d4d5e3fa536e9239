"""Reading ONNX Runtime's profiling CSV."""

import csv
import io
import re

import pytest

from aioqnn.errors import InputError
from aioqnn.profile import Profile
from aioqnn.profile._reports import csv_rows, files
from tests.profile.captures import parsed

HEADER = "Msg Timestamp,Message,Time,Unit of Measurement,Timing Source,Event Level,Event Identifier"
FINALIZE = """\
0,BACKEND,900,US,BACKEND,ROOT,RPC (finalize) time
0,FINALIZE,22000,US,BACKEND,ROOT,QNN (finalize) time
0,UNKNOWN,17000,US,BACKEND,SUB-EVENT,Graph Optimizations
"""
RUN = """\
0,BACKEND,4,COUNT,BACKEND,ROOT,Number of HVX threads used
0,BACKEND,1237567,CYCLES,BACKEND,ROOT,Accelerator (execute) time (cycles)
0,NODE,3000,CYCLES,BACKEND,SUB-EVENT,Input OpId_2 (cycles)
0,NODE,1234567,CYCLES,BACKEND,SUB-EVENT,/größe/Mat,Mul "x";y:OpId_17 (cycles)
0,BACKEND,2500,US,BACKEND,ROOT,Accelerator (execute) time
0,UNKNOWN,UNKNOWN,OBJECT,BACKEND,ROOT,Unknown event type
0,EXECUTE,2750,US,BACKEND,ROOT,QNN (execute) time
"""
CAPTURE = f"{HEADER}\n{FINALIZE}{RUN}{RUN}"
NAME = '/größe/Mat,Mul "x";y'


def read(content):
    return parsed(content.encode() if isinstance(content, str) else content, "capture")


def resaved(delimiter=",", cell=str, **options):
    """As a spreadsheet would: the name with a comma has become two cells, and rows are padded."""
    rows = [line.split(",") for line in CAPTURE.splitlines()]
    output = io.StringIO()
    writer = csv.writer(output, delimiter=delimiter, **options)
    writer.writerows([*map(cell, row), *[""] * (8 - len(row))] for row in rows)
    return output.getvalue()


def grouped(separator):
    return lambda cell: f"{int(cell):,}".replace(",", separator) if cell.isdigit() else cell


def reordered():
    output = io.StringIO()
    csv.writer(output).writerows(line.split(",", 6)[::-1] for line in CAPTURE.splitlines())
    return output.getvalue()


FORMS = {
    "as written": CAPTURE,
    "BOM and CRLF": "\ufeff" + CAPTURE.replace("\n", "\r\n"),
    "CR": CAPTURE.replace("\n", "\r"),
    "no last newline": CAPTURE.rstrip(),
    "blank rows": "\n" + CAPTURE.replace("\n", "\n,,,,,,\n \n"),
    "title": "My capture\n\n" + CAPTURE,
    "joined": f"{HEADER}\n{FINALIZE}{RUN}\ufeff{HEADER}\n{RUN}",
    "padded": resaved(),
    "semicolons": "sep=;\n" + resaved(";"),
    "all quoted": resaved(quoting=csv.QUOTE_ALL),
    "UTF-16 tabs": resaved("\t").encode("utf-16"),
    "cp1252": resaved(";").encode("cp1252"),
    "1,234": resaved(cell=grouped(",")),
    "1.234": resaved(";", grouped(".")),
    "1 234": resaved(";", grouped("\u202f")),
    "1234,00": resaved(";", lambda cell: f"{cell},00" if cell.isdigit() else cell),
    "columns reordered": reordered(),
    "an error cell": re.sub("(?m)^0,", "#N/A,", "# my capture\n" + CAPTURE + "# the end"),
    "a column of notes": re.sub("(?m)^(?=.)", "note,", CAPTURE),
    "notes without a heading": f"{HEADER},\n{FINALIZE}" + (RUN * 2).replace("\n", ",0.25\n"),
    "no timestamps": re.sub("(?m)^0,", "UNKNOWN,", CAPTURE),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(form):
    profile = read(FORMS[form])
    assert [[(op.name, op.cycles) for op in run.ops] for run in profile.runs] == [
        [("Input", 3000), (NAME, 1234567)]
    ] * 2
    assert (profile.cycles, profile.duration, profile.emulated) == (1237567, 0.00275, None)
    assert sum(op.duration for op in profile.ops) == pytest.approx(0.0025)
    [finalize] = profile.setup
    assert (finalize.operation, finalize.duration) == ("finalize", 0.022)
    assert finalize.events[1].children[0].name == "Graph Optimizations"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n1,2\n", "neither a saved profile nor"),
        (b"PK\x03\x04xl/", "Save it as CSV"),
        (CAPTURE.encode() + b"\x81", "not text in UTF-8, UTF-16 or Windows-1252"),
        (HEADER, "no events"),
        (CAPTURE.replace("1234567", "1.23E+06"), "line 8: Time must be a count with all"),
        (CAPTURE.replace("1234567", "#####"), "line 8: Time must"),
        (CAPTURE.replace("1234567", "-5"), "line 8: Time must"),
        (CAPTURE.replace("1234567", "9" * 20), "line 8: Time must"),
        (CAPTURE.replace("1234567", ""), "line 8: Time must"),
        (CAPTURE.replace("1234567", "9" * 5000), "line 8: Time must"),
        (CAPTURE.replace("2500,US", "2500,MS"), "line 9: the unit must"),
        (CAPTURE.replace("ROOT,RPC", "TOP,RPC"), "line 2: Event Level must"),
        (CAPTURE.replace("NODE,3000", ",3000"), "line 7: Message must"),
        (f",{HEADER},x\nb:OpId_1 (cycles),0,NODE,1,CYCLES,,ROOT,a", "line 2: a name with a comma"),
        (CAPTURE[:-30], "line 18 has 5 of the header's 7 columns"),
        (CAPTURE[: CAPTURE.rindex("0,NODE")], "starts on line 12 is cut short at line 14"),
        (f"{HEADER}\n{RUN.splitlines()[2]}", "line 2: a SUB-EVENT comes before"),
        (CAPTURE.replace(RUN.splitlines()[-1], "", 1), "line 13: .* comes twice in one run"),
        (f"{HEADER}\n{FINALIZE}{RUN.splitlines()[2]}", "line 5: an op's cycles come under"),
        (CAPTURE + "x" * (csv_rows.MAX_LINE + 1), "line 19 is longer"),
    ],
    ids=lambda value: "" if len(value) > 50 else None,
)
def test_errors_name_the_file_and_the_line(tmp_path, content, message):
    path = tmp_path / "bad.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InputError, match=message) as caught:
        Profile.load(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("column", [1, 2, 3, 5, 6])
def test_a_sorted_capture_is_refused(resnet_csv, column, descending):
    header, *lines = resnet_csv.read_text("utf-8").splitlines()
    lines.sort(key=lambda line: line.split(",")[column].rjust(20), reverse=descending)
    with pytest.raises(InputError, match=r"line \d+.* (unsorted|were sorted)"):
        read("\n".join([header, *lines]))


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(InputError, match="larger than 256 MiB"):
        Profile.load(tmp_path / "huge.csv")


def test_the_column_of_source_ops_gives_onnx_names():
    lines = [f"{HEADER},ONNX Source Ops"]
    for line in RUN.splitlines():
        lines.append(f"{line},{'/Mat,Mul' if 'OpId_17' in line else ''}")
    profile = read("\n".join(lines))
    assert [(op.name, op.node) for op in profile.ops] == [("Input", "Input"), ("/Mat,Mul", NAME)]


def test_a_backend_whose_total_comes_first():
    run = "9,EXECUTE,30,US,BACKEND,ROOT,NULL\n12,NODE,20,US,BACKEND,SUB-EVENT,conv\n"
    profile = read(f"{HEADER}\n{run}{run}{run}")
    assert [(op.duration, op.estimated) for run in profile.runs for op in run.ops] == [
        (20e-6, False)
    ] * 3
    assert profile.events[0].children[0].timestamp == 12


def test_a_public_capture_of_resnet(resnet_csv):
    profile = Profile.load(resnet_csv)
    totals = [3755250, 3422548, 3391653, 3357073, 3351217]
    assert [len(run.ops) for run in profile.runs] == [79] * 5
    assert [sum(op.cycles for op in run.ops) for run in profile.runs] == totals
    assert [run.cycles for run in profile.runs] == totals
    assert [part.operation for part in profile.setup] == ["finalize"]


@pytest.mark.parametrize("name", ["½", "ÉIMG€", "µ°", "ß_ü", "à"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_names_that_look_like_no_language_keep_their_letters(name, encoding):
    for text in (f"{name}.raw\n", f"x:=data/{name}/001.raw\n" * 50, CAPTURE.replace("größe", name)):
        assert files.decode(text.encode(encoding)) == text
