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

from aioqnn._compiler.accuracy import checker, compare, search
from aioqnn._compiler.accuracy.checker import Checker
from aioqnn._compiler.accuracy.float_reference import _output_losses, _paired
from aioqnn._compiler.accuracy.ranges import measure
from aioqnn._compiler.accuracy.reference import ReferenceModel
from aioqnn._compiler.accuracy.search import Search
from aioqnn._compiler.graph.cpu import CpuModel
from aioqnn._compiler.graph.model import ModelGraph
from aioqnn._compiler.graph.ops import REWRITTEN_FROM
from aioqnn._compiler.graph.samples import Sampler
from aioqnn._model.agreement import OutputRule
from aioqnn._model.model import Target
from aioqnn._model.options import DEFAULTS
from aioqnn._model.report import report_from_dict
from aioqnn._subprocess.interruptions import Interruption
from aioqnn._subprocess.journal import Failure, Journal
from aioqnn._subprocess.messages.record import CheckRequest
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
    graph = ModelGraph(proto, model.path.parent)
    [stats] = measure(graph, [inputs])
    search = Search(Journal(model.path.parent), 0, graph, backend, inputs, stats)
    assert search.find_observable()
    with np.errstate(all="ignore"):
        if isinstance(outputs := backend(0, proto, inputs), Failure):
            return search.find_crash(outputs)
        error = max(
            compare.relative_error(outputs[k], v) for k, v in model.reference(inputs).items()
        )
        assert error > compare.TOLERANCE, "the test's model gives no cause for a search"
        return search.error(error, 0, every_layer=layers, bisects=True)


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
    assert (blamed(found), found.explanation) == ([], "that is rounding, spread over the model")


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
    assert f'{last.op_type} "last" magnifies' in found.explanation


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


def checked(model, backend, rewritten=None, **request):
    """The whole check, as a default load makes it unless `request` says otherwise."""
    proto, folder = onnx.load(rewritten or model), model.path.parent
    target = Target("", "", "htp", 6, "", True, 60, None)
    request = CheckRequest([], "samples", False, DEFAULTS.policy)._replace(**request)
    parts = ModelGraph(proto, folder), ReferenceModel(onnx.load(model), folder)
    checker = Checker(Journal(Path(tempfile.mkdtemp(dir=folder))), "m", target, request, *parts)
    checker.runner.run = lambda _, inputs: backend(0, proto, inputs)
    with np.errstate(all="ignore"):
        return checker.check(None, backend, [])


def test_a_model_that_gives_only_nan_is_unchecked(tmp_path):
    nodes = [node("Abs", "x", "a"), node("Sub", "low a", "b"), node("Sqrt", "b", "y")]
    report = checked(small(tmp_path, nodes, {"low": F32(-1)}), StandIn()).report
    assert "is unchecked" in report.verdict
    assert "no finite value" in report.notes[0]


def test_nodes_that_could_not_be_judged_are_not_excused(tmp_path, monkeypatch):
    monkeypatch.setattr(
        Search, "_compare_layers", lambda *_: Failure("crash", "crashed (Bus error)")
    )
    model = waves(tmp_path / "m.onnx", 4)
    [culprit] = checked(model, StandIn({"n1": lambda y: -y})).report.culprits
    assert culprit.node == "n1"
    report = checked(model, StandIn({"n3": lambda y: y * 1.03})).report
    assert report.ok
    assert "its nodes were not compared" in report.notes[0]


def test_a_model_too_large_for_memory_is_searched_a_stretch_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "MOST_VALUES", 4 * 64)
    observed, backend = [], StandIn({"n1": lambda y: -y, "n8": lambda y: y * 1.5})

    def counting(key, proto, inputs):
        observed.append(len(proto.graph.output))
        return backend(key, proto, inputs)

    report = checked(waves(tmp_path / "m.onnx", 12), counting).report
    assert [one.node for one in report.culprits] == ["n1", "n8"]
    assert max(observed) == 4 + 1  # and the tensor that the stretch starts from


def sine_of(folder, size):
    nodes = [node("Mul", "x k", "a", "mul"), node("Sin", "a", "y", "sin")]
    return small(folder, nodes, {"k": F32(size / 3)})


def test_rounding_is_no_fault_while_the_results_agree(tmp_path):
    x = np.random.default_rng(0).standard_normal((64, 64), F32)
    report = checked(sine_of(tmp_path, 45), StandIn(), inputs=[{"x": x}]).report
    assert (report.ok, report.waiting) == (True, ())
    assert 'that is rounding, which Sin "sin" magnifies' in report.notes[0]


