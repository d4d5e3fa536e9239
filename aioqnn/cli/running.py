"""Running a command's coroutine, and opening the model that it names."""

import asyncio
import signal
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import aioqnn
from aioqnn._tasks import threads
from aioqnn._words import printable
from aioqnn.cli import terminal
from aioqnn.cli.input_files import Arrays, given_or_sample
from aioqnn.cli.input_sets import check_all_sized
from aioqnn.cli.parameters import Loading
from aioqnn.cli.status import Status
from aioqnn.graph import inputs_as_given, use_made_up_inputs

T = TypeVar("T")

# Long enough to end a compile's child and delete its files, but not to wait for a slow model.
_CLEAN_UP_SECONDS = 0.5
_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run the coroutine `work` on a new event loop, and return its result.

    Ctrl-C or SIGTERM cancels it and ends the process. It gets half a second to clean up, so that a
    busy device or a blocked file cannot hold up the exit.
    """
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = loop.create_task(work)

        status = Status.INTERRUPTED
        handlers = {
            one: its for one, its in _DEFAULT_HANDLERS.items() if signal.getsignal(one) is its
        }
        if threading.current_thread() is not threading.main_thread():
            handlers = {}

        def interrupt(number: int, _: object) -> None:
            nonlocal status
            status = Status.TERMINATED if number == signal.SIGTERM else Status.INTERRUPTED
            for one in handlers:
                signal.signal(one, signal.SIG_IGN)
            try:
                threading.Timer(_CLEAN_UP_SECONDS, terminal.leave_now, [status]).start()
            except RuntimeError:  # no thread is left to end a clean-up that hangs
                terminal.leave_now(status)
            loop.call_soon_threadsafe(task.cancel)

        for one in handlers:
            signal.signal(one, interrupt)
        try:
            return loop.run_until_complete(task)
        except asyncio.CancelledError:
            # A cancelled compile's thread deletes its files after the task has ended.
            while threads.any_busy():
                time.sleep(0.005)
            terminal.leave_now(status)
        finally:
            for one, handler in handlers.items():
                signal.signal(one, handler)


@asynccontextmanager
async def open_backend(
    loading: Loading, *, measuring: bool = False, **backend_options: Any
) -> AsyncIterator[aioqnn.Backend]:
    """Open for the block the backend that the command's options in `loading` name.

    It is put in the performance mode that they name. If they name none and the command is
    `measuring` speed, the NPU is put in "burst", its fastest mode, which Qualcomm's published
    figures use. `backend_options` are passed to `Backend`.
    """
    async with aioqnn.Backend(loading.backend, soc=loading.soc, **backend_options) as backend:
        if loading.performance is not None:
            await backend.device.set_performance(loading.performance)
        elif measuring and backend.info.name == "htp":
            try:
                await backend.device.set_performance("burst")
            except aioqnn.QnnError as error:
                terminal.note("warning", f"the NPU stays at the system's clocks: {error}")
        yield backend


def performance_of(backend: aioqnn.Backend) -> str | None:
    """The performance mode in force, or None for a backend that has no modes."""
    return backend.device.performance_mode if backend.info.name == "htp" else None


def say_performance(mode: str | None) -> None:
    if mode is not None:
        terminal.say(f"Measured in the performance mode {mode}. --performance chooses another.")


@asynccontextmanager
async def open_model(
    model: Path, loading: Loading, graph: str | None, **backend_options: Any
) -> AsyncIterator[tuple[aioqnn.Backend, aioqnn.Graph]]:
    """Open a backend and load `model` on it, with a spinner. Yields the backend and the graph.

    `loading` holds the command's options, such as --backend and --dim. `graph` names one of the
    model's graphs, and may be None if it has only one. `backend_options` are passed to
    `open_backend`.
    """
    arguments = loading.arguments()
    async with open_backend(loading, **backend_options) as opened:
        with terminal.progress(f"Loading {model.name}"):
            context = await opened.load(model, progress=terminal.tell_step, **arguments)
        yield opened, chosen_graph(context, model, graph)


def has_open_axes(graph: aioqnn.Graph) -> bool:
    return any(None in info.shape for info in graph.inputs.values())


async def compile_for(graph: aioqnn.Graph, arrays: Arrays, *, raw: bool = False) -> None:
    """Get a graph with open dimensions compiled for the shapes of `arrays`, and wait for that.

    It does so by executing `graph` on them. `raw` says that they are in the types that the device
    stores, such as quantized integers. Later calls of those shapes then run on the backend rather
    than on the CPU.
    """
    with terminal.progress("Compiling for these inputs"):
        for _ in range(2):  # a shape that cannot be padded may be compiled only once it recurs
            outputs = await graph.execute(arrays, raw=raw)
            if any(part.backend != "onnxruntime" for part in outputs.parts):
                break
        await graph.ready()


async def inputs_to_measure(
    graph: aioqnn.Graph, model: Path, loading: Loading, files: Sequence[str] | None
) -> Arrays:
    """Return the inputs on which to time `graph`: those in `files`, or samples if there are none.

    The graph is first compiled for their shapes if need be, and its calls are no longer compared
    with the CPU's. `model` is its path and `loading` the command's options, which must size every
    open dimension when there are no files.
    """
    if has_open_axes(graph) and not files:
        await check_all_sized(model, loading.arguments()["dims"])
    arrays = given_or_sample(graph.inputs, files, inputs_as_given(graph))
    if has_open_axes(graph):
        await compile_for(graph, arrays)
    use_made_up_inputs(graph)
    return arrays


def chosen_graph(context: aioqnn.Context, model: Path, graph: str | None) -> aioqnn.Graph:
    if graph is None and len(context.graphs) > 1:
        raise aioqnn.InputError(
            f"{model.name} holds several graphs. "
            f"Choose one with --graph: {', '.join(map(printable, context.graphs))}"
        )
    return context.graph(graph)
