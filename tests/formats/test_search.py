"""The search for culprits, on a stand-in backend that has faults which nobody has listed.

It is ONNX's own evaluator in Python, rounding each tensor to float16. test_accuracy.py has the HTP.
"""

import math
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from aioqnn.formats._compile.verify import compare
from aioqnn.formats._compile.verify.against import _far_off, _paired
from aioqnn.formats._compile.verify.anatomy import Anatomy
from aioqnn.formats._compile.verify.examine import Examiner
from aioqnn.formats._compile.verify.journal import Failure, Journal
from aioqnn.formats._compile.verify.record import UNSEARCHED, Record, Request
from aioqnn.formats._compile.verify.reference import Original
from aioqnn.formats._compile.verify.search import Search
from aioqnn.formats._model.model import Target
from aioqnn.formats._onnx.cpu import CpuModel
from aioqnn.formats._onnx.samples import Sampler
from tests.support import models
from tests.support.models import node

F32 = np.float32


class StandIn:
    """`spoil` maps nodes to what becomes of their results, or to None for a crash."""

    def __init__(self, spoil=(), only_untapped=False):
        self.spoil, self.only_untapped, self.compiles = dict(spoil), only_untapped, 0

    def __call__(self, key, proto, inputs):
        self.compiles += 1
        graph, outputs = proto.graph, [one.name for one in proto.graph.output]
        held = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
        values = {name: rounded(one) for name, one in (held | inputs).items()}
        for each in graph.node:
            results = ReferenceEvaluator(each).run(
                None, {name: values[name] for name in each.input}
            )
            spoil = self.spoil.get(each.name, lambda result: result)
            if spoil is None:
                return Failure("crash", "crashed (Bus error)")
            if not (self.only_untapped and len(outputs) > 1):
                results = [spoil(results[0]), *results[1:]]
            values |= zip(each.output, map(rounded, results), strict=True)
        return {name: values[name] for name in outputs}


def rounded(array):
    if array.dtype.kind != "f":
        return array
    return np.asarray(array.clip(-65504, 65504).astype(np.float16), array.dtype)


def findings(model, backend, inputs=None, layers=False):
    proto = onnx.load(model)
    inputs = inputs or Sampler(proto).sample()
    search = Search(
        Journal(model.path.parent), 0, Anatomy(proto, model.path.parent), backend, inputs
    )
    assert search.survey()
    with np.errstate(all="ignore"):
        if isinstance(outputs := backend(0, proto, inputs), Failure):
            return search.crash(outputs)
        error = max(
            compare.relative_error(outputs[k], v) for k, v in model.reference(inputs).items()
        )
        assert error > compare.TOLERANCE, "the test's model gives no cause for a search"
        return search.error(error, 0, every_layer=layers)


def blamed(found):
    return [(fault.culprit.node, fault.culprit.kind) for fault in found.faults]


def waves(path, count):
    """Nodes "n0" and so on, which neither lose an error nor magnify it."""
    names = ["x", *(f"t{i}" for i in range(1, count)), "y"]
    nodes = [node(("Sin", "Asinh")[i % 2], names[i], names[i + 1], f"n{i}") for i in range(count)]
    return models.build(path, nodes, {"x": (F32, (64,))}, {"y": (F32, (64,))})


def small(folder, nodes, weights=None, dtype=F32, shape=(64, 64), out=None):
    outputs = {"y": (dtype, out or shape)}
    return models.build(folder / "m.onnx", nodes, {"x": (F32, shape)}, outputs, weights)


def test_every_wrong_node_is_found_in_one_compile(tmp_path):
    backend = StandIn({"n3": lambda y: y * 1.2, "n20": lambda y: y[::-1]})
    found = findings(waves(tmp_path / "m.onnx", 32), backend, layers=True)
    assert blamed(found) == [("n3", "differs"), ("n20", "differs")]
    assert "on equal inputs, by 20.0%" in found.faults[0].culprit.cause
    assert backend.compiles == 2  # the model itself, and the search's
    assert [one.node for one in found.layers] == [f"n{i}" for i in range(32)]
    assert [one.node for one in found.layers if one.own_error > 0.01] == ["n3", "n20"]
    assert found.layers[2].error < 0.01 < found.layers[4].error


@pytest.mark.parametrize("count, at", [(1, 0), (8, 0), (8, 7), (100, 37)])
def test_a_crash_is_found_by_halving(tmp_path, count, at):
    backend = StandIn({f"n{at}": None})
    found = findings(waves(tmp_path / "m.onnx", count), backend)
    assert blamed(found) == [(f"n{at}", "crash")]
    assert found.faults[0].culprit.cause == "crashes the process that runs it (Bus error)"
    assert backend.compiles <= 1 + math.ceil(math.log2(count))


def test_a_fault_that_tapping_hides_is_found_by_halving(tmp_path):
    backend = StandIn({"n21": lambda y: -y}, only_untapped=True)
    assert blamed(findings(waves(tmp_path / "m.onnx", 64), backend)) == [("n21", "differs")]
    assert backend.compiles <= 2 + 7