def test_an_unstable_model_waits_on_samples_and_is_at_fault_on_real_inputs(tmp_path):
    model = sine_of(tmp_path, 3000)
    report = checked(model, StandIn()).report
    assert (report.ok, [one.node for one in report.waiting]) == (True, ["sin"])
    assert "It is unstable" in report.notes[0]
    assert report_from_dict(report.to_dict()) == report
    x = np.random.default_rng(0).standard_normal((64, 64), F32)
    [fault] = checked(model, StandIn(), inputs=[{"x": x}]).faults
    assert (fault.culprit.kind, set(fault.nodes)) == ("rounding", {"mul", "sin"})


@pytest.mark.parametrize("size, is_sound", [(3, True), (3000, False)])
def test_an_index_is_judged_by_the_floats_that_it_comes_from(tmp_path, size, is_sound):
    nodes = [
        node("Mul", "x k", "a", "mul"),
        node("Sin", "a", "b", "sin"),
        node("ArgMax", "b", "best", "max", axis=1),
        node("Gather", "table best", "y", "lookup"),
    ]
    weights = {"k": F32(size / 3), "table": np.arange(512, dtype=F32)}
    model = small(tmp_path, nodes, weights, shape=(64, 512), out=(64, 1))
    x = np.random.default_rng(0).standard_normal((64, 512), F32)
    report = checked(model, StandIn(), inputs=[{"x": x}]).report
    assert report.outputs["y"].relative_error > 0.25
    assert [one.node for one in report.culprits] == ([] if is_sound else ["sin"])


def test_a_node_that_differs_stays_while_the_outputs_are_within_two_percent(tmp_path):
    backend = StandIn({"n0": lambda y: y * 1.015})
    assert checked(waves(tmp_path / "m.onnx", 1), backend).report.ok


@pytest.mark.parametrize(
    "factor, few_values, searches, is_found",
    [(1.03, 2**22, 1, True), (1.03, 64, 0, False), (1.5, 64, 1, True)],
)
def test_a_large_model_is_not_searched_while_its_results_agree(
    tmp_path, monkeypatch, factor, few_values, searches, is_found
):
    monkeypatch.setattr(checker, "_FEW_VALUES", few_values)
    backend, x = StandIn({"n3": lambda y: y * factor}), np.linspace(-1, 1, 64, dtype=F32)
    report = checked(waves(tmp_path / "m.onnx", 4), backend, inputs=[{"x": x}]).report
    assert (backend.compiles - 1, report.ok) == (searches, not is_found)
    assert is_found or "agree with the CPU's, so its nodes were not compared" in report.notes[0]


@pytest.mark.parametrize("factor, culprits", [(1.05, []), (-1, ["n39"])])
def test_results_that_agree_get_one_search_and_no_bisection(tmp_path, factor, culprits):
    backend = StandIn({"n39": lambda y: y * factor}, only_untapped=True)
    inputs = [{"x": np.linspace(-1, end, 64, dtype=F32)} for end in (1, 2, 3)]
    report = checked(waves(tmp_path / "m.onnx", 40), backend, inputs=inputs).report
    assert [one.node for one in report.culprits] == culprits
    assert culprits or backend.compiles == len(inputs) + 1


def test_a_tensor_near_the_end_of_float16_is_a_fault_though_the_outputs_agree(tmp_path):
    nodes = [
        node("Abs", "x", "a", "before"),
        node("Mul", "a up", "b", "up"),
        node("Div", "b up", "c", "down"),
        node("Sin", "c", "y", "after"),
    ]
    model = small(tmp_path, nodes, {"up": F32(10000)}, shape=(2,))
    assert checked(model, StandIn(), inputs=[{"x": F32([3.2, 1])}]).report.ok
    found = checked(model, StandIn(), inputs=[{"x": F32([3.3, 1])}])
    assert found.report.outputs["y"].relative_error < 0.01
    assert [set(one.nodes) for one in found.faults] == [{"up", "down"}]
    assert "reaches 33,000" in found.faults[0].culprit.cause


@pytest.mark.parametrize("lowest", [np.finfo(F32).min, -1e9, -65504])
def test_a_mask_is_not_out_of_range(tmp_path, lowest):
    nodes = [
        node("Where", "hidden lowest x", "masked", "where"),
        node("Transpose", "masked", "scores", "transpose"),
        node("Softmax", "scores", "y", "softmax"),
    ]
    weights = {"hidden": np.eye(64, dtype=bool), "lowest": F32(lowest)}
    assert checked(small(tmp_path, nodes, weights), StandIn()).report.ok


