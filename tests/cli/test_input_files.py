import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from aioqnn.cli.input_files import given_or_sample, parse_argument, read_inputs
from aioqnn.errors import InputError
from tests.cli.tensors import described

X = np.arange(6, dtype=np.float32).reshape(2, 3)
ONE, TWO = described(), described(names=["x", "mask"])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(inputs, *arguments, raw=False):
    arrays = read_inputs(inputs, [parse_argument(inputs, each) for each in arguments], raw=raw)
    return {name: array.tolist() for name, array in arrays.items()}


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def npy_header(**changes):
    header = {"descr": "<f4", "fortran_order": False, "shape": (2, 3)} | changes
    return saved(np.lib.format.write_array_header_1_0, header)


@pytest.mark.parametrize(
    "content",
    [
        saved(np.save, X),
        saved(np.save, np.asfortranarray(X)),
        saved(np.save, X.astype(">f8")),
        saved(np.lib.format.write_array, X, version=(3, 0)),
        saved(np.savez, X),
        saved(np.savez_compressed, x=X),
        X.tobytes(),
    ],
    ids=["npy", "fortran", "big-endian", "npy 3", "unnamed npz", "npz", "raw"],
)
@pytest.mark.parametrize("argument", ["a=1.BIN", "x=a=1.BIN", "x:=a=1.BIN"])
def test_a_file_is_known_by_its_content(content, argument):
    Path("a=1.BIN").write_bytes(content)
    assert read(ONE, argument) == {"x": X.tolist()}


def test_an_archive_gives_several_inputs_or_the_one_named():
    np.savez("both", x=X, mask=-X)
    np.savez("other", anything=X + 1)
    assert read(TWO, "both.npz") == {"x": X.tolist(), "mask": (-X).tolist()}
    assert read(TWO, "mask=both.npz", "x=other.npz") == {
        "x": (X + 1).tolist(),
        "mask": (-X).tolist(),
    }


@pytest.mark.parametrize("written", [np.float32, np.int32, np.int64])
def test_raw_integers_may_be_written_as_floats_or_as_themselves(written):
    ids = np.array([[0, 101, -1], [30521, 7, 1]])
    ids.astype(written).tofile("ids.raw")
    assert read(described(dtype=np.int64, storage=np.int32), "ids.raw") == {"x": ids.tolist()}


def test_raw_means_the_stored_type():
    quantized = described(storage=np.uint8)
    X.astype(np.uint8).tofile("codes.raw")
    X.tofile("reals.raw")
    assert read(quantized, "codes.raw", raw=True) == {"x": X.tolist()}
    with pytest.raises(InputError, match="stored type, uint8, add --raw"):
        read(quantized, "codes.raw")
    with pytest.raises(InputError, match="leave out --raw"):
        read(quantized, "reals.raw", raw=True)


@pytest.mark.parametrize("value", [0.5, np.nan, 1e20])
def test_raw_floats_are_not_rounded_into_integers(value):
    np.full((2, 3), value, np.float32).tofile("ids.raw")
    with pytest.raises(InputError, match='that input "x", of int32, cannot take'):
        read(described(dtype=np.int32), "ids.raw")


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


BAD_FILES = {
    "empty.raw": (b"", "is empty"),
    "short.raw": (bytes(20), r'20 bytes, and input "x" of shape \(2, 3\) needs 24 as float32'),
    "double.raw": (bytes(48), "64-bit numbers"),
    "photo.png": (b"\x89PNG\r\n\x1a\n" + bytes(99), "It is an image"),
    "lfs.npy": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "zeros.npy": (bytes(24), "is not a NumPy file"),
    "cut.npy": (saved(np.save, X)[:-1], "cut short"),
    "header.npy": (saved(np.save, X)[:30], "is damaged"),
    "objects.npy": (saved(np.save, np.array([{}])), "not an array of numbers"),
    "words.npy": (saved(np.save, np.array(["a"])), "holds <U1, not numbers"),
    "huge.npy": (npy_header(shape=(2**40, 2**40)), "is damaged"),
    "large.npy": (npy_header(shape=(2**29,)), "cut short"),
    "negative.npy": (npy_header(shape=(-2, -3)) + X.tobytes(), "is damaged"),
    "cut.npz": (saved(np.savez, x=X)[:-30], "is damaged"),
    "misspelt.npz": (saved(np.savez, X=X, xx=X), 'no input "X"'),
    "download.zip": (zipped(README="hello"), "without arrays"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_explained(name):
    content, message = BAD_FILES[name]
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(ONE, name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x.npy"], "say which one x.npy is for"),
        (["maks=x.npy"], 'Did you mean "mask"'),
        (["x=x.npy", "x=x.npy"], "given twice"),
    ],
)
def test_a_bad_argument_is_explained(arguments, message):
    np.save("x", X)
    with pytest.raises(InputError, match=message):
        read(TWO, *arguments)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.uint8, np.int64, np.bool_])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_samples_fit_the_graph_and_repeat(dtype, shape):
    inputs = described(shape, dtype)
    first, second = (given_or_sample(inputs, None)["x"] for _ in range(2))
    assert (first.shape, first.dtype) == (shape, dtype)
    np.testing.assert_array_equal(first, second)