def test_small_errors_that_add_up_are_no_fault(tmp_path):
    backend = StandIn({f"n{i}": lambda y: y * 1.004 for i in range(24)})
    found = findings(waves(tmp_path / "m.onnx", 24), backend)
    assert (blamed(found), found.excuse) == ([], "that is rounding, spread over the model")


@pytest.mark.parametrize(
    "last, dtype, out",
    [
        (node("Floor", "a", "y", "last"), F32, None),
        (node("Greater", "a edge", "y", "last"), bool, None),
        (node("Cast", "a", "y", "last", to=onnx.TensorProto.INT32), np.int32, None),
        (node("ArgMax", "a", "y", "last", axis=1), np.int64, (64, 1)),
        (node("Sub", "a base", "y", "last"), F32, None),
    ],
    ids=lambda one: getattr(one, "op_type", ""),
)
def test_what_a_node_makes_of_rounding_is_no_fault(tmp_path, last, dtype, out):
    nodes = [node("Mul", "x k", "b", "mul"), node("Add", "b base", "a", "add"), last]
    weights = {"k": F32(0.02), "base": F32(40), "edge": F32(40.01)}
    weights = {name: one for name, one in weights.items() if any(name in n.input for n in nodes)}
    found = findings(small(tmp_path, nodes, weights, dtype, out=out), StandIn())
    assert blamed(found) == []
    assert f'{last.op_type} "last" magnifies' in found.excuse


def test_a_tie_in_the_users_own_inputs_is_no_excuse(tmp_path):
    model = small(tmp_path, [node("ArgMax", "x", "y", "max")], None, np.int64, (4,), (1,))
    found = findings(model, StandIn({"max": lambda y: y + 1}), {"x": F32([1, 5, 5, 2])})
    assert blamed(found) == [("max", "differs")]


def test_terms_that_cancel_inside_a_node_are_no_fault(tmp_path):
    x = np.random.default_rng(0).standard_normal(256).astype(F32)
    x[-1] -= x.sum() - 0.01
    model = small(tmp_path, [node("ReduceSum", "x", "y", "sum")], shape=(256,), out=(1,))
    assert blamed(findings(model, StandIn(), {"x": x})) == []


def test_a_mask_is_no_fault_beside_a_real_one(tmp_path):
    nodes = [
        node("Less", "x zero", "hidden", "less"),
        node("Where", "hidden lowest x", "scores", "where"),
        node("Softmax", "scores", "shares", "softmax"),
        node("Sin", "shares", "y", "sin"),
    ]
    model = small(tmp_path, nodes, {"zero": F32(0), "lowest": np.finfo(F32).min})
    assert blamed(findings(model, StandIn({"sin": lambda y: y * 2}))) == [("sin", "differs")]


def test_all_that_touches_an_overflow_moves_and_its_source_is_named(tmp_path):
    nodes = [
        node("Abs", "x", "a", "before"),
        node("Mul", "a up", "b", "up"),
        node("Neg", "b", "c", "neg"),
        node("Div", "c up", "d", "down"),
        node("Sin", "d", "y", "after"),
    ]
    model = small(tmp_path, nodes, {"up": F32(40000)}, shape=(2,))
    [fault] = findings(model, StandIn(), {"x": F32([3.6492, 0.1])}).faults
    assert str(fault.culprit).startswith(
        'Mul "up" gives a tensor that reaches 145,968, and float16 ends at 65,504.'
    )
    assert set(fault.nodes) == {"up", "neg", "down"}


def test_values_that_vanish_are_a_fault_where_they_matter(tmp_path):
    nodes = [node("Exp", "x", "a", "exp"), node("Log", "a", "y", "log")]
    [fault] = findings(
        small(tmp_path, nodes, shape=(3,)), StandIn(), {"x": F32([0, -1, -30])}
    ).faults
    assert (fault.culprit.kind, set(fault.nodes)) == ("range", {"exp", "log"})
    assert "as small as 9.4e-14" in fault.culprit.cause


def test_samples_are_valid_for_the_model(tmp_path):
    nodes = [
        node("Reshape", "ids flat", "indices"),
        node("Gather", "table indices", "rows"),
        node("Log", "size", "y"),
    ]
    inputs = {"ids": ("i8", (2, 8)), "attention_mask": ("i8", (2, 8)), "size": (F32, (9,))}
    weights = {"flat": [16], "table": np.eye(5, dtype=F32)}
    outputs = {"rows": (F32, (16, 5)), "y": (F32, (9,))}
    proto = onnx.load(models.build(tmp_path / "m.onnx", nodes, inputs, outputs, weights))
    [(sample, results)] = Sampler(proto).valid(CpuModel(proto), most=3)
    assert set(sample["ids"].ravel()) == {0, 1, 2, 3, 4}
    assert sample["attention_mask"].tolist() == [[1] * 6 + [0] * 2] * 2
    np.testing.assert_allclose(np.exp(results["y"]), sample["size"], rtol=1e-5)