@pytest.mark.parametrize(
    "floor, last, moving",
    [
        (1e-5, [node("Log", "c", "y", "root")], True),
        (1e-4, [node("Log", "c", "y", "root")], False),
        (1e-5, [node("Sqrt", "c", "d", "root"), node("Sin", "d", "y", "sin")], True),
        (1e-5, [node("Sqrt", "c", "d", "root"), node("Div", "a d", "y", "div")], False),
    ],
)
def test_underflow_is_found_on_zeros_whatever_the_inputs(tmp_path, floor, last, moving):
    nodes = [
        node("Neg", "x", "a", "before"),
        node("Mul", "a a", "b", "square"),
        node("Add", "b floor", "c", "add"),
        *last,
    ]
    model = small(tmp_path, nodes, {"floor": F32(floor)}, shape=(2,))
    faults = checked(model, StandIn(), inputs=[{"x": F32([2, 3])}]).faults
    assert [set(one.nodes) for one in faults] == [{"square", "add", "root"}] * moving


def test_the_emulator_runs_one_sample_of_a_large_model(tmp_path, monkeypatch):
    model, counts = waves(tmp_path / "m.onnx", 4), []
    for operations in (10**9, 1000):
        monkeypatch.setattr(checker, "_EMULATED_OPERATIONS", operations)
        backend = StandIn()
        assert checked(model, backend).report.ok
        counts.append(backend.compiles)
    assert counts == [4, 1]  # three ranges and zeros


def test_boxes_and_scores_in_one_output_are_judged_apart(tmp_path):
    nodes = [
        node("Mul", "x k", "boxes", "boxes"),
        node("Sigmoid", "x", "scores", "scores"),
        node("Concat", "boxes scores", "both", "concat", axis=0),
        node("Transpose", "both", "y", "transpose", perm=[1, 0]),
    ]
    model = small(tmp_path, nodes, {"k": F32(200)}, shape=(4, 16), out=(16, 8))
    report = checked(model, StandIn({"scores": lambda y: 1 - y})).report
    assert [one.node for one in report.culprits] == ["scores"]


def test_a_sample_of_sound_swings_round_zero(tmp_path):
    nodes, weights = [node("Conv", "x w", "y")], {"w": np.ones((1, 1, 256), F32)}
    sampler = Sampler(
        onnx.load(small(tmp_path, nodes, weights, shape=(1, 1, 999), out=(1, 1, 744)))
    )
    for style in ("signed", "unit", "negative", "pixels"):
        sound = sampler.sample(style)["x"]
        assert abs(sound.mean()) < 0.03 < sound.std() < abs(sound).max() <= 1


def test_nan_in_a_compiled_model_is_a_loss_however_good_the_cosine():
    expected = np.ones(1000, F32)
    assert not _output_losses({"y": expected}, {"y": expected}, {})
    assert _output_losses({"y": np.where(np.arange(1000), expected, np.nan)}, {"y": expected}, {})


@pytest.mark.parametrize(("step", "is_lost"), [(2.5, True), (0.01, False)])
def test_small_scores_are_lost_only_in_coarse_steps(step, is_lost):
    expected = np.concatenate([np.linspace(0, 600, 40000), np.linspace(0, 0.004, 50)], dtype=F32)
    actual = np.round(expected / step) * step
    rules = {"y": OutputRule(probabilities=(False, True), starts=(40000,))}
    assert bool(_output_losses({"y": actual}, {"y": expected}, rules)) == is_lost


def test_a_renamed_output_is_compared_beside_one_that_kept_its_name():
    right = np.ones(4, F32)
    pair = _paired("m", {"y": right, "hidden_0": -right}, {"y": right, "hidden.0": right})
    assert list(_output_losses(*pair, {})) == ["hidden_0"]


def test_a_check_that_runs_out_of_memory_gives_no_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(Sampler, "sample", lambda *_: np.ones(2**60, bool))
    with pytest.raises(Interruption, match=r"ran out of memory\. Nothing was held against"):
        checked(waves(tmp_path / "m.onnx", 1), StandIn())


def test_a_fault_in_a_rewrite_is_named_after_the_users_node(tmp_path):
    nodes = [node("Neg", "x", "a", "abs__added1"), node("Max", "x a", "y", "abs")]
    rewritten = small(tmp_path, nodes).path.rename(tmp_path / "rewritten.onnx")
    model = small(tmp_path, [node("Abs", "x", "y", "abs")])
    proto = onnx.load(rewritten)
    for added in proto.graph.node:
        added.doc_string = REWRITTEN_FROM + "Abs"
    onnx.save(proto, rewritten)
    report = checked(model, StandIn({"abs__added1": lambda y: y * 2}), rewritten).report
    assert [(one.op_type, one.node) for one in report.culprits] == [("Abs", "abs")]
