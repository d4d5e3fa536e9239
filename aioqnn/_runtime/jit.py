"""What a plain ONNX model needs after its load: a CPU session, a history, and more compiles."""

import hashlib
import logging
import warnings
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import anyio

from .._dispatch.call import Call
from .._model.arrays import Tensors
from .._model.history import History
from .._model.host_work import log_host_work
from .._model.model import Model
from .._model.parts import HostPart, SplitModel
from .._model.report import AccuracyReport
from .._prepare.compile import MEDIUM_SIZES, CompileInput
from .._prepare.original import Original
from .._prepare.policy import announce
from .._prepare.progress import Progress, following
from .._subprocess.limit import Later, in_turn
from .._subprocess.messages.spec import RAN_ON_CPU
from .._tasks.workers import offload, spawn
from .._telemetry.operations import Operation
from ..errors import AccuracyWarning, ClosedError, ModelError
from . import machine
from .background import Background, Task
from .cpu_copy import AFTER_ANSWERING, AFTER_COMPARING, CpuCopy, UnusableError
from .engine import Engine
from .native_model import NativeModel
from .operations import freeing_on_failure, load_context
from .placing import Placed, PlacedGraph, PlacedParts, place

OneSize: TypeAlias = PlacedGraph | PlacedParts

_logger = logging.getLogger("aioqnn")


