"""Prepares a model for ONNX Runtime's QNN quantization tools, and runs them."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnx.version_converter
from onnxruntime import quantization
from onnxruntime.quantization.execution_providers import qnn

from ..._formats.onnx.reader import reading
from ..._model.arrays import Tensors
from ..._model.source import Source
from ..._subprocess.messages.scheme import Scheme
from ...errors import InputError, ModelError, QnnError
from ..accuracy.compare import is_close
from ..graph.cpu import CpuError, CpuModel
from ..graph.shapes import TensorFacts
from ..graph.weights import embed, tensors_in
from ..rewrites.apply import apply_rewrites
from ..rewrites.table import BEFORE_QUANTIZING
from ..simplify import prepared
from .masks import DEPTHS, limit_masks, with_limited_inputs

# Opset 17 added LayerNormalization, whose separate ops quantize badly, and 21 added 16-bit types.
# The tools would go to 21 themselves, but cannot once an RMSNorm is fused.
_LEAST_OPSET, _LEAST_IR = 21, 10
_MOST_COMPARED = 4


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    """Hands calibration inputs to ONNX Runtime's quantizer, one call's inputs at a time."""

    def __init__(self, calls: Sequence[Tensors]) -> None:
        self._calls = iter(calls)

    def get_next(self) -> Tensors | None:
        return next(self._calls, None)


def quantized(
    source: Source,
    label: str,
    dims: Mapping[str, int],
    calls: Sequence[Tensors],
    scheme: Scheme,
    scratch: Path,
) -> Path:
    """Quantize the float ONNX model `source`, and return the path of the QDQ model.

    That is written in the folder `scratch`. Open dimensions are fixed to `dims`. `calls` has the
    inputs to calibrate on, `scheme` has the bit widths, and `label` names the model in errors. It
    changes the process's working and temporary folders, so only a child process may call it.
    """
    tempfile.tempdir = str(scratch)  # or the tools' files would outlive a Ctrl-C
    try:
        simple, metadata = _simplified(source, dims, scratch)
        ready, calls = _with_shallow_masks(simple, label, calls)
        fused = scratch / "fused.onnx"
        if qnn.qnn_preprocess_model(
            ready,
            fused,
            fuse_layernorm=True,
            save_as_external_data=True,
            all_tensors_to_one_file=True,
        ):
            ready = fused
        return _in_one_file(_calibrated(ready, calls, scheme), metadata, label)
    except (QnnError, OSError):
        raise
    except Exception as error:  # the tools' errors share no base class
        cause = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
        raise ModelError(
            f"ONNX Runtime cannot quantize {label}: {cause}. Check that it runs on the CPU with "
            f"these inputs, or export it again in float32, with opset {_LEAST_OPSET} or later."
        ) from None


def _simplified(
    source: Source, dims: Mapping[str, int], scratch: Path
) -> tuple[Path, onnx.ModelProto]:
    """Write a copy of the ONNX model `source` into the folder `scratch`, ready for quantizing.

    The copy has its dimensions fixed to `dims`, an opset of 21 or later, folded constants, and
    those rewrites that must come before quantizing. Returns its path, and an otherwise empty model
    that holds its metadata. The metadata is kept apart since it makes ONNX Runtime's quantizer
    fail. `scratch` becomes the process's working folder.
    """
    with source.open() as view, reading(view, source.label) as model:
        proto, folder, *_ = prepared(source, model, dims, "cpu", rewrite=False, stale=True)
    metadata = _take_metadata(proto)
    if any(o.domain in ("", "ai.onnx") and o.version < _LEAST_OPSET for o in proto.opset_import):
        proto = onnx.version_converter.convert_version(proto, _LEAST_OPSET)
    proto.ir_version = max(proto.ir_version, _LEAST_IR)
    known = TensorFacts(proto, folder)
    apply_rewrites(proto.graph, known, BEFORE_QUANTIZING)
    known.declare_types_in(proto.graph)
    for tensor in tensors_in(proto.graph):
        embed(tensor, folder)
    os.chdir(scratch)  # onnx refuses a name for weights that a file in the working folder has
    _save(proto, scratch / "float.onnx")
    CpuModel(proto, scratch, simplified_to=scratch / "simple.onnx")
    return scratch / "simple.onnx", metadata


def _take_metadata(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Move the metadata of `proto`, such as its class names, to an empty model, and return that.

    The doc strings, the domain and the version are copied there too.
    """
    metadata = onnx.ModelProto()
    for field in ("doc_string", "domain", "model_version"):
        if proto.HasField(field):
            setattr(metadata, field, getattr(proto, field))
    if proto.graph.doc_string:
        metadata.graph.doc_string = proto.graph.doc_string
    for given, kept in ((proto, metadata), (proto.graph, metadata.graph)):
        kept.metadata_props.extend(given.metadata_props)
        del given.metadata_props[:]
    return metadata


