"""Runs the original model on ONNX Runtime's CPU, for ``aioqnn bench --baseline cpu``."""

import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from aioqnn._model.model import Stages
from aioqnn._onnxruntime import import_onnxruntime, message_of
from aioqnn._prepare.load import examine
from aioqnn._prepare.locate import model_in
from aioqnn.errors import InputError, ModelError, UnsupportedError


class CpuBaseline:
    """A plain ONNX model loaded on ONNX Runtime's CPU, as the baseline of ``aioqnn bench``.

    `model` is its path, and one that is compiled raises InputError. Each open dimension that has a
    single size in `dims` is fixed to it. It keeps ONNX Runtime's default optimisations and threads,
    as an application would.
    """

    def __init__(self, model: Path, dims: Mapping[str, int | list[int]] | None) -> None:
        source, _ = model_in(model, None, Stages())
        if not examine(source, None).plain_onnx:
            raise InputError(
                f"--baseline cpu needs a plain ONNX model, and {source.label} is compiled. "
                "Give the model that it was made from, or leave the option out."
            )
        try:
            onnxruntime = import_onnxruntime()
        except ImportError:
            raise UnsupportedError(
                "--baseline cpu needs ONNX Runtime. Run: pip install onnxruntime"
            ) from None
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.load_model_format", "ONNX")
        for name, size in (dims or {}).items():
            if isinstance(size, int):
                options.add_free_dimension_override_by_name(name, size)
        self._label = source.label
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            path = source.on_disk(Path(scratch)).path
            try:
                self._session = onnxruntime.InferenceSession(
                    path, options, ["CPUExecutionProvider"], enable_fallback=False
                )
            except Exception as error:  # its errors share no base class
                raise self._refusal(error) from None

    def on(self, arrays: Mapping[str, Any]) -> Callable[[], object]:
        """Run the model once on the inputs `arrays`, and return a function that repeats the run."""
        feeds = {one.name: arrays[one.name] for one in self._session.get_inputs()}
        run = functools.partial(self._session.run, None, feeds)
        try:
            run()
        except Exception as error:
            raise self._refusal(error) from None
        return run

    def _refusal(self, error: Exception) -> ModelError:
        return ModelError(
            f"ONNX Runtime's CPU cannot run {self._label}: {message_of(error)}. "
            "Leave out --baseline."
        )