class Jit:
    """The state that the runners of one plain ONNX model share, and its background compiles.

    It holds the `original` model, its session on the CPU and the `history` of its real calls, and
    compiles and loads sizes as they are needed. `owner` holds all that is loaded for the model, and
    `progress` is the user's function that is told of each step of a compile. Use it on the event
    loop of `engine`.
    """

    def __init__(
        self,
        engine: Engine,
        owner: NativeModel,
        original: Original,
        history: History,
        progress: Progress | None,
    ) -> None:
        """Set up the state of the model `original`, with the `history` of its calls from the cache.

        `owner` holds all that is loaded for the model on `engine`, and frees it on closing.
        `progress` is the user's function that is told of each step of a compile. The model's
        session on the CPU is added to `owner`, but is not opened yet.
        """
        self.engine, self.owner, self.original, self.history = engine, owner, original, history
        self.name, self.policy, self._progress = owner.name, original.options.policy, progress
        self.is_checked = self.policy.check != "never"
        #: Whether calls are compared with the CPU, and their inputs given to the compiler's check.
        self.checks_calls = self.is_checked
        #: The report of the latest compile.
        self.accuracy: AccuracyReport | None = None
        self.background = Background(engine, owner)
        self.cpu = CpuCopy(
            engine, self.background, owner.name, original.on_host(), original.held_weights
        )
        if cause := no_room_for_cpu_copy(original.onnx):  # so a new shape waits for its compile
            self.cpu.unusable = UnusableError(cause)
        engine.add_host(owner, self.cpu)
        #: The running comparison. Calls with inputs in an unchecked range wait for it, since it may
        #: cover their range too.
        self.comparison: Task[Any] | None = None
        self.is_first_call = True
        self._last_failure: Task[None] | None = None
        self._compiling, self._saving = anyio.Lock(), anyio.Lock()
        self._has_logged_host_work = self._has_loaded = self._has_gone_unchecked = False
        self._compiles_left = 0

    async def start_on_cpu(self, call: Call) -> None:
        """Open the model in ONNX Runtime during its load (`call`), if the CPU will answer at first.

        It will if fallback is allowed and no earlier run has recorded a size. A model that ONNX
        Runtime cannot run is then found out at the load, and not at its first call. That gives a
        warning that its calls go unchecked, or `ModelError` if the user required a check.
        """
        if self.policy.uses_host and not self.history.sizes:
            try:
                await self.cpu.ensure_open(call)
            except UnusableError as why:
                self.go_unchecked(why)
            self.cpu.keep_for(AFTER_ANSWERING)

    @contextmanager
    def opening_early(self) -> Iterator[Progress | None]:
        """Open the model on the CPU while the block compiles it, to be ready for the first call.

        It yields a callback for the compiler's progress. The callback starts the opening once the
        child process has run the model on the CPU, where a crash does no harm. It yields None
        instead if checks are off, the user gave inputs to check on, the history has real calls
        already, or the model's size is outside 1 to 256 MB.
        """
        cpu, has_started = self.cpu, False

        def listen(step: str) -> None:
            nonlocal has_started
            if step == RAN_ON_CPU and not has_started:
                has_started = True
                cpu.start_opening()

        is_first = not self.history.calls and isinstance(self.original.options.verify, bool | None)
        is_worth_it = self.is_checked and is_first and self.original.onnx.size in MEDIUM_SIZES
        with cpu.in_use():
            yield listen if is_worth_it else None
        if has_started:
            cpu.keep_for(AFTER_COMPARING)

    async def ready(self, call: Call) -> None:
        """Wait until no compile or comparison is pending, and raise if the last compile failed.

        `call` has the timeout and the cancel token for the wait.
        """
        await self.background.wait(call)
        if self._last_failure is not None:
            await self._last_failure.result(call)

    def start_compile(self, work: Callable[[Call, Operation], Awaitable[None]]) -> Task[None]:
        """Run `work`, an async function that compiles a size, after the model's earlier compiles.

        Returns its background task at once. `work` is given a `Call` through which it can be
        cancelled, and an `Operation` that records its span. If it fails, `ready` raises its error
        until a later compile succeeds.
        """

        async def in_order(call: Call, record: Operation) -> None:
            async with self._compiling:
                try:
                    await work(call, record)
                except Exception as error:
                    self._last_failure = task
                    if self.policy.uses_host and not isinstance(error, ClosedError):
                        self._note_compile_ended()
                        message = "A compile of %s failed, so the CPU answers those calls: %s"
                        _logger.warning(message, self.name, str(error))
                    raise
            self._last_failure = None
            self._note_compile_ended()
            self.cpu.keep_for(AFTER_COMPARING, at_most=True)

        task = self.background.start("compile", in_order)
        self._compiles_left += 1
        return task

    def _note_compile_ended(self) -> None:
        self._compiles_left -= 1
        self.cpu.awaits_first_compile &= self._compiles_left > 0

    def note_answered_on_cpu(self) -> None:
        """Record that the CPU has answered a call, because no compiled size fitted it.

        If the model is closed before its first compile ends, the user is then warned.
        """
        is_waiting = self._compiles_left > 0 and not self._has_loaded
        self.cpu.awaits_first_compile = is_waiting and self.original.dims.is_open

    async def find(self, dims: Mapping[str, int]) -> Model | SplitModel | None:
        """Look in the cache for the model compiled with its open dimensions fixed to `dims`.

        Returns None if it is not there, or still needs its accuracy check. Nothing is compiled. A
        fault in the cached accuracy report raises `ModelError`.
        """
        options = self.original.options._replace(verify=None if self.is_checked else False)
        found = await offload(self.original.compiled, dims, options)
        return None if isinstance(found, Later) else self._accepted(found)

    async def compile(
        self,
        record: Operation,
        dims: Mapping[str, int],
        inputs: Tensors | None,
        *,
        rebuild: bool = False,
    ) -> Model | SplitModel:
        """Compile the model with its open dimensions fixed to `dims`, and return it ready to load.

        Unless checks are off, it is checked against the CPU on `inputs`, or on samples if that is
        None. The cache is used unless `rebuild` is true. `record`, the compile's span, gets the
        timings and whether the cache was hit.
        """
        verify = (inputs or None) if self.is_checked else False
        async with following(self._progress) as path:
            options = self.original.options._replace(verify=verify, progress=path)
            model = await in_turn(await offload(self.original.compiled, dims, options, rebuild))
        record.cache, record.stages = model.cache, model.stages
        return self._accepted(model)

    def _accepted(self, model: Model | SplitModel) -> Model | SplitModel:
        """Return a compiled `model` once its accuracy report has been read and kept.

        A fault in the report raises `ModelError`. So does a check that could not run, if the user
        required one. Otherwise such a check warns, once for the model.
        """
        self.accuracy = announce(
            model.accuracy, self.policy, warns=not self._has_warned_unchecked()
        )
        return model

    def say(self, doing: str) -> None:
        """Pass the line `doing` to the user's `progress` function, if there is one."""
        if self._progress is not None:
            self._progress(doing)

    async def load(self, call: Call, record: Operation, model: Model | SplitModel) -> OneSize:
        """Load `model`, one compiled size, on the device, and return its loaded graph or parts.

        `call` has the load's deadline and cancel token, and `record` records its span. The size is
        freed when the whole model closes, or sooner by `unload`.
        """
        engine, owner = self.engine, self.owner
        if not self._has_logged_host_work:
            self._has_logged_host_work = log_host_work(model, self.name)
        own = NativeModel(owner.name, owner.priority)
        async with freeing_on_failure(engine, own):
            placed: list[Placed] = await place(
                engine,
                own,
                model,
                self.original.target.settings,
                lambda context: load_context(engine, call, record, own, 0, context),
            )
            # The size is added before the check below, so that a close on another thread either
            # frees it or is noticed.
            owner.contexts = [*owner.contexts, *own.contexts]
            owner.hosts = [*owner.hosts, *own.hosts]
            if owner.closed:
                owner.check()
        owner.is_one_binary = False
        self._has_loaded, self.cpu.awaits_first_compile = True, False
        assert isinstance(placed[0], PlacedGraph | PlacedParts)
        return placed[0]

    def unload(self, placed: OneSize) -> None:
        """Free the loaded size `placed` in the background. No call may be using it."""
        owner, own = self.owner, NativeModel(self.owner.name, self.owner.priority)
        parts = [placed.native] if isinstance(placed, PlacedGraph) else placed.parts
        contexts = [part.context for part in parts if hasattr(part, "context")]
        own.contexts = [one for one in owner.contexts if one in contexts]
        own.hosts = [one for one in owner.hosts if one in parts]
        owner.contexts = [one for one in owner.contexts if one not in contexts]
        owner.hosts = [one for one in owner.hosts if one not in parts]
        if not self.engine.closed:
            spawn(self.engine.free, own)

    async def save_history(self) -> None:
        async with self._saving:
            await offload(self.original.write_history, self.history.to_bytes())

    def _has_warned_unchecked(self) -> bool:
        return self._has_gone_unchecked or not (self.accuracy is None or self.accuracy.checked)

    def go_unchecked(self, why: UnusableError) -> None:
        """Stop comparing calls with the CPU, which cannot run the model for the reason `why`.

        It warns once, or raises `ModelError` if the user required a check. If checks are on and the
        cause is that the model's file has been lost since the load, it raises `why`.
        """
        if self.cpu.is_lost and self.is_checked:
            raise why
        unchecked = f"The calls of {self.name} cannot be compared with the CPU. {why.args[0]}"
        if self.policy.check == "required":
            raise ModelError(f"{unchecked}\nTo run it without a check, load it with verify=False.")
        was_checking, self.checks_calls = self.checks_calls, False
        if was_checking and not self._has_warned_unchecked():
            self._has_gone_unchecked = True
            message = f"{unchecked}\nTo accept that, pass verify=False."
            warnings.warn(message, AccuracyWarning, stacklevel=1)


def placement_of(model: object) -> str:
    """A short hash of the names of the nodes that a compiled `model` runs on the host.

    Two compiles have the same hash if they leave the same nodes there. A model that is not split
    into parts counts as leaving none.
    """
    parts: Iterable[object] = model.parts if isinstance(model, SplitModel) else ()
    nodes = sorted(name for part in parts if isinstance(part, HostPart) for name in part.nodes)
    return hashlib.sha256(repr(nodes).encode()).hexdigest()[:16]


def no_room_for_cpu_copy(onnx: CompileInput) -> str | None:
    """Check that the machine has the memory to hold the model `onnx` on both the NPU and the CPU.

    Returns None if it has, and otherwise a sentence for the user that says how much is needed. That
    is three times the model's size: the backend holds the weights once, and ONNX Runtime twice
    while it opens the model. It is compared with the total memory of the machine or its container,
    and not with what is free.
    """
    if (needed := 3 * onnx.size) <= (total := machine.total_memory()):
        return None
    return (
        f"{onnx.source.label} needs about {needed / 1e9:.1f} GB with the copy on the CPU that its "
        f"calls are checked against, and there are {total / 1e9:.1f} GB."
    )
