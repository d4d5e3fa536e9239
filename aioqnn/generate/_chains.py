"""Joins the graphs of an AI Hub language model bundle into chains.

A bundle splits its model's layers over several binaries. Each binary has a graph for every pair of
chunk length (the new tokens in a call) and context length, and each pair gets one chain.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._model.decoder import IDS, LOGITS, MASK
from .._model.interface import GraphInterface, Port
from .._model.parts import NpuPart, SplitModel
from .._model.source import Source
from .._runtime.native_context import NativeGraph
from .._runtime.placing import PlacedParts
from .._words import quoted
from ..errors import ModelError, UnsupportedError
from ..tensor import TensorInfo
from ._decoder import KVTensor
from ._inputs import COS, EMBEDDINGS, KINDS, SIN

_GRAPH = re.compile(r"(?:[A-Za-z]+_)?ar(\d+)_cl(\d+)_(\d+)_of_(\d+)")
_PAST = re.compile(r"past_(key|value)_\d+_(in|out)")


class Chain(NamedTuple):
    """The graphs of a language model from AI Hub that run back to back as one forward pass.

    The pass takes `chunk_length` new tokens in a context of `length` tokens, and `placed` holds its
    loaded graphs. `kv_tensors` names the inputs and outputs of the KV cache. `kinds` maps every
    other input to its role, such as "attention_mask".
    """

    chunk_length: int
    length: int
    placed: PlacedParts
    kinds: Mapping[TensorInfo, str]
    kv_tensors: Sequence[KVTensor]

    def without_logits(self) -> PlacedParts | None:
        """The chain's graphs without the last, for tokens whose logits are not needed.

        It returns None if the last graph gives anything besides logits, and so cannot be skipped.
        """
        model, last = self.placed.model, self.placed.model.parts[-1]
        assert isinstance(last, NpuPart)
        if [port.info.name for port in last.graph.outputs] != [LOGITS]:
            return None
        outputs = tuple(port for port in model.outputs if port.native != LOGITS)
        shorter = model._replace(
            name=f"{model.name}_early", outputs=outputs, parts=model.parts[:-1]
        )
        return PlacedParts(shorter, self.placed.parts[:-1])


def chains_of(label: str, graphs: Sequence[NativeGraph]) -> list[Chain]:
    """Group the `graphs` of an AI Hub language model into chains, each one forward pass.

    A graph's name, such as "prompt_ar128_cl4096_1_of_3", gives the new tokens in a call, the
    context length and its place in the chain. Graphs that agree in the first two form one chain. If
    they do not fit together, this raises `ModelError` or `UnsupportedError`, in which `label` names
    the model.
    """
    groups: dict[tuple[int, ...], dict[int, NativeGraph]] = defaultdict(dict)
    for graph in graphs:
        if not (match := _GRAPH.fullmatch(graph.name)):
            raise UnsupportedError(
                f'{label} has a graph "{graph.name}", and aioqnn knows a bundle\'s graphs by names '
                'such as "prompt_ar128_cl4096_1_of_3". Export it with today\'s AI Hub Models.'
            )
        chunk_length, length, number, count = map(int, match.groups())
        groups[chunk_length, length, count][number] = graph
    chains = []
    for (chunk_length, length, count), parts in sorted(groups.items()):
        if len(parts) != count or sorted(parts) != [*range(1, count + 1)]:
            raise ModelError(
                f"{label} has parts {sorted(parts)} of the {count} that take {chunk_length} tokens "
                f'in a context of {length}. List every binary in "ctx-bins".'
            )
        chains.append(
            _chain(label, chunk_length, length, [parts[number] for number in sorted(parts)])
        )
    _check_one_cache(label, chains)
    return chains


def _chain(label: str, chunk_length: int, length: int, graphs: list[NativeGraph]) -> Chain:
    """Connect `graphs`, which are in running order, into one forward pass of a language model.

    The hidden states that each graph gives become inputs of later ones. The pass takes
    `chunk_length` new tokens in a context of `length` tokens. If the tensors do not fit that or
    each other, this raises `ModelError` or `UnsupportedError`, in which `label` names the model.
    """
    given: dict[TensorInfo, TensorInfo] = {}  # parts may quantize one input in different ways
    kinds: dict[TensorInfo, str] = {}
    hidden: dict[str, TensorInfo] = {}
    results: list[TensorInfo] = []
    parts = []

    def edge(info: TensorInfo, graph: NativeGraph) -> TensorInfo:
        if info.name in KINDS or _PAST.fullmatch(info.name):
            if info not in given:
                taken = any(other.name == info.name for other in given)
                given[info] = _renamed(info, f"{graph.name}/{info.name}") if taken else info
                kinds.update({given[info]: info.name} if info.name in KINDS else {})
            return given[info]
        source = hidden.get(info.name)
        unknown = [one.name for one in graph.inputs if _is_hidden(one.name)]
        if source is None and len(unknown) == len(last) == 1:  # the parts name it differently
            source = last[0]
        if source is None:
            raise UnsupportedError(
                f'graph "{graph.name}" of {label} has an input "{info.name}", which aioqnn does '
                "not know how to fill. Run it with Qualcomm's Genie, or take another bundle."
            )
        if _renamed(info, source.name) != source:
            raise _misfit(label, f'"{info.name}" is {_form(info)}, and is given {_form(source)}')
        return source

    last: list[TensorInfo] = []
    for graph in graphs:
        inputs = tuple(Port(edge(one.info(), graph), one.name) for one in graph.inputs)
        outputs = []
        for tensor in graph.outputs:
            info = tensor.info()
            if _is_hidden(info.name):  # every part may give its own the same name
                hidden[info.name] = info = _renamed(info, f"{graph.name}/{info.name}")
            else:
                results.append(info)
            outputs.append(Port(info, tensor.name))
        last = [port.info for port in outputs if _is_hidden(port.native or "")]
        interface = GraphInterface(graph.name, graph.name, inputs, tuple(outputs), {})
        parts.append(NpuPart(0, interface, ()))
    ports = (tuple(Port(info, info.name) for info in side) for side in (given.values(), results))
    model = SplitModel(
        f"ar{chunk_length}_cl{length}", next(ports), next(ports), (), tuple(parts), Source.of(b"")
    )
    kv_tensors = _kv_tensors(
        label, {info.name: info for info in (*given.values(), *results)}, chunk_length, length
    )
    _check_inputs(label, kinds, results, chunk_length, length)
    return Chain(chunk_length, length, PlacedParts(model, [*graphs]), kinds, kv_tensors)


def _is_hidden(name: str) -> bool:
    """Whether a tensor of this name is a hidden state, which one graph passes to a later one.

    That is any tensor of a language model but its tokens or embeddings, attention mask, RoPE
    tables, KV cache and logits.
    """
    return name not in (*KINDS, LOGITS) and not _PAST.fullmatch(name)


def _renamed(info: TensorInfo, name: str) -> TensorInfo:
    return dataclasses.replace(info, name=name)


def _kv_tensors(
    label: str, infos: Mapping[str, TensorInfo], chunk_length: int, length: int
) -> list[KVTensor]:
    """Pair each KV cache input with the output that gives its new keys or values.

    `infos` has all the inputs and outputs of a language model's forward pass, by name. The pass
    takes `chunk_length` new tokens in a context of `length` tokens. If there is no cache, or its
    shapes or types do not fit, this raises `ModelError`, in which `label` names the model.
    """
    kv_tensors = []
    for name, past in sorted(infos.items()):
        if not (match := _PAST.fullmatch(name)) or match[2] == "out":
            continue
        axis, new = 3 if match[1] == "key" else 2, infos.get(f"{name[:-3]}_out")
        if (
            len(past.shape) != 4
            or past.shape[axis] != length - chunk_length
            or length <= chunk_length
        ):
            raise _misfit(
                label, f'"{name}" is {past.shape}, with no {length - chunk_length} on axis {axis}'
            )
        shape = (*past.shape[:axis], chunk_length, *past.shape[axis + 1 :])
        wanted = dataclasses.replace(past, name=f"{name[:-3]}_out", shape=shape)
        if new != wanted or (past.quantization and past.quantization.axis is not None):
            found = _form(new) if new else "missing"
            raise _misfit(label, f'"{wanted.name}" should be {_form(wanted)}, and is {found}')
        kv_tensors.append(KVTensor(name, wanted.name, axis))
    if not kv_tensors:
        raise _misfit(label, 'no graph has a cache, such as "past_key_0_in"')
    return kv_tensors


def _check_inputs(
    label: str,
    kinds: Mapping[TensorInfo, str],
    results: list[TensorInfo],
    chunk_length: int,
    length: int,
) -> None:
    """Raise `ModelError` unless a language model takes tokens and a mask, and gives logits.

    The tokens may be ids or embeddings, and a model that takes RoPE's cos or sin must take both.
    `kinds` gives each input's role, such as "attention_mask", and `results` are the outputs. The
    inputs' shapes must fit `chunk_length` new tokens in a context of `length` tokens. `label` names
    the model in errors.
    """
    has = {*kinds.values(), *(info.name for info in results)}
    needed = [
        MASK,
        LOGITS,
        *([] if EMBEDDINGS in has else [IDS]),
        *([COS, SIN] if has & {COS, SIN} else []),
    ]
    if missing := [name for name in needed if name not in has]:
        raise _misfit(label, f"its graphs lack {quoted(missing)}")
    for info, kind in kinds.items():
        last = length if kind == MASK else info.shape[-1]
        wanted = (chunk_length,) if kind == IDS else (chunk_length, last)
        if info.shape != (1,) * (len(info.shape) - len(wanted)) + wanted:
            raise _misfit(label, f'"{kind}" is {info.shape}, and should end in {wanted}')


def _check_one_cache(label: str, chains: Sequence[Chain]) -> None:
    """Raise `ModelError` unless all `chains` store the KV cache alike, and so can share one.

    Each chain is a forward pass of one language model. Their cache tensors must agree in name,
    dtype, quantization and shape, apart from the number of tokens. `label` names the model in the
    error.
    """

    def columns(chain: Chain) -> set[TensorInfo]:
        infos = {port.info.name: port.info for port in chain.placed.model.inputs}
        return {
            dataclasses.replace(info, shape=(*info.shape[:axis], *info.shape[axis + 1 :]))
            for info, axis in ((infos[kv.past], kv.axis) for kv in chain.kv_tensors)
        }

    for chain in chains[1:]:
        if odd := sorted({info.name for info in columns(chain) ^ columns(chains[0])}):
            names = quoted(one.placed.model.name for one in (chains[0], chain))
            raise _misfit(label, f'graphs {names} hold "{odd[0]}" in different ways')


def _form(info: TensorInfo) -> str:
    """Describe a tensor's dtype on the device, its shape and its quantization, for an error."""
    codes = info.quantization
    scale = f" with scale {codes.scale} and zero point {codes.zero_point}" if codes else ""
    return f"{info.storage_dtype} {info.shape}{scale}"


def _misfit(label: str, detail: str) -> ModelError:
    return ModelError(
        f"the graphs of {label} are not laid out as AI Hub's language models are: {detail}. "
        "Check that all its binaries come from one export."
    )
