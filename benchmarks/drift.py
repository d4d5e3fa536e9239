"""Random graphs on inputs that drift, on the emulator: ``python -m benchmarks.drift``, on Linux.

Each graph is loaded with no options, and gets a sequence of calls whose scale, offset and shape
wander, with silence and NaN among them. Every compile and comparison ends before the next call, so
the NPU answers as many as it may. ONNX Runtime's CPU judges each result.
"""

import functools
from collections.abc import Iterator

import numpy as np
import onnx

import aioqnn
from benchmarks.survey import generator, running
from benchmarks.survey.cases import Case, agrees, distances, on_cpu

#: An offset is one of these many times the spread.
OFFSETS = (0, 0, 0, 0, 0, 1, -1, 3, -10, 100, -1000)


def with_open_shape(case: Case, random: np.random.Generator) -> tuple[bytes, list[tuple]]:
    """The model with its batch and its last axis open, and up to three shapes that it takes."""
    model, first = onnx.load_from_string(case.model), case.inputs["x"].shape
    axes = model.graph.input[0].type.tensor_type.shape.dim
    axes[0].dim_param, axes[-1].dim_param = "batch", "length"
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info(
            model.graph.output[0].name,
            onnx.TensorProto.FLOAT,
            [None] * next(iter(case.expected.values())).ndim,
        )
    )
    opened, shapes = model.SerializeToString(), [first]
    longer = first[-1] + int(random.integers(1, 9))
    for shape in ((first[0] + 1, *first[1:]), (*first[:-1], longer)):
        try:
            [answer] = on_cpu(opened, {"x": np.ones(shape, np.float32)}).values()
        except Exception:  # its errors share no base class
            continue
        if answer.size and (np.abs(answer) < 1e30).all():
            shapes.append(shape)
    return opened, shapes


def drifting(shapes: list[tuple], random: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Inputs, each with its description. The scale walks from 1e-6 to 1e6, and sometimes jumps."""
    power, offset, shape = random.normal(0, 1), 0, shapes[0]
    while True:
        power = random.uniform(-6, 6) if random.random() < 0.08 else power + random.normal(0, 0.3)
        power = np.clip(power, -6, 6)
        offset = random.choice(OFFSETS) if random.random() < 0.15 else offset
        shape = shapes[random.integers(len(shapes))] if random.random() < 0.1 else shape
        x = np.float32(10**power * (random.standard_normal(shape) + offset) / max(abs(offset), 1))
        kind = random.choice(["noise", "silence", "half silence", "NaN"], p=[0.9, 0.04, 0.03, 0.03])
        if kind == "NaN":
            x.flat[random.integers(x.size)] = np.nan
        elif kind != "noise":
            x[..., 0 if kind == "silence" else shape[-1] // 2 :] = 0
        yield f"{kind} of scale {10**power:.2g}, offset {offset}, shape {shape}", x


async def outcome(seed: int, calls: int, backend: aioqnn.Backend, case: Case) -> dict:
    random = np.random.default_rng([seed, int(case.name)])
    model, shapes = with_open_shape(case, random)
    wrong, on_npu, [name] = [], 0, case.expected
    async with await backend.load(model) as context:
        graph = context.graph()
        for number, (what, x) in zip(range(calls), drifting(shapes, random), strict=False):
            outputs = await graph.execute({"x": x})
            on_npu += any(part.backend != "onnxruntime" for part in outputs.parts)
            if not agrees(*(pair := (outputs[name], on_cpu(model, {"x": x})[name]))):
                rms, worst = distances(*pair)
                wrong.append(f"call {number}, {what}: RMS error {rms:.0%}, worst {worst:.0%}")
            await graph.ready()
    ops = " ".join(node.op_type for node in onnx.load_from_string(model).graph.node)
    return {
        "outcome": "wrong" if wrong else "right",
        "calls": calls,
        "on_npu": on_npu,
        "wrong": [f"{ops}, {one}" for one in wrong],
    }


if __name__ == "__main__":
    parser = running.parser(__doc__)
    parser.add_argument("--graphs", type=int, default=50)
    parser.add_argument("--calls", type=int, default=200, help="for each graph")
    arguments = parser.parse_args()
    cases = [generator.graph(arguments.seed, number) for number in range(arguments.graphs)]
    run = functools.partial(outcome, arguments.seed, arguments.calls)
    with running.results_folder(arguments) as folder:
        results = running.survey(cases, folder / f"drift-{arguments.seed}.jsonl", arguments, run)
    running.write(results, arguments.results)
    for name, one in results.items():
        for line in one.get("wrong", [f"{one['outcome']}: {one.get('detail')}"]):
            print(f"Graph {name}: {line}")
    ended = [one for one in results.values() if "calls" in one]
    print(
        f"{sum(one['calls'] for one in ended):,} calls of {len(ended)} graphs: "
        f"{sum(len(one['wrong']) for one in ended)} wrong, and "
        f"{sum(one['on_npu'] for one in ended):,} answered by the NPU"
    )
    raise SystemExit(any(one["outcome"] != "right" for one in results.values()))
