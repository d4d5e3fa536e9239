"""``aioqnn check``: compares a model's results with the CPU's, and names the nodes at fault."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import aioqnn
from aioqnn._atomic import replacing
from aioqnn._words import printable
from aioqnn.accuracy import AccuracyReport, Culprit
from aioqnn.cli import accuracy_page, running, terminal
from aioqnn.cli.input_files import Arrays
from aioqnn.cli.input_sets import InputSets, inputs_of, read_sets
from aioqnn.cli.output_files import check_destination
from aioqnn.cli.parameters import (
    HiddenInputOption,
    InputListOption,
    InputsArgument,
    JsonOption,
    Loading,
    ModelArgument,
    with_loading,
)
from aioqnn.cli.remedies import in_command_terms
from aioqnn.cli.status import Status


@with_loading(without=("verify", "performance"))
def check(
    model: ModelArgument,
    inputs: InputsArgument = None,
    more_inputs: HiddenInputOption = None,
    input_list: InputListOption = None,
    reference: Annotated[
        Path | None,
        Option(metavar="FLOAT.onnx", help="What a quantized or compiled model was made from."),
    ] = None,
    html: Annotated[
        Path | None,
        Option(metavar="PATH", help="Write a page with a plot of the error, layer by layer."),
    ] = None,
    allow_unchecked: Annotated[
        bool, Option("--allow-unchecked", help="Exit with 0 if nothing could be compared.")
    ] = False,
    *,
    loading: Loading,
    as_json: JsonOption = False,
) -> None:
    """Compare a model's results with the CPU's.

    It runs the model on the INPUT files, or on samples if none are given, and names the nodes at
    fault. It exits with 1 if there are any, or if nothing could be compared.
    """
    files = [*(inputs or ()), *(more_inputs or ())]

    async def work() -> AccuracyReport:
        given = InputSets([], [])
        if files or input_list:
            wanted = await inputs_of(model, loading.arguments()["dims"], reference)
            given = read_sets(wanted, files, input_list)
        if html:
            read = [model, *filter(None, [reference]), *given.files]
            check_destination(html, "--html", (".html", ".htm"), read)
        return await checked(model, given.calls, loading, reference, layers=bool(html))

    report = running.run(work())
    if as_json:
        terminal.print_json(report.to_dict())
    else:
        print_report(report)
    if html:
        with replacing(html) as file:
            file.write(accuracy_page.page(report).encode())
        if not as_json:
            terminal.say_lines(f"\nWrote {printable(str(html))}.")
    if report.culprits or not (report.checked or allow_unchecked):
        raise Exit(Status.FINDING)


async def checked(
    model: Path,
    calls: Sequence[Arrays],
    loading: Loading,
    reference: Path | None,
    *,
    layers: bool = False,
) -> AccuracyReport:
    """Compare the results of `model` with the CPU's while showing progress, and return the report.

    `calls` holds the inputs of each call, and samples are used if it is empty. `loading` holds the
    command's options. Unless they name a fallback, no node is moved to the CPU, so the report shows
    what the backend does alone. `reference` is the float model that `model` was made from, if one
    was given. With `layers`, the error after each node is measured too. The report's remedies are
    reworded to name command-line options rather than Python arguments.
    """
    arguments = loading.arguments()
    del arguments["verify"]
    if loading.fallback is None:  # by default a check shows what the backend does without the host
        arguments["fallback"] = None
    with terminal.progress(f"Checking {model.name}") as step:
        report = await aioqnn.check(
            model,
            calls or None,
            backend=loading.backend,
            soc=loading.soc,
            reference=reference,
            layers=layers,
            progress=step,
            **arguments,
        )
    return _reworded(report, in_command_terms)


def print_report(report: AccuracyReport) -> None:
    def spelt_out(culprits: Sequence[Culprit]) -> tuple[Culprit, ...]:
        return tuple(
            replace(one, node=printable(one.node), op_type=printable(one.op_type))
            for one in culprits
        )

    shown = replace(
        report,
        model=printable(report.model),
        outputs={printable(name): one for name, one in report.outputs.items()},
        culprits=spelt_out(report.culprits),
        moved=spelt_out(report.moved),
    )
    verdict, *rest = str(_reworded(shown, printable)).split("\n")
    terminal.say(verdict, "bold" if report.ok else "bold red")
    for line in rest:
        terminal.say(line)


def _reworded(report: AccuracyReport, reword: Callable[[str], str]) -> AccuracyReport:
    """A copy of `report` with `reword` applied to each cause, remedy and note."""

    def each(culprits: Sequence[Culprit]) -> tuple[Culprit, ...]:
        return tuple(
            replace(one, cause=reword(one.cause), remedy=reword(one.remedy)) for one in culprits
        )

    notes = tuple(map(reword, report.notes))
    return replace(report, culprits=each(report.culprits), moved=each(report.moved), notes=notes)
