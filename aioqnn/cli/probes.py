"""The live checks of ``aioqnn doctor``. Each runs in a process of its own."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

import aioqnn
from aioqnn._dispatch.core import ABORT, NO_SIGNAL, TIMEOUT
from aioqnn._qnn import discovery
from aioqnn.backend import engine_of

_LONG_ENOUGH = 0.2  # seconds: a call whose early end cannot be mistaken for noise
_LAYERS = 16
_REFUSED = "it is claimed, but refused; "


class Finding(NamedTuple):
    result: Literal["ok", "not offered", "failed"]
    detail: str


def libraries() -> dict[str, str]:
    """Map the name of each QNN backend that is installed to the path of its library.

    The search can load a library, so ``aioqnn doctor`` runs this in a child process.
    """
    found = {}
    for name in ("htp", "gpu", "cpu", "dsp", "hta"):
        with suppress(aioqnn.BackendNotFoundError):
            found[name] = discovery.find_library(name)
    return found


def in_backend(
    probe: Callable[[aioqnn.Backend], Awaitable[Any]], library: str, soc: str | None
) -> Any:
    """Open a backend on a new event loop, await ``probe(backend)``, and return its result.

    `library` is the backend's name, such as "htp", or its path. `soc` names the chip to compile
    for, or is None for the default. ``aioqnn doctor`` runs each of its checks so, in a child
    process.
    """

    async def main() -> Any:
        async with aioqnn.Backend(library, soc=soc, profile="off") as backend:
            return await probe(backend)

    return asyncio.run(main())


async def describe(backend: aioqnn.Backend) -> dict[str, Any]:
    about = dataclasses.asdict(backend.info)
    chip = engine_of(backend).driver.chip
    about |= {"architecture": chip and chip.architecture, "system_library": None}
    with suppress(aioqnn.BackendNotFoundError):
        about["system_library"] = discovery.find_system_library(beside=backend.info.path)
    return about | {"capabilities": dataclasses.asdict(backend.capabilities)}


class _Rotation:
    """The test model of ``aioqnn doctor``: a graph of MatMuls, with an input and its exact result.

    `graph` has `layers` MatMuls in a row. Each rotates the columns by one place, so the result is
    exact even in 8-bit integers. `x` is the input, and `expected` is the right output for it.
    """

    def __init__(self, graph: aioqnn.Graph, layers: int) -> None:
        self.graph = graph
        shape = graph.inputs["x"].shape
        self.x = np.random.default_rng(0).integers(0, 100, shape).astype(np.float32)
        self.expected = np.roll(self.x, layers, axis=1)

    @classmethod
    async def compose(cls, backend: aioqnn.Backend, size: int = 8, layers: int = 1) -> "_Rotation":
        # Not every NPU has floats, and a GPU has nothing else.
        floats = backend.info.name in ("cpu", "gpu")
        dtype = np.float32 if floats else np.uint8
        codes = None if floats else aioqnn.Quantization(1.0, 0)
        builder = (await backend.create_context(name="doctor")).builder("rotation")
        shift = np.roll(np.eye(size, dtype=dtype), 1, axis=1)
        weights = builder.constant("shift", shift, quantization=codes)
        last = builder.input("x", (size, size), dtype, quantization=codes)
        for layer in range(layers):
            declare, name = (
                (builder.tensor, f"t{layer}") if layer < layers - 1 else (builder.output, "y")
            )
            result = declare(name, (size, size), dtype, quantization=codes)
            builder.node("MatMul", [last, weights], result)
            last = result
        return cls(await builder.finalize(), layers)

    async def run(self, **options: Any) -> aioqnn.Outputs:
        outputs = await self.graph.execute(options.pop("x", self.x), **options)
        if not np.allclose(outputs["y"], self.expected, atol=0.5):
            raise aioqnn.ExecutionError("a MatMul gave a wrong result.")
        return outputs

    async def seconds(self) -> float:
        start = time.perf_counter()
        await self.run()
        return time.perf_counter() - start


async def execute(backend: aioqnn.Backend) -> Finding:
    # Where executeAsync is offered calls would take it, and this check is about the other way.
    engine_of(backend).driver.modes.forget((True, signal) for signal in (NO_SIGNAL, ABORT, TIMEOUT))
    model = await _Rotation.compose(backend)
    seconds = min([await model.seconds() for _ in range(5)])
    return Finding("ok", f"an 8x8 MatMul matches NumPy, in {seconds * 1000:.2f} ms")


async def execute_async(backend: aioqnn.Backend) -> Finding:
    instead = "aioqnn's own threads make the calls"
    if not backend.capabilities.execute_async:
        return Finding("not offered", instead)
    model = await _Rotation.compose(backend)
    await asyncio.gather(*(model.run() for _ in range(8)))
    if not backend.capabilities.execute_async:
        return Finding("not offered", _REFUSED + instead)
    return Finding("ok", "8 calls in flight all called back with the right result")


async def abort(backend: aioqnn.Backend) -> Finding:
    async def cancel_soon(model: _Rotation, seconds: float) -> None:
        token = aioqnn.CancelToken()
        asyncio.get_running_loop().call_later(seconds, token.cancel)
        await model.run(cancel=token)

    return await _stop_a_call(backend, "abort", cancel_soon)


async def timeout(backend: aioqnn.Backend) -> Finding:
    return await _stop_a_call(backend, "timeout", lambda model, after: model.run(timeout=after))


async def _stop_a_call(
    backend: aioqnn.Backend, capability: str, stop: Callable[[_Rotation, float], Awaitable[object]]
) -> Finding:
    """Check that an abort or a timeout ends a running call early on the device of `backend`.

    `capability` is "abort" or "timeout". ``stop(model, seconds)`` runs the test model, and stops it
    in that way after so many seconds. The caller always resumes at once, so this measures when the
    device stops. The finding is "ok" if a call that is stopped at a fifth of its usual time leaves
    the device within three quarters of that usual time, and "failed" if not. It is "not offered" if
    the backend lacks the capability, or claims it and then refuses it.
    """
    instead = "the caller resumes at once, and the device finishes the call"
    claimed = getattr(backend.capabilities, capability)
    # Only a call that runs to its end shows which ways of calling the backend refuses.
    await stop(await _Rotation.compose(backend), 60)
    if not getattr(backend.capabilities, capability):
        return Finding("not offered", _REFUSED + instead if claimed else instead)
    for size in (32, 64, 128, 256, 512, 1024, 2048, 4096):
        model = await _Rotation.compose(backend, size, _LAYERS)
        if (whole := min(await model.seconds(), await model.seconds())) >= _LONG_ENOUGH:
            break
    busy = backend.statistics().busy_time
    with suppress(aioqnn.AbortedError, aioqnn.TimedOutError):
        await stop(model, whole / 5)
    while backend.statistics().running:
        await asyncio.sleep(0.001)
    taken = backend.statistics().busy_time - busy
    await model.run()  # the graph must have survived
    story = (
        f"a call of {whole * 1000:.0f} ms, stopped at {whole * 200:.0f} ms, "
        f"left the device at {taken * 1000:.0f} ms"
    )
    return Finding("ok" if taken < whole * 0.75 else "failed", story)


async def profiling(backend: aioqnn.Backend) -> Finding:
    if not backend.capabilities.profiling:
        return Finding("not offered", "spans end at the call, and hold no ops")
    profile = (await (await _Rotation.compose(backend)).run(profile="detailed")).profile
    if profile is None or not profile.ops:
        return Finding("not offered", "the backend reported no ops at the detailed level")
    how = "cycles" if any(op.cycles for op in profile.ops) else "times"
    return Finding("ok", f"{len(profile.ops)} ops came back, with {how}")


async def shared_memory(backend: aioqnn.Backend) -> Finding:
    model = await _Rotation.compose(backend)
    info = model.graph.inputs["x"]
    x, y = [await backend.shared_array(info.shape, info.storage_dtype) for _ in range(2)]
    x[...] = model.x  # with a scale of 1, the codes are the values
    await model.run(x=x, out=y, raw=True)
    if not (x.shared and y.shared):
        return Finding("not offered", "ordinary memory stands in, and gave the right result")
    return Finding("ok", "a call read and wrote FastRPC memory in place")


CHECKS = {
    "execute": execute,
    "executeAsync": execute_async,
    "abort": abort,
    "timeout": timeout,
    "profiling": profiling,
    "shared memory": shared_memory,
}
