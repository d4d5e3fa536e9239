import numpy as np
import pytest

from aioqnn import InputError, TensorInfo
from aioqnn.cli.input_sets import read_sets

ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)


def inputs(**shapes):
    return {name: TensorInfo(name, shape, ROWS.dtype, ROWS.dtype) for name, shape in shapes.items()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows").mkdir()
    for index, row in enumerate(ROWS):
        np.save(f"rows/{index}.npy", row)
    (tmp_path / "rows/notes.txt").write_text("not an array")
    (tmp_path / "rows/._0.npy").write_text("nor this")
    np.save("batch.npy", ROWS)
    np.save("stack.npy", ROWS[:, None])
    np.savez("both.npz", x=ROWS, y=-ROWS)


@pytest.mark.parametrize(
    "words",
    ["rows", "x=rows", "batch.npy", "stack.npy", "rows/0.npy rows/1.npy rows/2.npy rows/3.npy"],
)
def test_files_a_folder_and_a_batch_give_the_same_calls(words):
    calls = read_sets(inputs(x=(1, 3)), words.split(), None).calls
    assert [call["x"].tolist() for call in calls] == ROWS[:, None].tolist()


def test_several_inputs_are_paired_in_order(tmp_path):
    (listed := tmp_path / "list.txt").write_text("rows/0.npy rows/3.npy\nrows/1.npy rows/2.npy")
    calls, files = read_sets(inputs(x=(3,), y=(3,)), [], listed)
    assert [(call["x"][0], call["y"][0]) for call in calls] == [(0, 9), (3, 6)]
    assert listed in files
    calls = read_sets(inputs(x=(2, 3), y=(2, 3)), ["both.npz"], None).calls
    assert [call["y"].tolist() for call in calls] == (-ROWS).reshape(2, 2, 3).tolist()


@pytest.mark.parametrize(
    ("shapes", "words", "message"),
    [
        ({"x": (1, 3), "y": (1, 3)}, "x=rows y=rows/0.npy", '4 for "x", 1 for "y"'),
        ({"x": (3, 3)}, "batch.npy", "batches of 3, and batch.npy has 4 rows"),
        ({"x": (1, 4)}, "batch.npy", r"needs shape \(1, 4\).*batch.npy has \(4, 3\)"),
        ({"x": (1, 3)}, "empty", "holds no .npy"),
    ],
)
def test_mistakes(tmp_path, shapes, words, message):
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=message):
        read_sets(inputs(**shapes), words.split(), None)
