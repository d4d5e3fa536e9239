"""Makes sample inputs for a model, guided by its graph and the names of its inputs."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..._model.arrays import Array, Tensors
from .cpu import CpuError, CpuModel
from .model import ModelGraph, constant_tensors
from .ops import MOVING

#: Floats around zero, from 0 to 1, from -3 to -1, or from 0 to 255; or integers, all 1 or all 0.
Style: TypeAlias = Literal["signed", "unit", "negative", "pixels", "ones", "zeros"]

_USUAL: tuple[Style, ...] = ("signed", "unit", "negative")
_LAST_RESORTS: tuple[Style, ...] = ("ones", "zeros")
_FLOAT_RANGES = {"unit": (0.05, 1), "negative": (-3, -1), "pixels": (0, 255)}

_INDEXING = {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"}
_SPECIAL = 4  # special tokens in each sample sentence

# Audio is centred on zero, within -1 and 1. An offset would overflow its spectrum's first bin.
_LOUDNESS = {"signed": 0.2, "unit": 0.1, "negative": 0.05}
_AUDIO_NAMES = re.compile("audio$|wav$|waveform|pcm|input_values", re.IGNORECASE)
# A convolution of one channel with a kernel this long is a bank of filters for sound.
_LEAST_WINDOW = 32


class Sampler:
    """Makes sample inputs for an ONNX model. They are seeded, so they are the same on every run.

    It is made from the `ModelProto` and from `dims`, the length of each open dimension by name. A
    dimension that `dims` lacks has length 1. `inputs` has each input's dtype and shape.
    """

    def __init__(self, model: onnx.ModelProto, dims: Mapping[str, int] | None = None) -> None:
        graph = model.graph
        self._graph, self._constants = ModelGraph(model), constant_tensors(graph)
        self._shapes = {name: tuple(weight.dims) for name, weight in self._constants.items()}
        for info in (*graph.input, *graph.value_info):
            self._shapes.setdefault(info.name, _shape(info, dims or {}))
        for node in graph.node:
            if node.op_type in ("DequantizeLinear", "Cast") and node.input[0] in self._shapes:
                self._shapes[node.output[0]] = self._shapes[node.input[0]]
        #: The dtype and shape of each input.
        self.inputs: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {
            info.name: (
                np.dtype(helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type or 1)),
                self._shapes[info.name],
            )
            for info in graph.input
            if info.name not in self._constants
        }

    def sample(self, style: Style = "signed") -> Tensors:
        """Make an array for each of the model's inputs, by name.

        `style` chooses the range of the floats: "signed" is around zero, "unit" is from 0.05 to 1,
        "negative" is from -3 to -1, and "pixels" is from 0 to 255. An input that looks like a mask,
        a scale, audio or an index, or that the model quantizes, gets values that suit it instead.
        The styles "ones" and "zeros" fill every integer and boolean input with that value, masks
        and indices included, and give floats the range of "unit".
        """
        random, made = np.random.default_rng([*style.encode()]), {}
        for name, (dtype, shape) in self.inputs.items():
            if "mask" in name.lower() and dtype != np.uint8 and style not in _LAST_RESORTS:
                values = _mask(shape)
            elif dtype.kind == "f":
                values = self._floats(name, shape, style, random)
            elif style in _LAST_RESORTS:
                values = np.full(shape, style == "ones")
            else:
                values = self._integers(name, dtype, shape, random)
            made[name] = np.array(values, dtype, order="C").reshape(shape)
        return made

    def valid(self, cpu: CpuModel, most: int = 1) -> Iterator[tuple[Tensors, Tensors]]:
        """Yield up to `most` pairs of sample inputs and the outputs that the session `cpu` gives.

        Each sample's floats have a different range, so there are three samples at most, and only
        one if no input is a float. A sample that the model refuses is skipped. A sample whose
        outputs hold NaN or +inf, as from the logarithm of negative inputs, leaves nothing to
        compare. One such sample is yielded only if there is no other. `CpuError` is raised if no
        sample runs at all.
        """
        found, poor, refusal = 0, None, CpuError()
        has_floats = any(dtype.kind == "f" for dtype, _ in self.inputs.values())
        for style in (*_USUAL, *_LAST_RESORTS):
            if found == most or (found and (style in _LAST_RESORTS or not has_floats)):
                return
            try:
                outputs = cpu.run(inputs := self.sample(style))
            except CpuError as error:
                refusal = error
                continue
            if any(np.isnan(one).any() or np.isposinf(one).any() for one in outputs.values()):
                poor = poor or (inputs, outputs)
            else:
                found += 1
                yield inputs, outputs
        if not found:
            if poor is None:
                raise refusal
            yield poor

    def _floats(
        self, name: str, shape: tuple[int, ...], style: Style, random: np.random.Generator
    ) -> Array:
        if limits := self._quantized_range(name):
            return np.asarray(random.uniform(*limits, shape))
        if "scale" in name.lower():
            return np.asarray(random.uniform(0.7, 1, shape))
        if self._is_audio(name):
            return np.asarray(_LOUDNESS.get(style, 0.2) * random.standard_normal(shape)).clip(-1, 1)
        if style == "signed":  # but not so near to zero that dividing by one would overflow
            values = np.asarray(random.standard_normal(shape))
            return np.asarray(np.copysign(np.maximum(np.abs(values), 0.05), values))
        return np.asarray(random.uniform(*_FLOAT_RANGES.get(style, _FLOAT_RANGES["unit"]), shape))

    def _integers(
        self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], random: np.random.Generator
    ) -> Array:
        size, hint, limit = math.prod(shape), name.lower(), self._index_limit(name)
        if dtype.kind not in "iu":
            return np.asarray(random.random(shape) < 0.5)
        if "position" in hint and shape:
            return np.resize(np.arange(shape[-1]) % (limit or shape[-1]), shape)
        if limit and limit > size + _SPECIAL and shape and shape[-1] > 2 * _SPECIAL:
            return _sentences(shape, limit, random)
        if limit:  # avoid repeats where possible, since a Scatter is undefined for them
            return np.resize(random.choice(limit, min(size, limit), replace=False), shape)
        if "len" in hint and len(shape) < 2:
            others = [other[1] for _, other in self.inputs.values() if len(other) > 1]
            return np.full(shape, min(others, default=1))
        if dtype.itemsize == 1:
            return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
        return random.integers(1, 10, shape)

    def _computing_consumers(
        self, name: str, through: tuple[str, ...] = ()
    ) -> Iterator[tuple[onnx.NodeProto, str]]:
        """Yield the first nodes that compute on the model's input `name`.

        Nodes that only move values, and those of the op types in `through`, are passed over. Each
        node comes with the name of the tensor in which the input's values reach it.
        """
        names, seen = [name], {name}
        while names:
            for node in self._graph.consumers(name := names.pop()):
                passes = node.op_type in MOVING or node.op_type in through
                if passes and (node.input[0] == name or node.op_type == "Concat"):
                    names += set(node.output) - seen
                    seen.update(node.output)
                else:
                    yield node, name

    def _is_audio(self, name: str) -> bool:
        """Whether an input holds audio, going by its name and by the nodes that read it."""
        for node, known_as in self._computing_consumers(name, through=("Pad",)):
            kernel = self._shapes.get(node.input[1], ()) if node.op_type == "Conv" else ()
            is_bank = len(kernel) == 3 and kernel[1] == 1 and kernel[2] >= _LEAST_WINDOW
            if node.input[0] == known_as and (is_bank or node.op_type == "STFT"):
                return True
        return bool(_AUDIO_NAMES.search(name))

    def _index_limit(self, name: str) -> int | None:
        """The length of the shortest axis that the model indexes with its input `name`.

        Returns None if that input is not used as indices.
        """
        limits = []
        for node, known_as in self._computing_consumers(name):
            if node.op_type in _INDEXING and node.input[1] == known_as:
                data = self._shapes.get(node.input[0]) or (1,)
                axis = next((one.i for one in node.attribute if one.name == "axis"), 0)
                limits.append(min(data) if node.op_type.endswith("ND") else data[axis % len(data)])
        return min(limits, default=None)

    def _quantized_range(self, name: str) -> tuple[float, float] | None:
        """The lowest and the highest float that the model's input `name` is quantized to.

        Returns None unless a QuantizeLinear reads that input, with a single scale below 1,000 and
        an integer zero point that are both stored in the model's own file.
        """
        for node, _ in self._computing_consumers(name):
            parameters = [self._constants.get(one) for one in node.input[1:3]]
            held = [one for one in parameters if one is not None and not one.external_data]
            if node.op_type == "QuantizeLinear" and len(held) == 2:
                scale, zero = map(numpy_helper.to_array, held)
                if scale.size == 1 and zero.dtype.kind in "iu" and 0 < scale.item() < 1e3:
                    codes, middle = np.iinfo(zero.dtype), int(zero.item())
                    return (codes.min - middle) * scale.item(), (codes.max - middle) * scale.item()
        return None


def with_zeros(inputs: Tensors) -> Tensors | None:
    """A copy of `inputs` with every float array set to zeros, except masks and scales.

    Masks and scales are recognised by their names. Returns None if there is no array to change.
    """
    names = [
        name
        for name, one in inputs.items()
        if one.dtype.kind == "f" and one.any() and not re.search("mask|scale", name, re.IGNORECASE)
    ]
    return inputs | {name: np.zeros_like(inputs[name]) for name in names} if names else None


def _sentences(shape: tuple[int, ...], limit: int, random: np.random.Generator) -> Array:
    """Make an array of distinct random token ids, for a vocabulary of `limit` tokens.

    It includes the ids at both ends of the vocabulary, since special tokens lie there and give a
    model its largest activations. They are placed in the first row, just before the last quarter,
    which a sample's attention mask hides.
    """
    ids = 3 + random.choice(limit - _SPECIAL, math.prod(shape), replace=False)
    end = int(_mask(shape[-1:]).sum())
    ids[end - _SPECIAL : end] = limit - 1, 0, 2, 1
    return np.asarray(ids).reshape(shape)


def _mask(shape: tuple[int, ...]) -> Array:
    """Make an attention mask that hides the last quarter of each row."""
    mask = np.ones(shape)
    if shape and shape[-1] > 1:
        mask[..., -max(shape[-1] // 4, 1) :] = 0
    return mask


def _shape(info: onnx.ValueInfoProto, dims: Mapping[str, int]) -> tuple[int, ...]:
    """A tensor's declared shape. An open dimension takes its length from `dims`, or else is 1."""
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dims.get(dim.dim_param or f"{info.name}[{axis}]", 1)
        for axis, dim in enumerate(info.type.tensor_type.shape.dim)
    )
