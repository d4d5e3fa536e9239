"""`aioqnn.InferenceSession`, and the patch that puts ONNX Runtime's own sessions on the NPU.

Importing this module imports ONNX Runtime.
"""

import contextvars
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar, cast

from .._model.parts import Part
from .._model.source import Source
from .._onnxruntime import ON_HOST, import_onnxruntime
from .._prepare import hub
from .._prepare.load import examine
from .._shortcut import open_graph
from .._tasks import threads
from ..backend import Backend
from ..errors import InputError, ModelError
from .placeholder import placeholder_for, unoptimized
from .router import CPU, SMALL_MODEL, Router, is_strict, load

try:
    _Native: Any = import_onnxruntime().InferenceSession
except ImportError as error:
    raise ImportError(
        f"aioqnn.InferenceSession and aioqnn.patch_onnxruntime need ONNX Runtime: {error}. "
        "Run `pip install onnxruntime` (it is in aioqnn's qnn extra)."
    ) from None

#: The keyword arguments that ONNX Runtime's own constructor reads.
_NATIVE_OPTIONS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
_Base = _Native.__mro__[1]  # it has the methods that run a model, and a patch leaves it alone
_routers: "weakref.WeakSet[Router]" = weakref.WeakSet()  # of the sessions that a patch made


T = TypeVar("T")


class _OfRouter(Generic[T]):
    """A descriptor for a session's attribute, which reads the one of that name on its `Router`.

    Unlike a property, it lets a subclass of the session assign its own attribute of that name.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, session: Any, owner: type | None = None) -> T:
        if session is None:
            return cast(T, self)
        if (router := session._aioqnn_router) is None:  # noqa: SLF001
            raise AttributeError(f"only a session made inside patch_onnxruntime has {self._name}")
        return cast(T, getattr(router, self._name))


class _Members:
    """The methods and attributes that send an ONNX Runtime session's calls to the NPU.

    `aioqnn.InferenceSession` inherits them, and `patch_onnxruntime` copies them onto ONNX Runtime's
    own class. There they also reach sessions that were made outside the patch and have no `Router`.
    For those, each method just calls ONNX Runtime's.
    """

    _aioqnn_router: Router | None = None

    #: What runs where, as `Graph.parts` says it.
    parts = _OfRouter[tuple[Part, ...]]()
    #: ``session.ready()`` blocks until no compile is pending, and raises if the last one failed.
    ready = _OfRouter[Callable[[], None]]()

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        """Run the model on `input_feed`, a dict of arrays, and return a list of its outputs.

        `output_names` chooses the outputs, and None means all. Setting `terminate` on
        `run_options`, an ONNX Runtime `RunOptions`, stops the call.
        """
        if (router := self._aioqnn_router) is None:
            return _Base.run(self, output_names, input_feed, run_options)
        return router.run(output_names, input_feed, run_options, _Base.run.__get__(self))

    def run_async(
        self,
        output_names: Any,
        input_feed: Any,
        callback: Callable[[Any, Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run the model on `input_feed` on another thread, and return at once.

        That thread then calls ``callback(results, user_data, error)``. `results` lists the outputs
        in `output_names`, or all of them for None, and `error` is a message that is empty on
        success. `run_options` is an ONNX Runtime `RunOptions`.
        """
        if self._aioqnn_router is None:
            _Base.run_async(self, output_names, input_feed, callback, user_data, run_options)
            return
        _Base._validate_input(self, list(input_feed))  # noqa: SLF001
        feed = dict(input_feed)

        def run() -> None:
            try:
                results, message = _Members.run(self, output_names, feed, run_options), ""
            except Exception as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threads.start(functools.partial(contextvars.copy_context().run, run))

    def run_with_iobinding(self, *args: Any, **kwargs: Any) -> Any:
        if self._aioqnn_router is not None:
            self._aioqnn_router.leave_to_cpu("I/O binding")
        return _Base.run_with_iobinding(self, *args, **kwargs)

    def run_with_ort_values(self, *args: Any, **kwargs: Any) -> Any:
        if self._aioqnn_router is not None:
            self._aioqnn_router.leave_to_cpu("run_with_ort_values")
        return _Base.run_with_ort_values(self, *args, **kwargs)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Do nothing if aioqnn runs this session, since aioqnn chooses where the model runs.

        For any other session, ONNX Runtime's own method gets `providers` and `provider_options`.
        """
        if self._aioqnn_router is None:
            _Base.set_providers(self, providers, provider_options)


class InferenceSession(_Members, _Native):  # type: ignore[misc]
    """A replacement for ONNX Runtime's `InferenceSession` that runs the model on the NPU.

        session = aioqnn.InferenceSession("model.onnx")
        (logits,) = session.run(None, {"image": image})

    Its methods block, and may be called from any thread. What the NPU cannot do runs on ONNX
    Runtime's CPU. `path_or_bytes` is the model, which may also be a compiled one or an ``hf://``
    name. `sess_options` are ONNX Runtime's `SessionOptions`, for the session on the CPU.
    `providers` and `provider_options` are ignored. `load_options` are the keyword arguments of
    `open_graph`.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **load_options: Any,
    ) -> None:
        native = {name: load_options.pop(name) for name in _NATIVE_OPTIONS if name in load_options}
        _check(load_options)
        init = functools.partial(_Native.__init__, self, **native, **ON_HOST)
        self._aioqnn_router = _open(self, init, path_or_bytes, sess_options, load_options, False)


