"""The steps of `Backend.load`, from a model's source to its graphs on the device."""

import functools
import warnings
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from .._dispatch.call import Call
from .._dispatch.tokens import Token
from .._model.host_work import log_host_work
from .._model.model import Target
from .._model.options import ModelOptions
from .._model.report import AccuracyReport
from .._model.sizes import Dims, SizedModel
from .._model.source import ModelSource, name_of
from .._prepare.choice import prepare_any
from .._prepare.load import Found, identify
from .._prepare.policy import announce
from .._prepare.progress import Progress, following
from .._tasks.workers import offload
from ..errors import ModelError
from ..options._settings import Settings
from .choices import Priority, priority_of
from .engine import Engine
from .native_model import NativeModel
from .operations import freeing_on_failure, load_context, may_need_rebuilding, operation
from .placing import Placed, place

if TYPE_CHECKING:
    from .._model.history import History
    from .._prepare.original import Original
    from ..options import OpPackage
    from .jit import Jit

R = TypeVar("R")


class Loaded(NamedTuple, Generic[R]):
    """What a load gives: the `model` that owns all that was loaded, and its `graphs` on the device.

    `accuracy` is the report of the check against the CPU, if there is one. For a plain ONNX model
    that is kept for the CPU, `onnx` has the state that its runners share, and its graph's runner.
    `graphs` is empty if the user's ``dims`` leaves a dimension without a size, since nothing is
    compiled yet.
    """

    model: NativeModel
    graphs: list[Placed]
    accuracy: AccuracyReport | None
    onnx: "tuple[Jit, R] | None" = None


async def load(
    engine: Engine,
    source: ModelSource,
    *,
    name: str | None,
    priority: Priority,
    dims: Dims | None,
    pad: Mapping[str, object] | None,
    model_options: ModelOptions,
    sha256: str | None,
    options: object,
    op_packages: tuple["OpPackage", ...],
    level: int,
    progress: Progress | None,
    timeout: float | None,
    cancel: Token | None,
    make_runner: "Callable[[Jit, Placed | None, Call], Awaitable[R]]",
) -> Loaded[R]:
    """Identify the model in `source`, compile it if need be, and put it on the device of `engine`.

    The result has the loaded model, its graphs and its accuracy report. `name` is what to call the
    model, by default after its file, and `priority` is that of its calls. `dims` gives a size or a
    list of sizes to its open dimensions, and `pad` has the value to pad each input with. `sha256`
    is the digest that the file must have, if any.

    `model_options` holds the user's `fallback`, `verify` and `rewrite`. `options` holds the
    backend's settings for this model, and `op_packages` are libraries of custom ops. `level` says
    how closely to profile the load, with 0 for not at all. `progress` is told of each step of a
    compile. The load stops after `timeout` seconds, or when `cancel` fires. A cached model that the
    device refuses is compiled again once.

    A plain ONNX model is also kept for the CPU and for later compiles, unless checks are off and it
    has no open dimension. `make_runner` is called only for a model that is kept, and builds its
    runner. That gets the model's shared state, the graph that was placed (None if `dims` leaves a
    dimension without a size, so that nothing is compiled yet), and the load's `Call`.
    """
    priority_of(priority)
    driver = engine.driver
    settings = Settings.resolve(driver.library.name, options, driver.settings)
    name = name_of(source) if name is None else str(name)
    with operation(engine, "load", name, timeout, cancel) as (call, record):
        target = await target_of(engine, settings, op_packages)
        found = await offload(identify, source, target, sha256, model_options)
        kept = None
        if found.plain_onnx:
            kept = await offload(_to_keep, found, target, name, dims, pad, model_options)
        was_cached = False

        def new_jit(owner: NativeModel) -> "Jit":
            from .jit import Jit  # `_to_keep` has imported it

            assert kept
            return Jit(engine, owner, *kept, progress)

        async def leave_open() -> Loaded[R]:
            owner = NativeModel(name, priority)
            owner.is_one_binary = False
            async with freeing_on_failure(engine, owner):
                await (jit := new_jit(owner)).start_on_cpu(call)
                return Loaded(owner, [], None, (jit, await make_runner(jit, None, call)))

        async def attempt(*, rebuild: bool) -> Loaded[R]:
            owner = NativeModel(name, priority)
            async with freeing_on_failure(engine, owner):
                jit = new_jit(owner) if kept else None
                with jit.opening_early() if jit else nullcontext() as listener:
                    placed, accuracy = await prepare_and_place(owner, listener, rebuild)
                if not jit:
                    return Loaded(owner, placed, accuracy)
                jit.accuracy = accuracy
                return Loaded(
                    owner, placed, accuracy, (jit, await make_runner(jit, placed[0], call))
                )

        async def prepare_and_place(
            owner: NativeModel, listener: Progress | None, rebuild: bool
        ) -> tuple[list[Placed], AccuracyReport | None]:
            nonlocal was_cached
            async with following(progress, listener) as path:
                model = await prepare_any(
                    found,
                    target,
                    name=name,
                    dims=dims,
                    pad=pad,
                    options=model_options._replace(progress=path),
                    rebuild=rebuild,
                )
            if came_compiled := model.cache is None:
                settings.check_for_binary(driver.settings, name)
            record.cache, record.stages = model.cache, model.stages
            accuracy = announce(model.accuracy, model_options.policy, came_compiled=came_compiled)
            log_host_work(model, name)
            was_cached = model.cache == "hit" or (
                isinstance(model, SizedModel)
                and any(one.cache == "hit" for one in model.models.values())
            )
            load_one = functools.partial(load_context, engine, call, record, owner, level)
            try:
                return await place(engine, owner, model, settings, load_one), accuracy
            finally:
                del model  # or a traceback would keep its file open

        try:
            is_open = kept and kept[0].dims.is_open
            loaded = await (leave_open() if is_open else attempt(rebuild=False))
        except ModelError as error:
            if not (was_cached and may_need_rebuilding(error)):
                raise
            loaded = await attempt(rebuild=True)
    loaded.model.profile = record.profile() if level else None
    return loaded