def _with_shallow_masks(
    path: Path, label: str, calls: Sequence[Tensors]
) -> tuple[Path, Sequence[Tensors]]:
    """Shrink the huge values of attention masks in a model and in its calibration inputs.

    A quantized range that covered those values would leave no precision for the others. The model
    is at `path`, and the inputs are `calls`. It tries the magnitudes 100 and then 1,000, and takes
    the first with which the CPU's outputs stay close to the original's on the first four calls.
    Returns the path of that copy of the model and all its inputs, or the originals if neither does.
    If the CPU cannot run those calls, it raises an `InputError` that names the model as `label`.
    """
    original = CpuModel(path.read_bytes(), path.parent)
    try:
        expected = [original.run(call) for call in calls[:_MOST_COMPARED]]
    except CpuError as error:
        raise InputError(
            f"the CPU cannot run {label} on these inputs: {error}. Give inputs that are valid."
        ) from None
    del original
    for depth in DEPTHS:
        proto, inputs = onnx.load(path), with_limited_inputs(calls, depth)
        limit_masks(proto.graph, depth)
        _save(proto, limited := path.with_name(f"masks-{depth:g}.onnx"))
        model = CpuModel(proto, path.parent)
        pairs = zip(map(model.run, inputs), expected, strict=False)
        if all(is_close(got[name], want[name]) for got, want in pairs for name in want):
            return limited, inputs
    return path, calls


def _calibrated(path: Path, calls: Sequence[Tensors], scheme: Scheme) -> Path:
    """Quantize the model at `path` as `scheme` says, and return the result's path.

    It is calibrated on the inputs in `calls`.
    """
    types = quantization.QuantType
    # QNN takes weights with 16 bits, or with a scale for each channel, only if they are symmetric.
    is_signed = scheme.per_channel or scheme.weight_bits == 16
    config = qnn.get_qnn_qdq_config(
        path,
        _Reader(calls),
        activation_type=types[f"QUInt{scheme.activation_bits}"],
        weight_type=types[f"{'QInt' if is_signed else 'QUInt'}{scheme.weight_bits}"],
        per_channel=scheme.per_channel,
    )
    quantization.quantize(path, result := path.with_name("quantized.onnx"), config)
    return result


def _in_one_file(path: Path, metadata: onnx.ModelProto, label: str) -> Path:
    """Save the quantized model at `path` as one file with its weights, and return the new path.

    `metadata` is an otherwise empty model that holds the original's metadata, which is merged back
    in. A model of 2 GiB or more raises a `ModelError` that names it as `label`.
    """
    if sum(one.stat().st_size for one in path.parent.glob(f"{path.name}*")) >= 2**31:
        raise ModelError(
            f"{label} takes over 2 GiB when quantized, which is all that one ONNX file holds. "
            "Split the model, and quantize each piece by itself."
        )
    proto = onnx.load(path)
    del proto.metadata_props[:]  # the tools' notes to themselves
    proto.MergeFrom(metadata)
    onnx.save(proto, whole := path.with_name("whole.onnx"))
    return whole


def _save(proto: onnx.ModelProto, path: Path) -> None:
    """Save a model with external weights beside `path`. This removes the weights from `proto`."""
    onnx.save(proto, path, save_as_external_data=True, location=f"{path.name}.data")
