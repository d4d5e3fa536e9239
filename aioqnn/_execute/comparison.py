"""Comparing what the backend gave for a real call with what the CPU gives."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._dispatch.call import Call
from .._dispatch.core import Result
from .._model.agreement import OutputRule, compare_outputs, peak
from .._model.arrays import Tensors
from .._model.report import share
from .._runtime.cpu_copy import AFTER_COMPARING
from .._runtime.jit import Jit
from .._tasks.workers import compute
from .on_cpu import is_heavy, joined, off_loop_if


class Mismatch(NamedTuple):
    """How the backend's outputs for a call differ from the CPU's, with the CPU's own answer.

    `cause` is a clause that says which output is off, and by how much. `inputs` are the call's
    inputs, or if its batch ran in slices, those of the slice that was furthest off.

    `undecided` is true if the only outputs that differ are random ones, or ones that rounding can
    flip. The compiler's check, which sees the tensors inside the model, can still clear such a
    call.

    `expected` has the CPU's outputs for the whole call, and `ran` has the start and end of the
    CPU's run of each slice.
    """

    inputs: Tensors
    cause: str
    undecided: bool
    expected: Tensors
    ran: list[Result]


async def compare(
    jit: Jit,
    call: Call,
    slices: Sequence[Tensors],
    actual: Tensors,
    rules: Mapping[str, OutputRule],
) -> Mismatch | None:
    """Run a call's inputs on the CPU, and return how the backend's outputs differ, or None.

    None means that they agree. `jit` holds the ONNX model's session on the CPU, and `call` sets the
    priority of the work. `slices` has one set of inputs for each slice of the batch, which is cut
    to the compiled batch size. `actual` has the backend's outputs as real values, for all the
    slices together. `rules` says by name how each output is to be compared.
    """
    answers, ran = [], list[Result]()
    for inputs in slices:
        outputs, start, end = await jit.cpu.answer(call, inputs, AFTER_COMPARING)
        answers.append(outputs)
        ran.append((0, 0, start, end, None))

    def find_mismatch() -> Mismatch | None:
        worst = None
        for at, (inputs, expected) in enumerate(zip(slices, answers, strict=True)):
            got = actual
            if len(slices) > 1:
                got = {k: np.array_split(one, len(slices))[at] for k, one in actual.items()}
            wrong, undecided, error = compare_outputs(got, expected, rules, inputs)
            cause = f"is {share(error)} off"
            if not wrong and (hidden := _hiding_nan(got, expected, inputs)):
                wrong, cause = hidden, "has numbers where it should have NaN"
            if (wrong or undecided) and (worst is None or (bool(wrong), error) > worst[0]):
                worst = (bool(wrong), error), inputs, f'output "{(wrong or undecided)[0]}" {cause}'
        if worst is None:
            return None
        return Mismatch(worst[1], worst[2], not worst[0][0], joined(answers), ran)

    return await compute(find_mismatch, priority=call.priority)


async def peak_of_values(call: Call, outputs: Tensors, rules: Mapping[str, OutputRule]) -> float:
    """The largest magnitude in a call's float `outputs`, leaving out those that are probabilities.

    `rules` says by name which outputs are probabilities. It returns 1 if no output is left.
    """
    values = [
        one
        for name, one in outputs.items()
        if one.dtype.kind == "f" and not all(rules.get(name, OutputRule()).probabilities)
    ]
    return await off_loop_if(call, is_heavy(values), lambda: max(map(peak, values), default=1.0))


def _hiding_nan(actual: Tensors, expected: Tensors, inputs: Tensors) -> tuple[str, ...]:
    """Name the outputs in which the backend gave a number where the CPU gave NaN.

    `actual` has the backend's outputs and `expected` the CPU's. None is named unless the call's
    `inputs` hold NaN or infinity.
    """
    if all(np.isfinite(one).all() for one in inputs.values()):
        return ()
    return tuple(
        name
        for name, wanted in expected.items()
        if (got := actual[name]).size == wanted.size
        and (np.isnan(wanted).ravel() & ~np.isnan(got).ravel()).any()
    )
