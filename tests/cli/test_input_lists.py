from pathlib import Path

import pytest

from aioqnn.cli import input_lists
from aioqnn.errors import InputError
from tests.cli.tensors import described

TWO = described(names=["image", "mask:0"])
FILES = ["a.raw", "b.raw", "my data/first one.raw", "my data/b 2.raw", "café.raw", "it's.raw"]
A, B, SPACED, SPACED_TOO, CAFE, APOSTROPHE = FILES


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my data").mkdir()
    for name in FILES:
        Path(name).touch()

    def read(text, inputs=TWO, at="list.txt"):
        Path(at).write_bytes(text if isinstance(text, bytes) else text.encode())
        found = input_lists.read_input_list(Path(at), inputs)
        return [{name: path.as_posix() for name, path in call.sources} for call in found.calls]

    return read


@pytest.mark.parametrize(
    ("line", "image", "mask"),
    [
        ("image:=a.raw mask:0:=b.raw", A, B),
        ("mask:0:=b.raw image:=a.raw", A, B),
        ("a.raw b.raw", A, B),
        ("  a.raw \t b.raw  ", A, B),
        ("image:= a.raw  mask:0:= b.raw", A, B),
        ("a.raw b.raw  # the first frame", A, B),
        (f"image:={SPACED} mask:0:={SPACED_TOO}", SPACED, SPACED_TOO),
        (f"{SPACED} {SPACED_TOO}", SPACED, SPACED_TOO),
        (f"\"{SPACED}\" '{SPACED_TOO}'", SPACED, SPACED_TOO),
        (f'image:="{SPACED}" mask:0:=b.raw', SPACED, B),
        (r"my\ data/first\ one.raw b.raw", SPACED, B),
        (r"image:=my data\first one.raw mask:0:=.\b.raw", SPACED, B),
        (f"{APOSTROPHE} {APOSTROPHE}", APOSTROPHE, APOSTROPHE),
    ],
)
def test_a_line_as_people_write_it(read, line, image, mask):
    assert read(line) == [{"image": image, "mask:0": mask}]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_editors_save_it(read, newline, encoding):
    text = newline.join(["# layer_1 layer_2", "", f"{CAFE} b.raw", "   ", "b.raw a.raw", ""])
    assert read(text.encode(encoding)) == [{"image": CAFE, "mask:0": B}, {"image": B, "mask:0": A}]


def test_an_input_name_may_hold_spaces(read):
    inputs = described(names=["left eye", "right eye"])
    assert read("left eye:=a.raw right eye:=b.raw", inputs) == [{"left eye": A, "right eye": B}]


def test_paths_are_found_from_the_working_folder_then_beside_the_list(read):
    Path("my data/a.raw").touch()
    assert read("a.raw b 2.raw", at="my data/list.txt") == [{"image": A, "mask:0": SPACED_TOO}]


def test_a_percent_line_chooses_outputs(read):
    read("%boxes scores\na.raw b.raw")
    assert input_lists.read_input_list(Path("list.txt"), TWO).outputs == ["boxes", "scores"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.raw b.raw\n\nimage:=gone.raw mask:0:=b.raw", 'line 3: there is no file "gone.raw"'),
        (
            "imgae:=a.raw mask:0:=b.raw",
            'line 1: the model has no input "imgae". Did you mean "image"',
        ),
        ("a.raw", 'one file for each of "image", "mask:0", and has 1'),
        ("a.raw b.raw a.raw", "more files than the model has inputs"),
        ("a.raw mask:0:=b.raw", "for every input on the line, or for none"),
        ("image:= mask:0:=b.raw", 'there is no file ""'),
        ("# only a comment\n", "names no input files"),
        ("", "names no input files"),
        (b"\x93NUMPY\x01\x00", "is not text"),
        pytest.param("a.raw " * 20_000, "longer than 65536", id="long line"),
    ],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_list_past_the_limit_is_refused(read):
    with open("huge.txt", "wb") as file:
        file.truncate(input_lists.MAX_LIST_BYTES + 1)
    with pytest.raises(InputError, match="larger than 64 MiB"):
        input_lists.read_input_list(Path("huge.txt"), TWO)