def test_a_sample_sentence_ends_with_the_special_tokens(tmp_path):
    """T5 leaves float16's range at its end-of-text token, which is 1."""
    inputs = {"ids": ("i8", (2, 16)), "attention_mask": ("i8", (2, 16))}
    nodes, weights = [node("Gather", "table ids", "y")], {"table": np.ones((3000, 1), F32)}
    model = models.build(tmp_path / "m.onnx", nodes, inputs, {"y": (F32, (2, 16, 1))}, weights)
    sample = Sampler(onnx.load(model)).sample()
    assert sample["ids"][0][sample["attention_mask"][0] == 1][-4:].tolist() == [2999, 0, 2, 1]
    assert len(set(sample["ids"].ravel())) == 32


def examined(model, backend, rewritten=None, **request):
    """The whole check, as a default load makes it unless `request` says otherwise."""
    proto, folder = onnx.load(rewritten or model), model.path.parent
    target = Target("", "", "htp", 6, "", True, 60, None)
    request = Request([], "samples", None, False, True)._replace(**request)
    parts = Anatomy(proto, folder), Original(onnx.load(model), folder)
    examiner = Examiner(Journal(Path(tempfile.mkdtemp(dir=folder))), "m", target, request, *parts)
    examiner.bench.run = lambda _, inputs: backend(0, proto, inputs)
    with np.errstate(all="ignore"):
        return examiner.examine(None, backend, 0)


def test_a_model_that_gives_only_nan_is_unchecked(tmp_path):
    nodes = [node("Abs", "x", "a"), node("Neg", "a", "b"), node("Sqrt", "b", "y")]
    report = examined(small(tmp_path, nodes), StandIn()).report
    assert "is unchecked" in report.verdict
    assert "no finite value" in report.notes[0]


def test_nodes_that_could_not_be_judged_are_not_excused(tmp_path, monkeypatch):
    monkeypatch.setattr(Search, "_judged", lambda *_: Failure("crash", "crashed (Bus error)"))
    model = waves(tmp_path / "m.onnx", 4)
    [culprit] = examined(model, StandIn({"n1": lambda y: -y})).report.culprits
    assert culprit.node == "n1"
    report = examined(model, StandIn({"n3": lambda y: y * 1.02})).report
    assert report.ok
    assert "its nodes were not compared" in report.notes[0]


def test_a_search_that_would_not_fit_in_memory_waits_to_be_asked_for(tmp_path):
    model, backend = waves(tmp_path / "m.onnx", 4), StandIn({"n1": lambda y: -y})
    brief = examined(model, backend, most_values=255)
    [culprit] = brief.report.culprits
    assert (culprit.node, backend.compiles, brief.searched) == ("", 3, False)  # three samples
    assert "aioqnn check" in culprit.remedy
    record = Record().having(UNSEARCHED, brief.report)
    default, asked = (Request([], "samples", None, False, one) for one in (True, False))
    assert (record.answers(default), record.answers(asked)) == (True, False)
    whole = examined(model, backend, most_values=256).report
    record = record.having("samples", whole)
    assert [one.culprits[0].node for one in record.reports.values()] == ["n1"]


@pytest.mark.parametrize("base, words", [(20, "that is rounding"), (3000, "It is unstable")])
def test_only_a_large_movement_is_called_unstable(tmp_path, base, words):
    nodes = [node("Mul", "x k", "a"), node("Sin", "a", "y")]
    report = examined(small(tmp_path, nodes, {"k": F32(base / 3)}), StandIn()).report
    assert report.ok
    assert words in report.notes[0]


def test_nan_in_a_compiled_model_is_a_loss_however_good_the_cosine():
    expected = np.ones(1000, F32)
    assert not _far_off({"y": expected}, {"y": expected})
    assert _far_off({"y": np.where(np.arange(1000), expected, np.nan)}, {"y": expected})


def test_a_renamed_output_is_compared_beside_one_that_kept_its_name():
    right = np.ones(4, F32)
    pair = _paired("m", {"y": right, "hidden_0": -right}, {"y": right, "hidden.0": right})
    assert list(_far_off(*pair)) == ["hidden_0"]


def test_a_check_that_runs_out_of_memory_does_not_fail_the_load(tmp_path, monkeypatch):
    monkeypatch.setattr(Sampler, "sample", lambda *_: np.ones(2**60, bool))
    report = examined(waves(tmp_path / "m.onnx", 1), StandIn()).report
    assert "is unchecked" in report.verdict
    assert "MemoryError" in report.notes[0]


def test_a_fault_in_a_rewrite_is_named_after_the_users_node(tmp_path):
    nodes = [node("Neg", "x", "a", "abs__added1"), node("Max", "x a", "y", "abs")]
    rewritten = small(tmp_path, nodes).path.rename(tmp_path / "rewritten.onnx")
    model = small(tmp_path, [node("Abs", "x", "y", "abs")])
    report = examined(model, StandIn({"abs__added1": lambda y: y * 2}), rewritten).report
    assert [(one.op_type, one.node) for one in report.culprits] == [("Abs", "abs")]
