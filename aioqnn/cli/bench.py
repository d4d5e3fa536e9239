"""``aioqnn bench``: latency and throughput as more calls are kept in flight."""

import asyncio
import functools
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

import numpy as np
from typer import Option

from aioqnn.cli import running, terminal
from aioqnn.cli.parameters import (
    GraphOption,
    InputOption,
    JsonOption,
    Loading,
    ModelArgument,
    with_loading,
)
from aioqnn.cli.telemetry import exporting
from aioqnn.errors import InputError

MAX_CONCURRENCY = 10_000
_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


@with_loading()
def bench(
    model: ModelArgument,
    concurrency: Annotated[
        list[str] | None,
        Option(
            "--concurrency",
            "-c",
            metavar="N,...",
            help="Calls to keep in flight, in turn.  [default: 1,2,8]",
        ),
    ] = None,
    seconds: Annotated[float, Option(min=0, help="How long to measure each concurrency.")] = 2,
    calls: Annotated[
        int | None, Option(min=1, help="Make this many calls for each, in place of --seconds.")
    ] = None,
    warmup: Annotated[int, Option(min=0, help="Calls to make before measuring.")] = 3,
    baseline: Annotated[
        Literal["cpu"] | None, Option(help="Also measure ONNX Runtime's CPU, to compare with.")
    ] = None,
    inputs: InputOption = None,
    *,
    loading: Loading,
    graph: GraphOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a model's latency and throughput.

    It is measured once for each value of --concurrency, the number of calls kept in flight.
    """
    levels = _parse_levels(concurrency or ["1,2,8"])

    cpu = None
    if baseline:
        from aioqnn.cli.baseline import CpuBaseline

        with terminal.progress(f"Loading {model.name} for the CPU"):
            cpu = CpuBaseline(model, loading.arguments()["dims"])

    async def measure(doing: str, call: Callable[[], Awaitable[object]]) -> list[dict[str, Any]]:
        results = []
        with terminal.progress(doing, len(levels)) as step:
            for _ in range(warmup):
                await call()
            for level in levels:
                results.append(await _measure(call, level, seconds, calls))
                step()
        return results

    async def work() -> dict[str, Any]:
        async with running.open_model(model, loading, graph, measuring=True) as (opened, loaded):
            arrays = await running.inputs_to_measure(loaded, model, loading, inputs)
            results = await measure("Measuring", lambda: loaded.execute(arrays))
            report = {
                "backend": opened.info.name,
                "emulated": opened.info.emulated,
                "performance": running.performance_of(opened),
            }
        if cpu is None:
            return {**report, "results": results}
        typed = {
            name: np.asarray(array, loaded.inputs[name].dtype) for name, array in arrays.items()
        }
        on_cpu = functools.partial(asyncio.to_thread, await asyncio.to_thread(cpu.on, typed))
        theirs = {"backend": "onnxruntime", "results": await measure("Measuring the CPU", on_cpu)}
        return {**report, "results": results, "baseline": theirs}

    with exporting():
        report = running.run(work())
        if as_json:
            terminal.print_json(report)
        else:
            _print_text(report)


def _parse_levels(settings: list[str]) -> list[int]:
    words = [word.strip() for setting in settings for word in setting.split(",")]
    for word in words:
        if not (word.isdecimal() and len(word) < 10 and 0 < int(word) <= MAX_CONCURRENCY):
            raise InputError(f'--concurrency needs numbers from 1 to {MAX_CONCURRENCY}: "{word}".')
    return [int(word) for word in words]


async def _measure(
    call: Callable[[], Awaitable[object]], concurrency: int, seconds: float, calls: int | None
) -> dict[str, Any]:
    """Await `call` repeatedly from `concurrency` tasks, and return the rate and latencies for JSON.

    It makes `calls` calls in all, or if that is None, goes on for `seconds`. Either way, each task
    makes at least one call. It starts the next as soon as it has a result, so latency includes
    queueing. The latencies are the p50, p90, p99 and maximum over all the calls, in seconds.
    """
    latencies = []
    # Counts the calls, of which every caller makes at least one.
    tickets = itertools.count(concurrency)
    start = time.perf_counter()

    async def caller() -> None:
        while True:
            before = time.perf_counter()
            await call()
            after = time.perf_counter()
            latencies.append(after - before)
            if (next(tickets) >= calls) if calls else (after - start >= seconds):
                return

    async with asyncio.TaskGroup() as callers:
        for _ in range(concurrency):
            callers.create_task(caller())
    elapsed = time.perf_counter() - start
    percentiles = np.percentile(latencies, list(_PERCENTILES.values())).tolist()
    return {
        "concurrency": concurrency,
        "calls": len(latencies),
        "calls_per_second": len(latencies) / elapsed,
        "latency_seconds": dict(zip(_PERCENTILES, percentiles, strict=True)),
    }


def _print_text(report: dict[str, Any]) -> None:
    def cells(result: dict[str, Any]) -> list[object]:
        latencies = (f"{each * 1000:.3f}" for each in result["latency_seconds"].values())
        rate = f"{result['calls_per_second']:.1f}"
        return [result["concurrency"], result["calls"], rate, *latencies]

    header = [">concurrency", ">calls", ">calls/s", *(f">{name} ms" for name in _PERCENTILES)]
    rows = [cells(result) for result in report["results"]]
    if "baseline" in report:
        header, rows = ["on", *header, ">x CPU's calls/s"], []
        for ours, theirs in zip(report["results"], report["baseline"]["results"], strict=True):
            ratio = ours["calls_per_second"] / theirs["calls_per_second"]
            rows.append([report["backend"], *cells(ours), f"{ratio:.3g}"])
            rows.append(["ONNX Runtime CPU", *cells(theirs), "1"])
    terminal.print_table(header, rows)
    running.say_performance(report["performance"])
    if report["emulated"]:
        terminal.say("These are the emulator's times, not an NPU's.", "yellow")
