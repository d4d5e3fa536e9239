"""Turns a language model's position tables, such as RoPE's, and its causal masks into inputs.

An export takes its positions from `position_ids`, from the attention mask or from the shape of its
KV cache, and builds its causal masks from shapes. Once the cache has a fixed size, its shape no
longer says how many tokens came before. Besides, cos(position * frequency) is far off in float16 by
position 500. So the export's own nodes are run on the CPU for every position, with a cache of the
true size, and each decoding step is given its rows of the results.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..._model.arrays import Array, Tensors
from ..._model.decoder import MASK, POSITIONS, ByPosition, CausalMask, Table
from ..graph.ops import SHAPE_ONLY, names_read

#: Runs the export on `chunk_length` tokens after `position` cached ones, and gives some tensors.
Run = Callable[[int, int], Tensors]

# Two small steps, as (position, chunk_length). All sizes differ, which tells the axes apart.
_PROBES = ((4, 3), (6, 5))
_CHUNK = 256
_PRODUCTS = ("MatMul", "Gemm", "Conv", "Einsum", "Attention")


class _Found(NamedTuple):
    """A language model's tensor that depends only on positions, such as RoPE's cos or a mask.

    `shape` is the symbolic shape to declare it with as an input, and `table` gives its values for
    every position. For a causal mask, `levels` has the model's own two values for a visible token
    and for a hidden one. Otherwise it is None.
    """

    shape: tuple[int | str, ...]
    table: Table | CausalMask
    levels: Array | None = None


def position_tensors(graph: onnx.GraphProto) -> list[str]:
    """Name the tensors that a language model derives from positions or shapes, and not tokens.

    Only those that its layers read are listed. RoPE's cos and sin and the causal mask are examples.
    A tensor that needs the shape of a layer's result could only be computed by running the layers,
    so the tensors that it comes from are returned in its place.
    """
    inputs = {info.name for info in graph.input} - {one.name for one in graph.initializer}
    varying, by_token = set(inputs), inputs - {POSITIONS, MASK}
    after_layers: set[str] = set()
    found: dict[str, None] = {}
    for node in graph.node:
        read = set(names_read(node))
        reads_tokens = node.op_type not in SHAPE_ONLY and bool(read & by_token)
        if reads_tokens:
            is_late = bool(read & after_layers) or any(one in node.op_type for one in _PRODUCTS)
        else:  # Cos and Sin are tabulated even if that takes a run of the layers
            is_late = bool(read & after_layers) and node.op_type not in ("Cos", "Sin")
        if reads_tokens or is_late:
            found |= dict.fromkeys(sorted((read & varying) - by_token - after_layers - inputs))
        written = set(filter(None, node.output))
        varying |= written if read & varying else set()
        by_token |= written if reads_tokens else set()
        after_layers |= written if is_late else set()
    return list(found)


def take_out_positions(graph: onnx.GraphProto, run: Run, length: int) -> ByPosition:
    """Edit a language model's `graph` to take its position tables and causal masks as inputs.

    A position table is a tensor with a row for each position, such as RoPE's cos. ``run(position,
    chunk_length)`` gives, by name, the graph's tensors that may be tables or masks, for that many
    new tokens after `position` cached ones. Those that turn out to be neither stay in the graph.
    Returns the values of the new inputs for all `length` positions, by input name.
    """
    tables: dict[str, Table | CausalMask] = {}
    names: dict[object, str] = {}
    added, replaced = [], {}
    for name, (shape, table, levels) in _tabulate(run, length).items():
        # Each layer has its own copy of RoPE's cos and sin.
        key = type(table), shape, table.values.dtype, table.values.tobytes()
        if (given := names.get(key)) is None:
            given = names[key] = f"{'positions' if levels is None else 'causal_mask'}.{len(names)}"
            dtype = table.values.dtype if levels is None else np.dtype(bool)
            kind = helper.np_dtype_to_tensor_dtype(dtype)
            graph.input.append(helper.make_tensor_value_info(given, kind, shape))
            tables[given] = table
        operands, op_type = [given], "Identity"
        if levels is not None and levels.dtype == bool:
            op_type = "Identity" if levels[0] else "Not"
        elif levels is not None:
            operands, op_type = [given, f"{name}/seen", f"{name}/hidden"], "Where"
            for level, constant in zip(levels, operands[1:], strict=True):
                graph.initializer.append(numpy_helper.from_array(np.asarray(level), constant))
        added.append(helper.make_node(op_type, operands, [name], f"{name}/given"))
        replaced[name] = f"{name}/unused"
    for node in graph.node:
        node.output[:] = [replaced.get(name, name) for name in node.output]
    for node in added:
        graph.node.insert(0, node)
    return tables


def _tabulate(run: Run, length: int) -> dict[str, _Found]:
    """Compute a language model's position tables and causal masks for all `length` positions.

    A position table is a tensor with a row for each position, such as RoPE's cos. Each is returned
    with its shape, by tensor name. ``run(position, chunk_length)`` gives, by name, the tensors that
    may be tables or masks, for that many new tokens after `position` cached ones. One that turns
    out to be neither is left out. It stays in the graph, and the later comparison with the unedited
    model shows whether that is right.
    """
    probes = [run(*probe) for probe in _PROBES]
    shapes = {name: _shape_of([one[name] for one in probes]) for name in probes[0]}
    rows: dict[str, list[Array]] = {}
    levels: dict[str, Array] = {}
    for name, shape in shapes.items():
        axes = [size for size in shape if size != 1]
        if axes == ["chunk_length", "length"] and shape[-2:] == ("chunk_length", "length"):
            first_row = probes[0][name].reshape(_PROBES[0][1], -1)[0]
            levels[name], rows[name] = first_row[[_PROBES[0][0], -1]], []
        elif [size for size in shape if isinstance(size, str)] == ["chunk_length"]:
            rows[name] = []
    distinct: dict[object, Array] = {}  # so that the layers' copies take no memory
    for position, chunk_length in _chunks(length) if rows else ():
        tensors = run(position, chunk_length)
        for name in list(rows):
            chunk: Array | None = tensors[name]
            if name in levels:
                chunk = _earliest_seen(tensors[name], levels[name], position)
            if chunk is None:
                del rows[name]
            else:
                key = chunk.dtype, chunk.shape, hash(chunk.tobytes())
                same = distinct.setdefault(key, chunk)
                rows[name].append(same if np.array_equal(same, chunk) else chunk)
    found, joined = {}, {}
    for name, chunks in rows.items():
        shape = shapes[name]
        axis = 0 if name in levels else shape.index("chunk_length")
        if (parts := (axis, *map(id, chunks))) not in joined:
            joined[parts] = np.concatenate(chunks, axis)
        values = joined[parts]
        table = CausalMask(values, len(shape)) if name in levels else Table(values, axis)
        one = _Found(shape, table, levels.get(name))
        if all(_gives(one, *at, probe[name]) for at, probe in zip(_PROBES, probes, strict=True)):
            found[name] = one
    return found


def _chunks(length: int) -> Iterator[tuple[int, int]]:
    return ((start, min(_CHUNK, length - start)) for start in range(0, length, _CHUNK))


def _shape_of(probed: Sequence[Array]) -> tuple[int | str, ...]:
    """Work out a tensor's symbolic shape from `probed`, its values in two runs of a language model.

    The runs have different numbers of tokens. An axis of one length in both keeps that length. Any
    other is named "chunk_length" if its length is the number of new tokens, "length" if it is the
    number of cached and new tokens together, and otherwise "unknown". If the two values have
    different numbers of axes, the whole shape is ``("unknown",)``.
    """
    if probed[0].ndim != probed[1].ndim:
        return ("unknown",)
    names = {
        tuple(chunk_length for _, chunk_length in _PROBES): "chunk_length",
        tuple(map(sum, _PROBES)): "length",
    }
    pairs = zip(probed[0].shape, probed[1].shape, strict=True)
    return tuple(
        one if one == other else names.get((one, other), "unknown") for one, other in pairs
    )


def _earliest_seen(mask: Array, levels: Array, position: int) -> Array | None:
    """For each new token in an attention `mask`, the earliest position that it attends to.

    Returns None if the mask is not causal. `levels` has the mask's value for a visible token and
    for a hidden one, and `position` is that of the first new token.
    """
    rows = mask.reshape(mask.shape[-2:])
    earliest: Array = (rows == levels[0]).argmax(1)
    columns = np.arange(rows.shape[1])
    seen = (earliest[:, None] <= columns) & (columns <= columns[position:, None])
    is_causal = levels[0] != levels[1] and np.array_equal(rows, np.where(seen, *levels))
    return earliest if is_causal else None


def _gives(found: _Found, position: int, chunk_length: int, expected: Array) -> bool:
    """Whether the precomputed position table or causal mask `found` reproduces `expected`.

    The model itself computed `expected`, for `chunk_length` tokens starting at `position`.
    """
    if found.levels is None:
        actual = found.table.at(position, chunk_length, position)
        return bool(np.allclose(actual, expected, rtol=1e-3, atol=1e-3))
    earliest = _earliest_seen(expected, found.levels, position)
    wanted = found.table.values[position : position + chunk_length]
    return earliest is not None and np.array_equal(earliest, wanted)
