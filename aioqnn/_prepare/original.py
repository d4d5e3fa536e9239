"""A plain ONNX model as its user gave it, kept after its load for the CPU and later compiles."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._cache import folder as cache
from .._cache import histories
from .._formats.onnx.dims import checked_dims, dimension_names, suggested
from .._formats.onnx.interface import dtype_of
from .._formats.onnx.lists import checked_fills, lists_in
from .._formats.onnx.reader import Value
from .._model.arrays import Tensors
from .._model.history import History
from .._model.model import Model, Stages, Target
from .._model.open_dims import Flexibility, Lengths, OpenDims
from .._model.options import ModelOptions
from .._model.parts import HostPart, SplitModel
from .._model.source import Member, Source, plain_path
from .._subprocess import run as child
from .._subprocess.limit import Later
from .._subprocess.messages.record import cast_inputs
from .._subprocess.messages.spec import CompileSpec
from ..errors import ModelError
from ..tensor import TensorInfo
from .compile import CompileInput, cache_key, compiled

#: A file up to this size is copied into memory, so that even writing over it does no harm.
_SMALL_FILE = 4 << 20


class Original(NamedTuple):
    """The user's plain ONNX model, kept to run it on the CPU and to compile more sizes of it.

    `onnx` describes the model and its files, and `digest` is the SHA-256 of its own file. `target`
    and `options` are those of its load, and `dims` says which shapes its calls may have. `held` and
    `held_weights` are sources for its file and its weights that can be read even after those are
    removed, except for a file of over 4 MB on Windows. `history_path` is the file in the cache that
    records what its real calls have shown.

    Its methods may block, so call them on a worker thread.
    """

    onnx: CompileInput
    digest: str
    target: Target
    options: ModelOptions
    dims: OpenDims
    held: Source
    held_weights: Mapping[str, Source]
    history_path: Path

    @classmethod
    def of(
        cls,
        onnx: CompileInput,
        digest: str | None,
        target: Target,
        dims: OpenDims,
        options: ModelOptions,
    ) -> "Original":
        """Keep the model `onnx`, holding its files so that they can be read after they are removed.

        On Windows a file of over 4 MB is not held. `digest` is the SHA-256 of the model's file, or
        None if that is not known yet. `dims` says which shapes its calls may have, and `target` and
        `options` are for its later compiles.
        """
        source = onnx.source
        digest = digest or cache.sha256_of(source)
        key = cache_key(
            onnx, digest, CompileSpec(source, source.label, dims.fixed, target, options)
        )
        fills = {name: repr(fill.item()) for name, fill in dims.fills.items()}
        is_checked = options.policy.check != "never"
        path = histories.path_for([key, dims.lists, fills, is_checked])
        weights = {name: _held(file) for name, file in onnx.weights.items()}
        return cls(onnx, digest, target, options, dims, _held(source), weights, path)

    @property
    def inputs(self) -> dict[str, TensorInfo]:
        return {value.name: self._info(value) for value in self.onnx.inputs}

    @property
    def outputs(self) -> dict[str, TensorInfo]:
        return {value.name: self._info(value) for value in self.onnx.outputs}

    def _info(self, value: Value) -> TensorInfo:
        axes = zip(dimension_names(value), value.shape or (), strict=True)
        shape = tuple(size if name is None else self.dims.fixed.get(name) for name, size in axes)
        dtype = value.dtype or np.dtype(np.float32)
        return TensorInfo(value.name, shape, dtype, dtype)

    def on_host(self) -> HostPart:
        """Describe the whole model as one part that runs on the host."""
        ops = self.onnx.ops
        return HostPart(self.held, (*self.inputs,), (*self.outputs,), (*ops,), ops, "")

    def given_inputs(self) -> list[Tensors]:
        """Copy the inputs that the user gave as ``verify=``, with the model's dtypes.

        Returns a dict of arrays for each call, and an empty list if the user gave none.
        """
        return cast_inputs(self.options.verify, self.onnx.source.label, self.onnx.inputs)

    def read_history(self) -> History:
        is_float = [info.dtype.kind == "f" for info in self.inputs.values()]
        return History.from_bytes(histories.read(self.history_path), is_float)

    def write_history(self, data: bytes) -> None:
        histories.write(self.history_path, data)

    def compiled(
        self, dims: Mapping[str, int], options: ModelOptions, rebuild: bool = False
    ) -> Model | SplitModel | Later[Model | SplitModel]:
        """Return the model compiled at `dims` and checked as `options` say, if the cache has it.

        Otherwise this returns a `Later`: deferred work that compiles and checks it. With `rebuild`,
        the cache's entry is ignored.
        """
        onnx = self._readable()
        return compiled(onnx, self.target, dims, options, self.digest, rebuild, Stages())

    def flexibility(
        self, lengths: Lengths, inputs: Tensors | None, *, may_slice: bool
    ) -> Later[Flexibility]:
        """Return deferred work that finds whether calls may be padded, or their batches split up.

        The work runs the model on the CPU in a child process, to see whether that changes the
        answers. It gives the dimensions that may be padded or split, and how to cut padding off the
        outputs. It starts from one call, whose open dimensions have `lengths`, and whose arrays are
        `inputs` (None for generated samples).

        Splitting a batch is considered only if `may_slice` is true, every output has two axes or
        more, and the backend's option `batch_multiples` is not False.
        """

        # The backend takes a multiple of a batch only where every tensor has rows.
        may_slice &= all(len(one.shape) > 1 for one in self.outputs.values())
        may_slice &= self.target.settings.batch_multiples is not False

        def work() -> Flexibility:
            source = self._readable().source
            with child.scratch_folder() as scratch:
                found: Flexibility = child.run(
                    scratch,
                    f"pad {self.dims.label} on the CPU",
                    "aioqnn._compiler.padding.flexibility:probe_flexibility",
                    *(source.on_disk(scratch), source.label, self.dims, lengths, inputs, may_slice),
                )
            return found

        return Later(self.history_path, work)

    def _readable(self) -> CompileInput:
        """The model to compile from: the user's own files, if they are as they were at the load.

        If any has changed or gone since, the result refers to the copies that were kept instead.
        """
        onnx = self.onnx
        try:
            for file in onnx.files:
                file.check_unchanged()
        except ModelError:
            siblings = {plain_path(name): file for name, file in self.held_weights.items()}
            member = Member(f"{onnx.source.name}.onnx", onnx.source.label, siblings)
            return onnx._replace(
                source=self.held._replace(member=member), weights=self.held_weights
            )
        return onnx


def _held(file: Source) -> Source:
    """A source that outlasts the removal of `file`: a copy up to 4 MB, or else the open file.

    On Windows a larger file is returned as it is, since other programs could not replace it if it
    were kept open.
    """
    if file.path is None or file.size > _SMALL_FILE:
        return file.held()
    return Source.of(b"".join(file.chunks()))


def open_dims(onnx: CompileInput, name: str, dims: Any, pad: object) -> OpenDims:
    """Work out which shapes the calls of the model `onnx` may have, and how its inputs are padded.

    `dims` is the user's option, which may give an open dimension one length, a list of lengths or
    nothing. `pad` gives inputs the values to pad them with, and is ignored if no dimension can
    vary. Raises `InputError` if either does not fit the model. `name` is what the errors of its
    calls will call the model.
    """
    label, inputs = onnx.source.label, onnx.inputs
    for value in onnx.not_numeric:
        dtype_of(label, value)
    if not isinstance(dims, Mapping | None):
        checked_dims(label, inputs, dims)  # for its error
    given = dict(dims or {})
    lists = lists_in(given)
    largest = {key: sizes[-1] for key, sizes in lists.items()}
    sizes = checked_dims(label, inputs, suggested(inputs) | given | largest, lists)
    fixed = {key: size for key, size in sizes.items() if key in given and key not in lists}
    shapes: dict[str, tuple[int | str, ...]] = {
        value.name: tuple(
            key or size or 0
            for key, size in zip(dimension_names(value), value.shape or (), strict=True)
        )
        for value in inputs
    }
    varying = sizes.keys() - fixed.keys()
    padded = [value for value in inputs if not varying.isdisjoint(dimension_names(value))]
    fills = checked_fills(label, padded, pad) if padded else {}
    return OpenDims(name, shapes, fixed, dict(sorted(lists.items())), fills)
