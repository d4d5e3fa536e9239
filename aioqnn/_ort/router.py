"""Sends each call of one session to a `Graph`, or to the session's own CPU implementation."""

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._model.agreement import compare_outputs
from .._model.arrays import Array
from .._model.parts import Part
from .._onnxruntime import ON_HOST, import_onnxruntime
from .._shortcut import open_graph
from ..errors import AbortedError, ExecutionError, InputError, QnnError, UnsupportedError
from ..graph import Graph
from . import portal
from .custom_ops import refuse_custom_ops
from .feeds import TYPES, Feeds

_logger = logging.getLogger("aioqnn")

# A call with fewer bytes of model and fewer input values than these takes the CPU about as long as
# the trip to the NPU does. Silero's voice detector, of 2.3 MB and 832 values, takes 0.15 ms.
SMALL_MODEL = 3_000_000
SMALL_CALL = 4096
_TOO_SMALL = "it is too small to pay for the trip to the NPU"
# Results this close, as a share of their scale, come from the same weights.
_SAME_WEIGHTS = 0.02

CPU = ["CPUExecutionProvider"]

Run = Callable[[Sequence[str] | None, Mapping[str, Any], Any], Any]


def load(source: str | bytes, options: Mapping[str, Any]) -> Graph:
    return portal.call(lambda: open_graph(source, **options))


def is_strict(options: Mapping[str, Any]) -> bool:
    """Whether these options of `open_graph` forbid quietly running on the CPU after a failure.

    They do if they set ``fallback=None``, ask for a check with `verify`, or give a `sha256`.
    """
    verify = options.get("verify")
    checks = verify is not None and verify is not False
    return options.get("fallback", "cpu") is None or checks or options.get("sha256") is not None


