"""Compares a quantized or compiled model with the float model that it was made from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..._model.agreement import OutputRule, sections, without_masks
from ..._model.arrays import Array, Tensors
from ..._model.model import Model
from ..._model.parts import SplitModel
from ..._model.report import AccuracyReport, Culprit, LayerAccuracy, combined, including
from ..._subprocess.journal import Failure, Journal
from ..._subprocess.messages.spec import CompileSpec
from ..._words import quoted
from ...errors import InputError, ModelError
from ..graph.cpu import CpuError
from ..graph.model import ModelGraph
from ..graph.ops import QUANTIZING
from ..partition.placing import prepared_for
from . import compare
from .checker import blank_report
from .device import DeviceRunner
from .layers import layer_accuracy
from .outputs import output_rules
from .ranges import measure
from .reference import ReferenceModel

# Well-made 8-bit models stay above this.
_LEAST_COSINE = 0.98
_MOST_SCALING = 0.25
# A probability may be off by this much, and be quantized in steps of this size.
_MOST_PROBABILITY_ERROR = 0.1
# Probabilities that span less than this have nothing to lose.
_LEAST_SPREAD = 0.002

_Layers = tuple[LayerAccuracy, ...]


def compare_with(
    journal: Journal,
    model: Model | SplitModel,
    reference: CompileSpec,
    inputs: Sequence[Tensors],
    quantized: CompileSpec | None,
) -> AccuracyReport:
    """Report how far the compiled `model` is from the float ONNX model that it was made from.

    `reference` has the float model's file, and the target on whose backend `model` runs. The float
    model runs on the CPU. Both run on each set of `inputs`, or on samples if there are none.
    `quantized` has the quantized ONNX file that `model` was compiled from, or is None. If it is
    given, the report also has the error of each quantized op, as the CPU computes it on the first
    set.

    An output that has lost too much, or a crash on the backend, is a culprit in the report.
    `InputError` is raised if the float model cannot run `inputs`, or if the two models' outputs
    cannot be paired. Any other error of either model raises `ModelError`.
    """
    journal.say("Running the reference on the CPU")
    prepared = prepared_for(reference, False, journal.folder)
    original = ReferenceModel(prepared.proto, prepared.folder)
    answers = journal.step("reference", lambda _: original.answers(reference.label, inputs))
    if isinstance(answers, Failure):
        raise ModelError(
            f"ONNX Runtime's CPU cannot run {reference.label}: {answers.text}. "
            "Give a float ONNX model as the reference, with inputs that are valid for it."
        )
    journal.say("Running it on the backend")
    report = blank_report(reference.target, given=bool(inputs))
    report = replace(report, notes=(f"It is compared with {reference.source.name}.", *report.notes))
    runner, pairs = DeviceRunner(reference.target), []
    for at, (given, expected) in enumerate(answers):
        result = journal.step(("run", at), lambda _: runner.run(model, given))  # noqa: B023
        if not isinstance(result, Failure):
            pairs.append(_paired(model.name, result, expected))
        elif result.kind == "crash":
            cause, remedy = f"the process that ran it {result.text}", "Check its ONNX source"
            return including(report, Culprit("", "", cause, remedy, "crash"))
        else:
            raise ModelError(f"{model.name} could not be checked: {result.text}.")
    report = combined([replace(report, outputs=compare.accuracies(*pair)) for pair in pairs])
    source, first = ModelGraph(prepared.proto, prepared.folder), answers[0][0]
    if quantized:
        journal.say("Comparing each layer with the reference")
        layers = journal.step("layers", lambda at: _layer_errors(source, quantized, first, at))
        report = replace(report, layers=() if isinstance(layers, Failure) else layers)
    stats = journal.step("ranges", lambda _: measure(source, [first])[0])
    rules = output_rules(source, {} if isinstance(stats, Failure) else stats)
    renamed = zip(pairs[0][1], answers[0][1], strict=True)
    rules = {ours: rules[theirs] for ours, theirs in renamed if theirs in rules}
    losses = {name: one for pair in pairs for name, one in _output_losses(*pair, rules).items()}
    return including(report, *losses.values())


def _paired(name: str, actual: Tensors, expected: Tensors) -> tuple[Tensors, Tensors]:
    """Return the outputs of a compiled model and of its float reference, under matching names.

    They are given as `actual` and `expected`, and returned in that order. Where a compiler has
    renamed outputs, they are matched by order, and take the names in `actual`. If their sizes do
    not match, `InputError` names the model as `name`.
    """
    ours = [one for one in actual if one not in expected]
    theirs = [one for one in expected if one not in actual]
    if not (ours and theirs):
        return actual, expected
    if [actual[one].size for one in ours] != [expected[one].size for one in theirs]:
        raise InputError(
            f"{name} gives {quoted(actual)}, and its reference {quoted(expected)}. "
            "Give the model that it was made from."
        )
    renamed = dict(zip(theirs, ours, strict=True))
    return actual, {renamed.get(one, one): values for one, values in expected.items()}


def _output_losses(
    actual: Tensors, expected: Tensors, rules: Mapping[str, OutputRule]
) -> dict[str, Culprit]:
    """Find the outputs that have lost too much accuracy, and return a culprit for each by its name.

    `actual` has the compiled model's outputs, `expected` has the float model's, and `rules` says
    how to compare each.
    """
    found = {}
    for name in (name for name in expected if name in actual):
        whole = actual[name]
        compared = [(whole, expected[name], False, 0.0)]
        if name in rules and whole.size == expected[name].size:
            whole = whole.reshape(expected[name].shape)
            compared = list(sections(whole, expected[name], rules[name]))
        for number, (got, wanted, is_probability, least) in enumerate(compared, 1):
            loss = _loss(got, wanted, _MOST_PROBABILITY_ERROR if is_probability else least)
            if is_probability:
                loss = _lost_between_steps(got, wanted, whole) or loss
            if not loss:
                continue
            cause = f'output "{name}" {loss}'
            remedy = (
                "Check with real inputs. If it is quantized, calibrate on more of them, or use "
                "16-bit activations"
            )
            if len(compared) > 1:
                cause = f"section {number} of the {len(compared)} in {cause}"
                remedy = (
                    "If it is quantized, one scale must cover every section. Quantize with "
                    "--activations 16, or export the sections as separate outputs"
                )
            found[name] = Culprit("", "", cause, remedy, "loss")
    return found


def _loss(actual: Array, expected: Array, harmless_error: float) -> str | None:
    """Describe how far the output `actual` is from `expected`, or return None if it is near enough.

    It is too far if the cosine is under 0.98, the error is infinite, or both the error and the
    change in the peak are over a quarter of the expected peak. An absolute error of up to
    `harmless_error` is always acceptable.
    """
    actual, expected = without_masks(actual, expected)
    one = compare.accuracy(actual, expected)
    size = compare.peak(actual) / (compare.peak(expected) or 1)
    is_scaled = one.relative_error > _MOST_SCALING and abs(size - 1) > _MOST_SCALING
    is_far = one.cosine < _LEAST_COSINE or is_scaled or math.isinf(one.max_error)
    if not is_far or one.max_error <= harmless_error:
        return None
    return (
        f"has a cosine of {one.cosine:.3f} to the reference's, and is up to {one.max_error:.3g} off"
    )


def _lost_between_steps(actual: Array, expected: Array, output: Array) -> str | None:
    """Describe probabilities that too coarse a quantization has collapsed to one value.

    Returns None if that has not happened. `actual` has the quantized model's probabilities, and
    `expected` has the float model's. `output` is the whole output that `actual` is a slice of,
    whose values show the quantization step.
    """
    if not actual.size or np.ptp(actual) or np.ptp(expected) <= _LEAST_SPREAD:
        return None
    values = np.unique(output[np.isfinite(output)])
    if values.size < 2 or np.diff(values).min() <= _MOST_PROBABILITY_ERROR:
        return None
    return (
        f"holds probabilities that are all {actual.flat[0]:.3g}, where the reference's reach "
        f"{compare.peak(expected):.3g}"
    )


def _layer_errors(source: ModelGraph, spec: CompileSpec, inputs: Tensors, folder: Path) -> _Layers:
    """Measure how far each layer of a quantized model is from the float model `source`.

    Both run on the CPU, on `inputs`. `spec` has the quantized model, and `folder` is for temporary
    files. Quantizers keep the names of tensors, so those names pair the layers. Returns a row of
    the report for each node's result that the quantized model dequantizes, or no rows if the CPU
    fails.
    """
    prepared = prepared_for(spec, False, folder)
    quantized = ModelGraph(prepared.proto, prepared.folder)
    twins: Mapping[str, str] = {
        node.output[0]: _float_name(quantized, node.output[0], source)
        for node in quantized.nodes
        if node.op_type == "DequantizeLinear" and node.output[0] in quantized.varying
    }
    pairs = {theirs: ours for ours, theirs in twins.items() if source.producer(theirs)}
    try:
        expected = source.values(list(pairs), inputs)
        actual = quantized.values(list(pairs.values()), inputs)
    except CpuError:
        return ()
    return tuple(
        layer_accuracy(node, compare.relative_error(actual[pairs[name]], expected[name]))
        for node in source.nodes
        for name in node.output
        if name in expected and expected[name].size == actual[pairs[name]].size
    )


def _float_name(quantized: ModelGraph, name: str, source: ModelGraph) -> str:
    """Find what a dequantized tensor is called in the float model `source`.

    `name` is what it is called in the model `quantized`. The search goes back through Quantize and
    Dequantize nodes. If `source` has no such tensor, the last name that was reached is returned.
    """
    while not source.producer(name) and (node := quantized.producer(name)):
        if node.op_type not in QUANTIZING:
            break
        name = node.input[0]
    return name
