"""Collects each op's module, shapes and dtype, for profiles to show."""

import ast
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx import NodeProto, helper

from ..._formats.onnx.names import users_name
from ..._model.interface import Ops
from ..._qnn.tensors import type_name
from ...profile._details import Detail, Details, OpTable

_SCOPES = "pkg.torch.onnx.name_scopes"
_NO_MODULE = "_empty_nn_module_stack"


def module_of(node: NodeProto) -> str | None:
    """The name of the PyTorch module that a node came from, or None if that was not recorded.

    In the node's metadata, the exporter lists the modules around the node, outermost first, and
    then the call itself.
    """
    listed = next((one.value for one in node.metadata_props if one.key == _SCOPES), None)
    try:
        module = listed and ast.literal_eval(listed)[-2]
    except (ValueError, SyntaxError, TypeError, LookupError, MemoryError, RecursionError):
        return None
    return (module or None) if isinstance(module, str) and _NO_MODULE not in module else None


def host_details(nodes: Iterable[NodeProto], types: Mapping[str, Any]) -> Details:
    """Collect the PyTorch module, shapes and dtype of each of the host's `nodes`, for profiles.

    `types` has each tensor's ONNX type, by name. A tensor that has no shape there is left out, and
    an axis whose length depends on the data is given as -1. The dtype is that of the node's first
    output.
    """

    def shapes(names: Iterable[str]) -> tuple[tuple[int, ...], ...]:
        tensors = (types[name].tensor_type for name in names if name in types)
        return tuple(
            tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in one.shape.dim)
            for one in tensors
            if one.HasField("shape")
        )

    def dtype(names: Sequence[str]) -> str | None:
        kind = names and names[0] in types and types[names[0]].tensor_type.elem_type
        return helper.tensor_dtype_to_np_dtype(kind).name if kind else None

    return Details.of(
        {
            one.name: Detail(
                module_of(one), shapes(one.input), shapes(one.output), dtype(one.output)
            )
            for one in nodes
        }
    )


def with_details(ops: Ops, dump: Path | None, nodes: Iterable[NodeProto]) -> OpTable:
    """Return a table of a compiled graph's `ops`, with each one's PyTorch module, shapes and dtype.

    Profiles show these. `ops` has the user's name and the type of each op, by QNN's name for it.
    The modules come from the ONNX `nodes`. The shapes and dtypes come from `dump`, the JSON file of
    the graph that ONNX Runtime's QNN provider wrote, and are left out if it is None or unreadable.
    """
    modules: dict[str, str | None] = {}
    for node in nodes:
        modules[users_name(node.name)] = modules.get(users_name(node.name)) or module_of(node)
    try:
        dumped = _details_in_dump(json.loads(dump.read_bytes())["graph"]) if dump else {}
    except (OSError, ValueError, LookupError, TypeError):
        dumped = {}  # another version of the provider: profiles then show no shapes
    details = {
        node: dumped.get(node, Detail())._replace(
            module=modules.get(name), inserted=name not in modules
        )
        for node, (name, _) in ops.items()
    }
    return OpTable(ops, Details.of(details))


def _details_in_dump(graph: Mapping[str, Any]) -> dict[str, Detail]:
    tensors, readers = graph["tensors"], dict[str, list[str]]()
    for name, node in graph["nodes"].items():
        for tensor in node["input_names"]:
            readers.setdefault(tensor, []).append(name)

    def detail(inputs: Sequence[str], outputs: Sequence[str]) -> Detail:
        given, made = ([tensors[n] for n in names if n in tensors] for names in (inputs, outputs))
        return Detail(
            input_shapes=tuple(tuple(tensor["dims"]) for tensor in given),
            output_shapes=tuple(tuple(tensor["dims"]) for tensor in made),
            dtype=type_name(made[0]["data_type"]) if made else None,
            readers=tuple(dict.fromkeys(one for name in outputs for one in readers.get(name, ()))),
        )

    nodes = graph["nodes"].items()
    return {name: detail(node["input_names"], node["output_names"]) for name, node in nodes}