class Router:
    """Sends each call of one ONNX Runtime session either to the NPU or to ONNX Runtime's CPU.

    `source` is the path or bytes of the session's model, and `options` are the keyword arguments of
    `open_graph` with which `start` loads it for the NPU. `session` is only asked for its inputs and
    outputs. No reference to it is kept, so that dropping the session frees the model at once.
    """

    def __init__(self, session: Any, source: str | bytes, options: Mapping[str, Any]) -> None:
        self._source, self._options = source, options
        self._name = options.get("name") or (source if isinstance(source, str) else "the model")
        self._graph: Graph | None = None
        #: Why every call runs on the CPU, if it does.
        self._reason: str | None = None
        self._logged: set[str] = set()
        self._lock = threading.Lock()
        self._has_cpu, self._is_small, self._checks_weights = True, False, False
        self._has_options = False
        self._outputs = [one.name for one in session.get_outputs()]
        self._known_outputs = frozenset(self._outputs)
        sides = *session.get_inputs(), *session.get_outputs()
        odd = next((one for one in sides if one.type not in TYPES), None)
        self._feeds = Feeds(() if odd else session.get_inputs())
        if odd:
            self._give_up(UnsupportedError(f'"{odd.name}" is a {odd.type}, which the NPU lacks.'))

    def use_compiled(self, graph: Graph) -> None:
        """Send every call to `graph`, a loaded model that came compiled and so has no CPU form."""
        self._has_cpu = False
        self._keep(graph)

    def start(self, *, shared: bool, is_small: bool, has_options: bool) -> None:
        """Load the session's plain ONNX model for the NPU, unless it is too small to gain by that.

        If the load fails, the session stays on the CPU with a warning. The error is raised instead
        if an option is wrong, or if the options forbid that fallback.

        `shared` says that the same load options are given to other models too. Names in their
        ``dims`` and ``pad`` that this model lacks are then dropped.

        `is_small` says that the model is small, so only calls with at least 4,096 input values go
        to the NPU. Such a model is loaded now only if its input shapes are fixed and that large. If
        they are open, it is loaded at the first large call.

        `has_options` says that the user gave `SessionOptions`. Those may add custom ops or replace
        weights, and a model that turns out to have either runs on the CPU.
        """
        self._is_small = is_small
        self._has_options = self._checks_weights = has_options
        if shared:
            self._options = options = dict(self._options)
            for key, names in ("dims", self._feeds.dimensions), ("pad", self._feeds.names):
                if isinstance(given := options.get(key), Mapping):
                    options[key] = {name: given[name] for name in given if name in names} or None
        values = self._feeds.values
        if not is_small or (values or 0) >= SMALL_CALL:
            self._load()
        elif values is not None and self._reason is None:
            self._reason = _TOO_SMALL
            _logger.info("%s stays on ONNX Runtime's CPU: %s.", self._name, _TOO_SMALL)

    def _load(self) -> None:
        with self._lock:
            if self._graph is None and self._reason is None:
                try:
                    if self._has_options:
                        refuse_custom_ops(self._source)
                    self._keep(load(self._source, self._options))
                except InputError:  # a wrong option
                    raise
                except QnnError as error:
                    self._give_up(error)

    def _keep(self, graph: Graph) -> None:
        self._graph = graph
        self._close = weakref.finalize(self, portal.call_soon, graph.aclose)
        self._close.atexit = False  # the Backend closes itself then

    def _give_up(self, error: QnnError) -> None:
        """Stop using the NPU because of `error`, and send every later call to ONNX Runtime's CPU.

        It raises `error` instead if the load options forbid that, or if the CPU cannot run the
        model.
        """
        if is_strict(self._options) or not self._has_cpu:
            raise error
        self._reason = str(error)
        self._log("all", f"{self._name} runs on ONNX Runtime's CPU: {error}")
        if self._graph is not None:
            self._graph = None
            self._close()

    def _log(self, kind: str, message: str) -> None:
        if kind not in self._logged:
            self._logged.add(kind)
            _logger.warning("%s", message)

    def leave_to_cpu(self, what: str) -> None:
        """Log a warning that `what`, a feature such as "I/O binding", runs the model on the CPU.

        A session calls this for a feature that the NPU's path lacks. It warns once for each, and
        only if the model is loaded for the NPU. It raises UnsupportedError instead if the CPU may
        not run the model, because that came compiled or was loaded with ``fallback=None``.
        """
        if not self._has_cpu or self._options.get("fallback", "cpu") is None:
            cause = (
                "fallback=None rules that out" if self._has_cpu else "it is compiled for the NPU"
            )
            raise UnsupportedError(
                f"{what} needs ONNX Runtime's CPU to run {self._name}, and {cause}. "
                "Call run() with a NumPy array for each input."
            )
        if self._graph is not None:
            self._log(what, f"{what} runs {self._name} on ONNX Runtime's CPU, and not on the NPU.")

    @property
    def parts(self) -> tuple[Part, ...]:
        if (graph := self._graph) is not None:
            return graph.parts
        return (Part("onnxruntime", (), self._reason or _TOO_SMALL),)

    def ready(self) -> None:
        if (graph := self._graph) is not None:
            portal.call(graph.ready)

    def run(self, names: Sequence[str] | None, feed: Any, run_options: Any, on_cpu: Run) -> Any:
        """Do a session's `run`: return a list of the outputs in `names` for the inputs in `feed`.

        With no `names`, it lists every output. The call goes to the NPU where it can. Otherwise it
        goes to `on_cpu`, ONNX Runtime's own `run`, which also raises the usual errors for wrong
        inputs. `run_options` is ONNX Runtime's `RunOptions`, or None.
        """
        if self._reason is not None or (run_options is not None and run_options.terminate):
            return on_cpu(names, feed, run_options)
        arrays = self._feeds.arrays(feed) if isinstance(feed, dict) else None
        if arrays is None or (names and not self._known_outputs.issuperset(names)):
            return self._run_unusual(names, feed, run_options, on_cpu)
        if self._is_small:
            if sum(array.size for array in arrays.values()) < SMALL_CALL:
                return on_cpu(names, feed, run_options)
            self._load()
        if (graph := self._graph) is None:
            return on_cpu(names, feed, run_options)
        try:
            outputs = portal.call(functools.partial(graph.execute, arrays), run_options)
        except AbortedError:
            raise _native().Fail(
                "[ONNXRuntimeError] : 1 : FAIL : Exiting due to terminate flag being set to true."
            ) from None
        except QnnError as error:
            return self._run_failed(error, functools.partial(on_cpu, names, feed, run_options))
        if self._checks_weights and not self._uses_weights_in_file(outputs, arrays, on_cpu):
            return on_cpu(names, feed, run_options)
        return [outputs[name] for name in names or self._outputs]

    def _run_unusual(self, names: Any, feed: Any, run_options: Any, on_cpu: Run) -> Any:
        """Run a call on the CPU because its inputs are invalid or the NPU cannot take them.

        `on_cpu` is ONNX Runtime's own `run`. It gets the output `names`, the inputs in `feed` and
        `run_options`, and its results are returned. For invalid inputs it raises its usual errors.
        Valid ones, such as OrtValues, give a warning, or raise `UnsupportedError` if the model may
        not run on the CPU.
        """
        what = "A feed of OrtValues or initializers"
        try:
            results = on_cpu(names, feed, run_options)
        except (_native().Fail, _native().RuntimeException):
            if not self._has_cpu:  # the feed was right, and the placeholder has run
                self.leave_to_cpu(what)
            raise
        self.leave_to_cpu(what)
        return results

    def _run_failed(self, error: QnnError, on_cpu: Callable[[], Any]) -> Any:
        """Handle a call that failed on the NPU with `error`, by returning the result of `on_cpu()`.

        `on_cpu` runs the same call on ONNX Runtime's CPU. This raises instead if the model came
        compiled, or if the load options forbid a fallback to the CPU. Unless `error` is an
        `InputError` or an `ExecutionError`, which concern one call, later calls go to the CPU too.
        """
        is_this_call_only = isinstance(error, InputError | ExecutionError)
        if isinstance(error, InputError) and not self._has_cpu:
            raise _native().InvalidArgument(str(error)) from error
        if not self._has_cpu:
            raise error
        results = on_cpu()  # if the feed is at fault, this raises what the caller expects
        if not is_this_call_only:
            self._give_up(error)
        elif is_strict(self._options):
            raise error
        else:
            self._log("failed", f"ONNX Runtime's CPU answered a call to {self._name}: {error}")
        return results

    def _uses_weights_in_file(
        self, outputs: Mapping[str, Array], arrays: dict[str, Array], on_cpu: Run
    ) -> bool:
        """Whether the session runs on the weights in the model's file, which are those on the NPU.

        `SessionOptions.add_initializer` can replace weights, and nothing shows that it was called,
        so this compares results. `outputs` are the NPU's for the inputs `arrays`, and `on_cpu` is
        ONNX Runtime's own `run` for this session. If the two disagree, a fresh CPU session of the
        file shows whether replaced weights are the cause.

        If they are, this returns False and sends all later calls to the CPU, or raises
        UnsupportedError if the load options forbid that. Otherwise it returns True, and later calls
        skip this check, unless `arrays` were all zeros, which show little.
        """

        def results_of(run: Run) -> dict[str, Array]:
            return dict(zip(self._outputs, run(None, arrays, None), strict=True))

        def error(one: Mapping[str, Array], other: Mapping[str, Array]) -> float:
            return compare_outputs(one, other, {}, arrays).error

        if error(outputs, own := results_of(on_cpu)) > _SAME_WEIGHTS:
            plain = import_onnxruntime().InferenceSession(self._source, None, CPU, **ON_HOST)
            of_file = results_of(plain.run)
            is_random = error(results_of(plain.run), of_file) > 0
            if not is_random and error(of_file, own) > _SAME_WEIGHTS:
                self._give_up(UnsupportedError("its SessionOptions replace some of its weights."))
                return False
        if any(array.any() for array in arrays.values()):  # a warm-up on zeros shows little
            self._checks_weights = False
        return True


def _native() -> Any:
    """The module of ONNX Runtime's exceptions."""
    return import_onnxruntime().capi.onnxruntime_pybind11_state
