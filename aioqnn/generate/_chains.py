"""Joins the graphs of a bundle's binaries into chains, one for each width and context length."""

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
from ._decoder import Slot
from ._inputs import COS, EMBEDDINGS, KINDS, SIN

_GRAPH = re.compile(r"(?:[A-Za-z]+_)?ar(\d+)_cl(\d+)_(\d+)_of_(\d+)")
_PAST = re.compile(r"past_(key|value)_\d+_(in|out)")


class Chain(NamedTuple):
    """`kinds` says what each input is, but for those of the cache."""

    width: int
    length: int
    placed: PlacedParts
    kinds: Mapping[TensorInfo, str]
    slots: Sequence[Slot]

    def headless(self) -> PlacedParts | None:
        """Without the last part, if that gives only logits."""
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
    groups: dict[tuple[int, ...], dict[int, NativeGraph]] = defaultdict(dict)
    for graph in graphs:
        if not (match := _GRAPH.fullmatch(graph.name)):
            raise UnsupportedError(
                f'{label} has a graph "{graph.name}", and aioqnn knows a bundle\'s graphs by names '
                'such as "prompt_ar128_cl4096_1_of_3". Export it with today\'s AI Hub Models.'
            )
        width, length, number, count = map(int, match.groups())
        groups[width, length, count][number] = graph
    chains = []
    for (width, length, count), parts in sorted(groups.items()):
        if len(parts) != count or sorted(parts) != [*range(1, count + 1)]:
            raise ModelError(
                f"{label} has parts {sorted(parts)} of the {count} that take {width} tokens in a "
                f'context of {length}. List every binary in "ctx-bins".'
            )
        chains.append(_chain(label, width, length, [parts[number] for number in sorted(parts)]))
    _check_one_cache(label, chains)
    return chains


def _chain(label: str, width: int, length: int, graphs: list[NativeGraph]) -> Chain:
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
        f"ar{width}_cl{length}", next(ports), next(ports), (), tuple(parts), Source.of(b"")
    )
    slots = _slots(label, {info.name: info for info in (*given.values(), *results)}, width, length)
    _check_inputs(label, kinds, results, width, length)
    return Chain(width, length, PlacedParts(model, [*graphs]), kinds, slots)


def _is_hidden(name: str) -> bool:
    return name not in (*KINDS, LOGITS) and not _PAST.fullmatch(name)


def _renamed(info: TensorInfo, name: str) -> TensorInfo:
    return dataclasses.replace(info, name=name)


def _slots(label: str, infos: Mapping[str, TensorInfo], width: int, length: int) -> list[Slot]:
    slots = []
    for name, past in sorted(infos.items()):
        if not (match := _PAST.fullmatch(name)) or match[2] == "out":
            continue
        axis, new = 3 if match[1] == "key" else 2, infos.get(f"{name[:-3]}_out")
        if len(past.shape) != 4 or past.shape[axis] != length - width or length <= width:
            raise _misfit(
                label, f'"{name}" is {past.shape}, with no {length - width} on axis {axis}'
            )
        shape = (*past.shape[:axis], width, *past.shape[axis + 1 :])
        wanted = dataclasses.replace(past, name=f"{name[:-3]}_out", shape=shape)
        if new != wanted or (past.quantization and past.quantization.axis is not None):
            found = _form(new) if new else "missing"
            raise _misfit(label, f'"{wanted.name}" should be {_form(wanted)}, and is {found}')
        slots.append(Slot(name, wanted.name, axis))
    if not slots:
        raise _misfit(label, 'no graph has a cache, such as "past_key_0_in"')
    return slots


def _check_inputs(
    label: str, kinds: Mapping[TensorInfo, str], results: list[TensorInfo], width: int, length: int
) -> None:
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
        wanted = (width,) if kind == IDS else (width, last)
        if info.shape != (1,) * (len(info.shape) - len(wanted)) + wanted:
            raise _misfit(label, f'"{kind}" is {info.shape}, and should end in {wanted}')


def _check_one_cache(label: str, chains: Sequence[Chain]) -> None:
    def columns(chain: Chain) -> set[TensorInfo]:
        infos = {port.info.name: port.info for port in chain.placed.model.inputs}
        return {
            dataclasses.replace(info, shape=(*info.shape[:axis], *info.shape[axis + 1 :]))
            for info, axis in ((infos[slot.past], slot.axis) for slot in chain.slots)
        }

    for chain in chains[1:]:
        if odd := sorted({info.name for info in columns(chain) ^ columns(chains[0])}):
            names = quoted(one.placed.model.name for one in (chains[0], chain))
            raise _misfit(label, f'graphs {names} hold "{odd[0]}" in different ways')


def _form(info: TensorInfo) -> str:
    codes = info.quantization
    scale = f" with scale {codes.scale} and zero point {codes.zero_point}" if codes else ""
    return f"{info.storage_dtype} {info.shape}{scale}"


def _misfit(label: str, detail: str) -> ModelError:
    return ModelError(
        f"the graphs of {label} are not laid out as AI Hub's language models are: {detail}. "
        "Check that all its binaries come from one export."
    )
