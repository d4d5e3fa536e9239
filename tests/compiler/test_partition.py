"""How a model is cut, and how the nodes at fault are searched for. Nothing is compiled here."""

import math
import random
from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from aioqnn._compiler.graph.model import ModelGraph
from aioqnn._compiler.partition import trials
from aioqnn._compiler.partition.assign import DATA_SIZED, FOLLOWS, plan, unsupported_nodes
from aioqnn._compiler.partition.groups import PartitionGraph
from aioqnn._compiler.provider.results import Failed, Refused
from aioqnn._model.interface import GraphInterface
from aioqnn._subprocess.messages.spec import CompileSpec
from tests.support import models
from tests.support.models import node

SQUARE = ("f4", (8, 8))


def partition_graph(model):
    proto = onnx.shape_inference.infer_shapes(onnx.load(model.path))
    values = (*proto.graph.input, *proto.graph.value_info, *proto.graph.output)
    return PartitionGraph(ModelGraph(proto), {value.name: value.type for value in values}, {})


def names(graph, part):
    return [graph.nodes[at].name for at in graph.node_indexes(part.groups)]


def run_in_parts(graph, parts, inputs):
    edges = dict(inputs)
    for part in parts:
        taken, given = graph.edges(part.groups)
        values = ReferenceEvaluator(graph.extract(part.groups)).run(
            None, {n: edges[n] for n in taken}
        )
        edges.update(zip(given, values, strict=True))
    return {name: edges[name] for name in graph.outputs}


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_cut_at_random_compute_the_same(seed, tmp_path):
    rng, tensors, nodes = random.Random(seed), ["x"], []
    for i in range(30):
        op_type, count = rng.choice([("MatMul", 2), ("Add", 2), ("Tanh", 1), ("Transpose", 1)])
        taken = " ".join(rng.choice(tensors[-4:]) for _ in range(count))
        nodes.append(node(op_type, taken, f"t{i}", f"n{i}"))
        nodes.append(node("Sin", f"t{i}", f"s{i}", f"sin{i}"))
        tensors.append(f"s{i}")
    host = dict.fromkeys(rng.sample([one.name for one in nodes], 6), "is wrong")
    if seed % 2:
        rng.shuffle(nodes)
    outputs = dict.fromkeys([tensors[-1], rng.choice(tensors[1:])], SQUARE)
    model = models.build(tmp_path / "m.onnx", nodes, {"x": SQUARE}, outputs)
    types = dict.fromkeys(
        ["x", *(one.output[0] for one in nodes)], onnx.helper.make_tensor_type_proto(1, (8, 8))
    )
    graph, inputs = PartitionGraph(ModelGraph(onnx.load(model.path)), types, {}), model.sample()
    parts, _ = plan(graph, host)
    assert all(one.on_host != next.on_host for one, next in pairwise(parts))
    assert all(part.on_host or host.keys().isdisjoint(names(graph, part)) for part in parts)
    whole = graph.model_of(graph.nodes, [graph.declared("x")], map(graph.declared, outputs))
    expected = dict(zip(outputs, ReferenceEvaluator(whole).run(None, inputs), strict=True))
    np.testing.assert_equal(run_in_parts(graph, parts, inputs), expected)


@pytest.mark.parametrize("blamed", ["pool", "a2/Q", "a1/DQ"])
def test_a_quantized_op_moves_with_its_group_and_edges_carry_codes(blamed, tmp_path):
    graph = partition_graph(models.qdq_cnn(tmp_path / "m.onnx"))
    (_, host, _), _ = plan(graph, {blamed: "is wrong"})
    assert names(graph, host) == ["a1/DQ", "pool", "a2/Q"]
    assert graph.edges(host.groups) == (["a1_q"], ["a2_q"])


@pytest.mark.parametrize(
    ("middle", "stays"),
    [
        (["Relu"], False),  # no more work than copying
        (["Transpose"] * 4, False),
        (["Tanh"] * 3, False),  # under 100,000 operations, and little of this model
        (["MatMul"], True),  # over them
    ],
)
def test_a_part_must_pay_for_its_trip(middle, stays, tmp_path):
    kinds = [*["MatMul"] * 24, "Neg", *middle, "Neg"]
    tensors = ["x", *(f"t{i}" for i in range(len(kinds) - 1)), "y"]
    nodes = [
        node(kind, f"{tensors[i]} {'w' * (kind == 'MatMul')}", tensors[i + 1], f"{kind}{i}")
        for i, kind in enumerate(kinds)
    ]
    side, weights = ("f4", (64, 64)), {"w": np.eye(64, dtype="f4")}
    graph = partition_graph(
        models.build(tmp_path / "m.onnx", nodes, {"x": side}, {"y": side}, weights)
    )
    parts, _ = plan(graph, {one.name: "is wrong" for one in nodes if one.op_type == "Neg"})
    assert [part.on_host for part in parts] == [False, True] * (2 if stays else 1)


def test_only_the_source_of_an_open_size_is_to_blame(tmp_path):
    nodes = [
        node("NonZero", "x", "at", "find"),
        node("ReduceSum", "at", "sum", "sum"),
        node("Neg", "sum", "y", "after"),
    ]
    graph = partition_graph(
        models.build(tmp_path / "m.onnx", nodes, {"x": SQUARE}, {"y": ("i8", (1, 1))})
    )
    assert unsupported_nodes(graph) == {"find": DATA_SIZED, "sum": FOLLOWS}


@pytest.fixture
def search(tmp_path, target, monkeypatch):
    """Gives the faults in a chain of 512 nodes, and the compiles that finding them took."""
    graph = partition_graph(models.chain(tmp_path / "m.onnx", 512))

    def run(fails):
        compiles = []

        def compile_graph(spec, model, *_):
            compiles.append(inside := {one.name for one in model.graph.node})
            return Failed("no") if fails(inside) else GraphInterface("", "", (), (), {})

        monkeypatch.setattr(trials, "compile_graph", compile_graph)
        # The real provider would stay in this process, where no other SDK could then be loaded.
        monkeypatch.setattr(trials, "ask_for_refusals", lambda *_: Refused(()))
        trying = trials.Trials(CompileSpec(None, "m", {}, target), tmp_path)
        return trying.find_failing_node(graph, graph.groups, Failed("no"))[0], len(compiles)

    return run


@pytest.mark.parametrize("block", [0, 77, 127])
def test_a_node_and_its_twins_are_found_in_few_compiles(block, search):
    faults, compiles = search(lambda inside: f"/block.{block}/Exp" in inside)
    assert list(faults) == [f"/block.{later}/Exp" for later in range(block, 128)]
    assert compiles <= math.log2(512) + 1


def test_nodes_that_fail_only_together_are_cut_apart(search):
    faults, _ = search(lambda inside: len(inside) > 300)
    assert faults == {"/block.75/Tanh": "fails to compile (no), together with the nodes before it"}
