"""``aioqnn quantize``: converts a float ONNX model to integers, and reports the accuracy lost."""

from pathlib import Path
from typing import Annotated, Literal

from rich import filesize
from typer import Exit, Option

from aioqnn._prepare.quantize import float_model, quantize_to
from aioqnn._prepare.target import make_target
from aioqnn._subprocess.messages.scheme import Scheme
from aioqnn._words import plural
from aioqnn.accuracy import AccuracyReport
from aioqnn.cli import running, terminal
from aioqnn.cli.check import checked, print_report
from aioqnn.cli.input_sets import batches_of_one, inputs_of, one_size_of, read_sets
from aioqnn.cli.output_files import check_destination
from aioqnn.cli.parameters import (
    HiddenInputOption,
    InputListOption,
    InputsArgument,
    JsonOption,
    Loading,
    ModelArgument,
    parse_dims,
    with_loading,
)
from aioqnn.cli.remedies import as_options
from aioqnn.cli.status import Status
from aioqnn.errors import InputError, QnnError

_MOST_CHECKED = 4  # calls, each of which can take the emulator many seconds


@with_loading(without=("pad", "verify", "no_rewrite", "performance"))
def quantize(
    model: ModelArgument,
    inputs: InputsArgument = None,
    more_inputs: HiddenInputOption = None,
    input_list: InputListOption = None,
    *,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.onnx", help="Where the QDQ model goes.")
    ],
    weights: Annotated[Literal[8, 16], Option(help="Bits in a weight.")] = 8,
    activations: Annotated[Literal[8, 16], Option(help="Bits in any other value.")] = 16,
    per_channel: Annotated[
        bool, Option("--per-channel", help="Give each channel of a convolution its own scale.")
    ] = False,
    no_verify: Annotated[
        bool, Option("--no-verify", help="Do not compare the result with the float model.")
    ] = False,
    loading: Loading,
    as_json: JsonOption = False,
) -> None:
    """Quantize a float ONNX model, and report its accuracy.

    The scales are calibrated on the INPUT files, which must be real inputs of the model.
    """
    files, dims = [*(inputs or ()), *(more_inputs or ())], parse_dims(loading.dim) or {}
    if several := [name for name, size in dims.items() if isinstance(size, list)]:
        raise InputError(
            f'a quantized model has one size, and --dim gives "{several[0]}" a list. '
            "Quantize it once for each size."
        )
    if weights > activations:
        raise InputError("16-bit weights need 16-bit activations. Leave out --activations 8.")

    async def work() -> tuple[int, AccuracyReport | None]:
        source, known = await float_model(model), {**await batches_of_one(model), **dims}
        wanted = await inputs_of(model, known)
        calls, read = read_sets(wanted, files, input_list)
        if not calls:
            needs = (f'"{name}" {one.dtype} {one.shape}' for name, one in wanted.items())
            raise InputError(
                "quantizing measures the model on real inputs. Give files or a folder of them, "
                f"as NAME=PATH: {', '.join(needs)}."
            )
        sizes = await one_size_of(model, known, calls)
        check_destination(output, "--output", (".onnx",), [model, *read])
        if not no_verify:
            await make_target(loading.backend, loading.soc, loading.compile_options())  # fail early
        with terminal.progress(f"Quantizing {model.name} on {plural(len(calls), 'input')}"):
            scheme = Scheme(weights, activations, per_channel)
            await quantize_to(output, source, sizes, calls, scheme)
        if not as_json:
            terminal.say(
                f"Wrote {output}: {weights}-bit weights and {activations}-bit activations, "
                f"{filesize.decimal(output.stat().st_size)}, "
                f"calibrated on {plural(len(calls), 'input')}."
            )
            if chosen := {name: size for name, size in sizes.items() if name not in dims}:
                terminal.say(f"It has the size of its inputs: {as_options('--dim', chosen)}")
        if no_verify:
            return len(calls), None
        some = calls[:: -(-len(calls) // _MOST_CHECKED)]
        try:
            return len(calls), await checked(output, some, loading, model)
        except QnnError:
            terminal.note("warning", f"{output} is written, but its check failed.")
            raise

    count, report = running.run(work())
    if as_json:
        facts = {"file": str(output), "size": output.stat().st_size, "inputs": count}
        facts |= {"weights": weights, "activations": activations}
        terminal.print_json({**facts, "accuracy": report and report.to_dict()})
    elif report:
        terminal.say()
        print_report(report)
    if report and not report.ok:
        raise Exit(Status.FINDING)