def _check(options: Mapping[str, Any]) -> None:
    """Raise if `options` are not keyword arguments of `open_graph` that a session can use."""
    inspect.signature(open_graph).bind("", **options)  # a misspelt one is a TypeError
    if isinstance(options.get("backend"), Backend):
        raise InputError(
            "sessions run on a loop of their own, and an open Backend belongs to another. "
            'Give backend= a name such as "htp", or a path.'
        )


def _open(
    session: Any,
    init: Callable[..., None],
    model: Any,
    sess_options: Any,
    options: Mapping[str, Any],
    by_patch: bool,
) -> Router:
    """Initialise `session` for `model`, and return the `Router` that sends its calls to the NPU.

    `model` is a path, bytes or an ``hf://`` name. `init` is ONNX Runtime's own constructor, bound
    to `session`. It gets `model` and the user's `sess_options`. If only aioqnn can load the model,
    as with a compiled one, it gets a dummy model with the same inputs and outputs instead, and
    `sess_options` is ignored.

    `options` are the keyword arguments of `open_graph`. `by_patch` says that the session is being
    made under `patch_onnxruntime`. There a small model's small calls stay on the CPU, and names in
    ``dims`` and ``pad`` that the model lacks are dropped.
    """
    if address := hub.address_of(model):
        model = hub.fetch_model(address)
    source = os.path.abspath(model) if isinstance(model, str | os.PathLike) else model
    size = _size_for_cpu(source)
    if size is None:
        graph = load(source, options)
        init(placeholder_for(source, graph.inputs, graph.outputs), unoptimized(), CPU)
        if isinstance(source, str):
            session._model_path = os.fspath(model)  # noqa: SLF001
        router = Router(session, source, options)
        router.use_compiled(graph)
        return router
    init(model, sess_options, CPU)
    router = Router(session, source, options)
    is_small = by_patch and size < SMALL_MODEL and not is_strict(options)
    router.start(shared=by_patch, is_small=is_small, has_options=sess_options is not None)
    return router


def _size_for_cpu(source: Any) -> int | None:
    """The size in bytes of the model `source`, a path or bytes, with its external weights.

    Returns None if ONNX Runtime's CPU cannot load such a model: a compiled one, a DLC, a model
    library, a folder or a ZIP. A file that aioqnn cannot read counts as just too large to be a
    small model, and a `source` of any other type gives 0. ONNX Runtime then loads it or reports the
    fault.
    """
    if not isinstance(source, str | bytes):
        return 0
    if isinstance(source, str) and (os.path.isdir(source) or source.lower().endswith(".zip")):
        return None
    try:
        found = examine(Source.of(source), None)
    except ModelError:  # missing, damaged or in the .ort format: ONNX Runtime is the judge
        return SMALL_MODEL
    if found.plain_onnx is None:
        return None
    return found.source.size + sum(file.size for file in found.weights)


_patching = threading.Lock()
#: The options of the patches that are in force. The last counts.
_patches: list[dict[str, Any]] = []
_replaced: dict[str, Any] = {}  # what was ONNX Runtime's `__init__` before the first of them
_ADDED = {name: member for name, member in vars(_Members).items() if not name.startswith("__")}


@contextmanager
def patched(load_options: dict[str, Any]) -> Iterator[None]:
    """Patch ONNX Runtime's session class for the block, so that new sessions run on the NPU.

    This implements `patch_onnxruntime`. `load_options` are the keyword arguments of `open_graph`.
    Patches may overlap, and the options of the latest one count.
    """
    _check(load_options)
    with _patching:
        if not _patches:
            _replaced["__init__"] = original = _Native.__init__
            for name, member in {**_ADDED, "__init__": _wrapped(original)}.items():
                setattr(_Native, name, member)
        _patches.append(load_options)
    try:
        yield
    finally:
        with _patching:
            _patches[:] = [one for one in _patches if one is not load_options]
            if not _patches:
                _Native.__init__ = _replaced.pop("__init__")
                for name in () if _routers else _ADDED:  # sessions that live on need them
                    delattr(_Native, name)


def _wrapped(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def __init__(
        self: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        in_force = _patches[-1:]
        if not in_force or ON_HOST.keys() <= kwargs.keys():
            original(self, path_or_bytes, sess_options, providers, provider_options, **kwargs)
            return
        init = functools.partial(original, self, **kwargs)
        self._aioqnn_router = router = _open(
            self, init, path_or_bytes, sess_options, in_force[0], True
        )
        with _patching:  # the block may have ended on another thread, during the load
            _routers.add(router)
            for name, member in _ADDED.items():
                setattr(_Native, name, member)

    return __init__