def _to_keep(
    found: Found,
    target: Target,
    name: str,
    dims: Dims | None,
    pad: Mapping[str, object] | None,
    options: ModelOptions,
) -> "tuple[Original, History] | None":
    """Return what a plain ONNX model needs after its load: its original, and its history of calls.

    Returns None if the model is not checked and has only one shape, since it then needs neither. It
    raises `ModelError` if checks are on and the machine lacks the memory for a copy on the CPU.

    `found` is the model, and gets its digest set. `target` is what to compile for, and `name` names
    the model in errors. `dims` has the user's sizes for open dimensions, `pad` the values to pad
    inputs with, and `options` the rules for checks and fallback. This blocks.
    """
    from .._prepare.original import Original, open_dims
    from .jit import no_room_for_cpu_copy

    assert found.plain_onnx is not None
    shapes = open_dims(found.plain_onnx, name, dims, pad)
    if options.policy.check == "never" and not shapes.names:
        return None
    if options.policy.check != "never" and (cause := no_room_for_cpu_copy(found.plain_onnx)):
        raise ModelError(
            f"{cause} Run `aioqnn compile` with real inputs, and load what it writes. Or pass "
            "verify=False."
        )
    original = Original.of(found.plain_onnx, found.digest, target, shapes, options)
    found.digest = original.digest
    return original, original.read_history()


async def target_of(
    engine: Engine, settings: Settings, op_packages: tuple["OpPackage", ...]
) -> Target:
    driver, library = engine.driver, engine.driver.library
    return Target(
        library.path,
        driver.system_library or await offload(driver.find_system_library),
        library.name,
        library.backend_id,
        library.build_id,
        driver.emulated,
        driver.soc,
        settings,
        op_packages,
        loads=True,
        architecture=driver.chip.architecture if driver.chip else None,
    )


def warn_of_priority(engine: Engine, model: NativeModel) -> None:
    if any(context.priority_refused for context in model.contexts):
        warnings.warn(
            f'{engine.driver.library.who} refused priority "{model.priority}" for '
            f"{model.name}. It still orders aioqnn's queue, but cannot pre-empt a running call.",
            RuntimeWarning,
            stacklevel=3,
        )
