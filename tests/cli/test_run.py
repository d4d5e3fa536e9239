from pathlib import Path

import numpy as np
import pytest

from aioqnn import InputError
from aioqnn.cli.output_files import open_writer
from tests.cli.tensors import near
from tests.support import models, needs

X = np.arange(64, dtype=np.float32).reshape(8, 8) % 5
A, B = np.float32([[1, 2, 3, 4]]), np.float32([[0.5, 0.5, -1, 8]])


@pytest.fixture(scope="module")
def sum_and_product(tmp_path_factory):
    tensor = (np.float32, (1, 4))
    return models.build(
        tmp_path_factory.mktemp("models") / "two.onnx",
        [models.node("Add", "a b", "/head/sum:0"), models.node("Mul", "a b", "product")],
        {"a": tensor, "b": tensor},
        {"/head/sum:0": tensor, "product": tensor},
    ).path


def test_the_result_is_printed(aioqnn, matmul):
    np.save("x", X)
    expected = X @ matmul.weights["w"]
    report = aioqnn("run", matmul.path, "x.npy", "--json").json()
    assert report == {
        "results": [{"y": {"shape": [8, 8], "dtype": "float32", "values": near(expected)}}]
    }
    text = aioqnn("run", matmul.path, "x.npy").out
    assert text.startswith("y: float32 (8, 8)\n")
    numbers = text.partition("\n")[2].replace("[", " ").replace("]", " ").split()
    assert list(map(float, numbers)) == near(expected.ravel())


def test_the_result_is_written(aioqnn, matmul, sum_and_product):
    X.tofile("x.raw")
    assert aioqnn("run", matmul.path, "x.raw", "-o", "new/y.npy").status == 0
    assert np.load("new/y.npy") == near(X @ matmul.weights["w"])

    np.savez("inputs", a=A, b=B)
    assert aioqnn("run", sum_and_product, "inputs.npz", "-o", "out.NPZ").status == 0
    with np.load("out.NPZ") as written:
        assert dict(written) == {"/head/sum:0": near(A + B), "product": near(A * B)}


def test_an_input_list_gives_the_folders_of_qnn_net_run(aioqnn, sum_and_product):
    A.tofile("first one.raw")
    B.tofile("b.raw")
    Path("list.txt").write_bytes(b"# two calls\r\nb:=b.raw a:=first one.raw\r\nb.raw b.raw\r\n")
    assert aioqnn("run", sum_and_product, "--input-list", "list.txt", "-o", "out").status == 0
    files = {path.as_posix(): np.fromfile(path, np.float32) for path in Path().glob("out/*/*")}
    assert {name: values[None] for name, values in files.items()} == {
        "out/Result_0/_head_sum_0.raw": near(A + B),
        "out/Result_0/product.raw": near(A * B),
        "out/Result_1/_head_sum_0.raw": near(B + B),
        "out/Result_1/product.raw": near(B * B),
    }

    Path("list.txt").write_text("%product\nb.raw b.raw\n")
    report = aioqnn("run", sum_and_product, "--input_list", "list.txt", "--json").json()
    assert [list(result) for result in report["results"]] == [["product"]]


def test_a_failed_call_names_its_line_and_leaves_the_old_output(aioqnn, matmul):
    np.save("good", X)
    np.save("bad", X[:4])
    Path("list.txt").write_text("good.npy\n\nbad.npy\n")
    Path("y.npz").write_text("earlier")
    done = aioqnn("run", matmul.path, "--input-list", "list.txt", "-o", "y.npz")
    assert (done.status, done.out) == (2, "")
    assert "list.txt, line 3" in done.err
    assert "needs shape (8, 8) and got (4, 8)" in done.err
    assert [path.read_text() for path in Path().glob("y.*")] == ["earlier"]


def test_raw_codes_pass_both_ways(aioqnn):
    tensor = (np.uint8, (1, 4))
    nodes = [
        models.node("DequantizeLinear", "x half zero", "real"),
        models.node("Add", "real real", "twice"),
        models.node("QuantizeLinear", "twice half zero", "y"),
    ]
    weights = {"half": np.float32(0.5), "zero": np.uint8(0)}
    models.build("double.onnx", nodes, {"x": tensor}, {"y": tensor}, weights)
    assert aioqnn("compile", "double.onnx", "-o", "double.bin").status == 0
    Path("x.raw").write_bytes(bytes([1, 2, 30, 100]))
    assert aioqnn("run", "double.bin", "x.raw", "--raw", "-o", "out").status == 0
    assert Path("out/Result_0/y_native.raw").read_bytes() == bytes([2, 4, 60, 200])


