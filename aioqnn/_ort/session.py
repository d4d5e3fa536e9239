"""`InferenceSession`, and the patch that makes other sessions like it.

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
    """The router's member of the same name. Unlike a property, it lets a subclass set its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, session: Any, owner: type | None = None) -> T:
        if session is None:
            return cast(T, self)
        if (router := session._aioqnn_router) is None:  # noqa: SLF001
            raise AttributeError(f"only a session made inside patch_onnxruntime has {self._name}")
        return cast(T, getattr(router, self._name))


class _Members:
    """What a session gains. A patch puts these on ONNX Runtime's class, for all its sessions.

    So each passes straight on where the session has no router.
    """

    _aioqnn_router: Router | None = None

    #: What runs where, as `Graph.parts` says it.
    parts = _OfRouter[tuple[Part, ...]]()
    #: ``session.ready()`` blocks until no compile is pending, and raises if the last one failed.
    ready = _OfRouter[Callable[[], None]]()

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        """Compute the outputs of those names, or all, and give them as a list."""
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
        """Run on another thread, which then calls ``callback(results, user_data, error)``."""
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
        """Ignored, as the constructor's `providers` is."""
        if self._aioqnn_router is None:
            _Base.set_providers(self, providers, provider_options)


class InferenceSession(_Members, _Native):  # type: ignore[misc]
    """ONNX Runtime's session, with its `run` on the NPU.

        session = aioqnn.InferenceSession("model.onnx")
        (logits,) = session.run(None, {"image": image})

    It blocks, and may be used from any thread. `providers` and `provider_options` are ignored.
    `load_options` are those of `open_graph`. What the NPU cannot do runs on ONNX Runtime's CPU.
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
    """Make the native session by calling `init`, and load the model for the NPU."""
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
    """A model's bytes with its weights, or None if it is of a kind that only aioqnn loads."""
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
    """What `patch_onnxruntime` does."""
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
