"""``aioqnn run``: runs a model on inputs from files, and prints or saves its outputs."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

import aioqnn
from aioqnn._model.arrays import Array
from aioqnn._words import quoted
from aioqnn.cli import running, terminal
from aioqnn.cli.input_files import parse_argument, read_inputs
from aioqnn.cli.input_lists import InputLine, InputList, read_input_list
from aioqnn.cli.output_files import npz_keys, open_writer
from aioqnn.cli.parameters import (
    GraphOption,
    HiddenInputOption,
    InputListOption,
    JsonOption,
    Loading,
    ModelArgument,
    with_loading,
)
from aioqnn.cli.telemetry import exporting
from aioqnn.errors import InputError
from aioqnn.graph import inputs_as_given

Summary = dict[str, dict[str, Any]]  # of one call, by output name


@with_loading()
def run(
    model: ModelArgument,
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="INPUT", help="A .npy, .npz or raw file, as PATH or NAME=PATH."),
    ] = None,
    more_inputs: HiddenInputOption = None,
    input_list: InputListOption = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A .npy or .npz file, or a folder for qnn-net-run's layout."),
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Use the device's own types: do not quantize or dequantize.")
    ] = False,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Give up on a call after this long.")
    ] = None,
    *,
    loading: Loading,
    graph: GraphOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a model on inputs from files.

    The outputs are printed, or written to --output. The INPUT files make one call, and --input-list
    makes a call for each of its lines.
    """
    inputs = [*(inputs or ()), *(more_inputs or ())]
    if inputs and input_list:
        raise InputError("give input files or --input-list, not both.")

    async def work() -> list[Summary]:
        async with running.open_model(model, loading, graph) as (_, loaded):
            calls, names = _plan(loaded, inputs, input_list)
            writing = open_writer(output, names, len(calls), raw) if output else nullcontext()
            summaries = []
            with writing as write, terminal.progress("Running", len(calls)) as step:
                for index, call in enumerate(calls):
                    try:
                        arrays = read_inputs(inputs_as_given(loaded), call.sources, raw=raw)
                        if not index and running.has_open_axes(loaded):
                            await running.compile_for(loaded, arrays, raw=raw)
                        results = await loaded.execute(arrays, raw=raw, timeout=timeout)
                    except InputError as error:
                        where = f"{input_list}, line {call.line}: " if input_list else ""
                        raise InputError(f"{where}{error}") from error
                    wanted = {name: results[name] for name in names}
                    summaries.append(_summarise(wanted, write(index, wanted) if write else {}))
                    if index + 1 < len(calls) and running.has_open_axes(loaded):
                        await loaded.ready()  # a shape that has recurred is being compiled
                    step()
            return summaries

    with exporting():
        summaries = running.run(work())
        if as_json:
            _print_json(summaries)
        else:
            _print_text(summaries)


def _plan(graph: aioqnn.Graph, arguments: list[str], input_list: Path | None) -> InputList:
    """Work out the input files of each call that ``aioqnn run`` makes, and the outputs to keep.

    `input_list` is a text file with a line for each call, which may also choose among the outputs
    of `graph`. Without one, `arguments` name the files of a single call, as ``[NAME=]PATH``. All
    outputs are kept by default. With neither, this raises InputError.
    """
    if input_list:
        calls, names = read_input_list(input_list, graph.inputs)
    elif arguments:
        files = [parse_argument(graph.inputs, each) for each in arguments]
        calls, names = [InputLine(0, files)], []
    else:
        needs = (f'"{name}" {info.dtype} {info.shape}' for name, info in graph.inputs.items())
        raise InputError(f"give a file for each input, as NAME=PATH: {', '.join(needs)}.")
    if unknown := [name for name in names if name not in graph.outputs]:
        raise InputError(
            f"{input_list} asks for the output {quoted(unknown)}, "
            f"and the model has {quoted(graph.outputs)}."
        )
    return InputList(calls, list(dict.fromkeys(names or graph.outputs)))


def _summarise(outputs: Mapping[str, Array], files: Mapping[str, Path]) -> Summary:
    """Describe each of one call's `outputs` for printing: its shape, dtype, and file or values.

    `files` says which file each output was written to. If it is empty, nothing was written, and the
    values are kept in place of a file's name. So written arrays do not stay in memory.
    """
    summary: Summary = {
        name: {"shape": array.shape, "dtype": str(array.dtype)}
        | ({"file": str(files[name])} if files else {"values": array})
        for name, array in outputs.items()
    }
    for name, key in npz_keys(files).items():
        if key != name and files[name].suffix.lower() == ".npz":
            summary[name]["key"] = key
    return summary


def _print_json(summaries: list[Summary]) -> None:
    for entry in (entry for summary in summaries for entry in summary.values()):
        if "values" in entry:
            # JSON has no NaN or infinity, and a masked value is listed as None.
            entry["values"] = np.ma.masked_invalid(entry["values"]).tolist()
    terminal.print_json({"results": summaries})


def _print_text(summaries: list[Summary]) -> None:
    for index, summary in enumerate(summaries):
        for name, entry in summary.items():
            call = f"Result_{index} " if len(summaries) > 1 else ""
            heading = f"{call}{name}: {entry['dtype']} {entry['shape']}"
            if "file" in entry:
                renamed = f', as "{entry["key"]}"' if "key" in entry else ""
                terminal.say(f"{heading} -> {entry['file']}{renamed}")
            else:
                terminal.say(heading, "bold")
                values = np.array2string(entry["values"], 100, precision=5, threshold=100)
                terminal.say_lines(values)
