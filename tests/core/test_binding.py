"""Binding takes the fast path where it may, is never quadratic, and knows what is slow."""

import collections
import itertools
from types import MappingProxyType

import numpy as np
import pytest

from aioqnn import InputError, Quantization
from aioqnn._execute import overlaps

from .test_arrays import Tensor, binder, port


def test_overlaps_are_those_that_numpy_finds():
    random, memory = np.random.default_rng(0), np.zeros((40, 40), "f4")
    for _ in range(100):
        columns = random.choice(40, random.integers(2, 20), replace=False)
        arrays = [memory[:: random.choice([1, -1, 2]), column] for column in columns]
        if random.random() < 0.7:
            start = random.integers(40)
            arrays.append(memory[random.integers(40), start : start + 2].view("u1")[1:])
        arrays.append(np.zeros(3))
        pairs = list(itertools.combinations(range(len(arrays)), 2))
        sharing = [(a, b) for a, b in pairs if np.shares_memory(arrays[a], arrays[b])]
        assert overlaps.overlapping(arrays) in (sharing or [None])
        near = [(a, b) for a, b in pairs if np.may_share_memory(arrays[a], arrays[b])]
        assert overlaps.may_overlap(arrays) == set(itertools.chain(*near))


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_many_targets_are_not_compared_in_pairs(layout, monkeypatch):
    names, memory = [f"y{i}" for i in range(500)], np.zeros((500, 500), "f4")
    binding = binder(port("x"), outputs=[port(name, (500,)) for name in names])
    out = dict(zip(names, memory if layout == "rows" else memory.T, strict=True))
    x = np.ones((2, 3), "f4")
    with monkeypatch.context() as patch:
        patch.delattr(np, "shares_memory")
        patch.delattr(np, "may_share_memory")
        assert list(binding.bind(x, False, out).out) == names
    with pytest.raises(InputError, match=r'out\["y3"\] and out\["y499"\] overlap'):
        binding.bind(x, False, out | {"y499": out["y3"][::-1]})


def test_int64_and_out_take_the_fast_path_unless_something_is_amiss():
    codes = port("z", storage="u1", quantization=Quantization(0.5, 1))
    binding = binder(port("x", dtype="i8"), outputs=[port("y", dtype="i8"), codes], narrow=True)
    x, y, z = np.ones((2, 3), "i8"), np.ones((2, 3), "i8"), np.ones((2, 3), "f4")
    bound = binding.borrow(x, False, {"y": y, "z": z})
    assert bound.arrays[0] is x and bound.arrays[1] is y
    bound.arrays[2][...] = 7
    assert binding.unpack(bound, False)["z"] is z and (z == 3).all()
    both = np.ones((2, 2, 3), "i8")
    assert binding.borrow(both[0], False, {"y": both[1]})
    for inputs, out in [
        (x << 31, None),
        (x, {"y": x}),
        (x, {"y": x[...]}),
        (x, {"y": y, "z": y.view("f4").ravel()[:6].reshape(2, 3)}),
        (x, {"y": y, "other": z}),
        (x, {"y": None}),
        (x, {"y": np.broadcast_to(y, y.shape)}),
        (x, {"y": z}),
        (x, y),
    ]:
        assert binding.borrow(inputs, False, out) is None


@pytest.mark.parametrize("mapping", [dict, collections.UserDict, MappingProxyType])
@pytest.mark.parametrize("form", [np.asarray, Tensor, np.ndarray.tolist, list])
def test_a_large_input_is_slow_whatever_holds_it(mapping, form):
    binding = binder(port("a", (1, 2)), port("b", (1, 1000)), batches=True)
    small = {"a": np.ones((1, 2)), "b": np.ones((1, 1000))}
    assert not binding.is_slow_to_bind(mapping(small))
    assert binding.is_slow_to_bind(
        mapping({"a": np.ones((200, 2)), "b": form(np.ones((200, 1000)))})
    )


@pytest.mark.parametrize("odd", ["none", "strided", "float64", "read-only", "aliased"])
def test_many_tensors_bind_as_few_do(odd):
    ins, outs = [f"x{i}" for i in range(10)], [f"y{i}" for i in range(10)]
    binding = binder(*map(port, ins), outputs=[*map(port, outs)])
    inputs = {name: np.full((2, 3), at, "f4") for at, name in reversed([*enumerate(ins)])}
    out = {name: np.empty((2, 3), "f4") for name in outs}
    if odd == "strided":
        inputs["x3"] = np.asfortranarray(inputs["x3"])
    elif odd == "float64":
        inputs["x3"] = inputs["x3"].astype("f8")
    elif odd == "read-only":
        out["y3"].flags.writeable = False
    elif odd == "aliased":
        out["y3"] = inputs["x3"]
    bound = binding.borrow(inputs, False, out)
    if odd == "none":
        assert [*map(id, bound.arrays)] == [
            *(id(inputs[name]) for name in ins),
            *map(id, out.values()),
        ]
    else:
        assert bound is None


def test_arrays_that_overlap_themselves_are_those_whose_elements_share_a_byte():
    random, memory = np.random.default_rng(0), np.zeros(400, "f4")
    for _ in range(300):
        shape, strides = random.integers(1, 4, 3), random.integers(-12, 13, 3) * 2
        array = np.lib.stride_tricks.as_strided(memory[200:], shape, strides)
        starts = sorted(np.dot(index, strides) for index in np.ndindex(*shape))
        assert overlaps.overlaps_itself(array) == (np.diff(starts) < 4).any()


def test_an_out_array_that_overlaps_itself_is_refused():
    binding, x = binder(port("x"), outputs=[port("y")]), np.ones((2, 3), "f4")
    windows = np.lib.stride_tricks.as_strided(np.zeros(4, "f4"), (2, 3), (4, 4))
    for out in np.broadcast_arrays(np.zeros(3, "f4"), x)[0], windows:
        assert not binding.borrow(x, False, out)
        with pytest.raises(InputError, match="elements share memory"):
            binding.bind(x, False, out)