def test_json_has_null_for_what_is_not_finite(aioqnn):
    tensor = (np.float32, (1, 3))
    nodes = [models.node("Add", "x x", "y")]
    models.build("add.onnx", nodes, {"x": tensor}, {"y": tensor})
    np.save("x", np.float32([[2, -1, np.nan]]))
    cpu = needs.old_sdk() / "libQnnCpu.so"  # the HTP saturates instead
    report = aioqnn("run", "add.onnx", "x.npy", "--backend", cpu, "--json").json()
    assert report["results"][0]["y"]["values"] == [[4, -2, None]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], 'as NAME=PATH: "a" float32 (1, 4), "b" float32 (1, 4)'),
        (["a=a.npy"], '"b"'),
        (["a=a.npy", "b=gone.npy"], "gone.npy: No such file"),
        (["a=a.npy", "b=a.npy", "-o", "y.npy"], "can hold one array, and there are 2"),
        (["a=a.npy", "--input-list", "list.txt"], "not both"),
        (["--input-list", "list.txt"], 'asks for the output "nothing"'),
        (["a=a.npy", "b=a.npy", "--graph", "other"], "other"),
    ],
)
def test_a_mistake_is_explained(aioqnn, sum_and_product, words, message):
    np.save("a", A)
    Path("list.txt").write_text("%nothing\na.npy a.npy")
    done = aioqnn("run", sum_and_product, *words)
    assert (done.status, done.out) == (2, "")
    assert message in done.err


def test_no_output_name_leaves_the_folder_or_replaces_another(tmp_path):
    names = ["../../y", "a/b", "a:b", "A_B"]
    with open_writer(tmp_path / "out", names, 1, raw=False) as write:
        files = write(0, {name: np.float32([index]) for index, name in enumerate(names)})
    assert {path.parent for path in files.values()} == {tmp_path / "out/Result_0"}
    assert len({path.name.lower() for path in files.values()}) == len(names)
    assert [np.fromfile(files[name], np.float32).item() for name in names] == [0, 1, 2, 3]


def test_no_key_of_an_npz_file_leaves_the_folder_that_it_unpacks_to(tmp_path):
    names = ["../y", "___y", "a/../../y", "..\\y", "C:/y", "//host/y", "y\0a", "y\0b", "a/b", "y:0"]
    with open_writer(path := tmp_path / "out.npz", names, 1, raw=False) as write:
        write(0, {name: np.float32([index]) for index, name in enumerate(names)})
    keys = ["___y_", "___y", "a_______y", "___y__", "C__y", "__host_y", "y_a", "y_b", "a/b", "y:0"]
    with np.load(path) as written:
        assert {key: one.item() for key, one in written.items()} == {
            key: index for index, key in enumerate(keys)
        }


def test_a_key_that_was_changed_is_shown_and_is_read_back_as_an_input(aioqnn):
    tensor = np.float32, (1, 4)
    models.build("first.onnx", [models.node("Neg", "x", "../y")], {"x": tensor}, {"../y": tensor})
    models.build("next.onnx", [models.node("Abs", "../y", "z")], {"../y": tensor}, {"z": tensor})
    np.save("x", A)
    assert 'y.npz, as "___y"' in aioqnn("run", "first.onnx", "x.npy", "-o", "y.npz").out
    assert aioqnn("run", "next.onnx", "y.npz", "--json").json()["results"][0]["z"][
        "values"
    ] == near(A)


@pytest.mark.parametrize(
    "value", [np.int32(2**24 + 1), np.int64(2**60 + 1), np.int64(2**63 - 1), np.float64(0.1)]
)
def test_a_value_that_float32_would_round_is_refused_and_nothing_is_written(tmp_path, value):
    outputs = {"fine": np.float64([0.5, np.nan, np.inf]), "ids": np.int64([2**24, -(2**63)])}
    with open_writer(tmp_path, [*outputs, "y"], 2, raw=False) as write:
        files = write(0, outputs)
        with pytest.raises(InputError, match=rf'"y" holds the {value.dtype} value {value}.*\.npz'):
            write(1, outputs | {"y": np.asarray(value)})
    assert np.fromfile(files["ids"], np.float32).tolist() == [2**24, -(2**63)]
    assert not (tmp_path / "Result_1").exists()
    with open_writer(tmp_path / "out.npz", ["y"], 1, raw=False) as write:
        write(0, {"y": np.asarray(value)})
    with np.load(tmp_path / "out.npz") as written:
        assert written["y"].item() == value.item()


def test_an_input_may_be_given_as_for_bench(aioqnn, sum_and_product):
    np.save("a", A)
    np.save("b", B)
    report = aioqnn("run", sum_and_product, "a=a.npy", "--input", "b=b.npy", "--json").json()
    assert report["results"][0]["product"]["values"] == near(A * B)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["x.npy", "-o", "y.raw"], "cannot write a .raw file"),
        (["x.npy", "-o", "x.npy/out"], "a file is in its way"),
        (["x.npy", "-o", "x.npy/y.npy"], "a file is in its way"),
        (["list.txt"], "--input-list"),
    ],
)
def test_a_misplaced_file_is_explained_and_nothing_is_written(aioqnn, matmul, words, message):
    np.save("x", X)
    Path("list.txt").write_text("x.npy\n")
    done = aioqnn("run", matmul.path, *words)
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert sorted(path.name for path in Path().iterdir()) == ["list.txt", "x.npy"]
