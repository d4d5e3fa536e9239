"""Goes through a graph once, and puts each rewrite whose trigger holds in place of its node.

Graphs inside nodes are left alone, since control flow runs on the host.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count

import onnx

from ..names import ADDED
from .editor import CannotRewriteError, Edit, Rewrite
from .tensors import Tensors, is_standard, names_read


def apply_rewrites(
    graph: onnx.GraphProto, tensors: Tensors, table: Mapping[str, Sequence[Rewrite]]
) -> dict[str, list[str]]:
    """Edit the graph, and give the nodes that each rewrite replaced."""
    taken = {name for node in graph.node for name in (node.name, *node.output)}
    taken |= {one.name for one in (*graph.initializer, *graph.input)}
    numbers = count(1)

    def names(node: onnx.NodeProto) -> Iterator[str]:
        return (name for n in numbers if (name := f"{node.name}{ADDED}{n}") not in taken)

    applied: dict[str, list[str]] = {}
    nodes: list[onnx.NodeProto] = []
    released: set[str] = set()
    for node in graph.node:
        tensors.learn(node)
        left_alone = not is_standard(node) or all(map(tensors.is_fixed, node.output))
        for rewrite in () if left_alone else table.get(node.op_type, ()):
            if edit := _attempt(rewrite, node, tensors, names(node)):
                nodes += edit.nodes
                graph.initializer.extend(edit.constants)
                released.update(node.input, (tensor.name for tensor in edit.constants))
                applied.setdefault(rewrite.__name__, []).append(node.name)
                break
        else:
            nodes.append(node)
    if applied:
        _keep_needed(graph, nodes, released)
    return applied


def _attempt(
    rewrite: Rewrite, node: onnx.NodeProto, tensors: Tensors, names: Iterator[str]
) -> Edit | None:
    edit = Edit(node, tensors, names)
    try:
        found = rewrite(edit)
        if found is None:
            return None
        results = [found] if isinstance(found, str) else found
        pairs = [(new, old) for new, old in zip(results, node.output, strict=False) if old]
        if len(pairs) < sum(map(bool, node.output)):
            return None
        # This also leaves a node that is not valid to the compiler, which says what is wrong.
        for new, old in pairs:
            if edit.dtype(new) != edit.dtype(old) or tensors.shape(new) != tensors.shape(old):
                return None
        made = {name for one in edit.nodes for name in one.output}
        renamed = {new if new in made else edit.add("Identity", new): old for new, old in pairs}
    except CannotRewriteError:
        return None
    for one in edit.nodes:
        one.name = node.name if renamed.get(one.output[0]) == pairs[0][1] else one.name
        one.input[:] = [renamed.get(name, name) for name in one.input]
        one.output[:] = [renamed.get(name, name) for name in one.output]
        one.metadata_props.extend(node.metadata_props)
        tensors.made_by(one)
    return edit


def _keep_needed(graph: onnx.GraphProto, nodes: list[onnx.NodeProto], released: set[str]) -> None:
    """Make these the graph's nodes, without what only the replaced ones read."""
    needed = {one.name for one in (*graph.output, *graph.input)}
    kept = []
    for node in reversed(nodes):
        if needed.isdisjoint(node.output) and not released.isdisjoint(node.output):
            released.update(node.input)
        else:
            needed.update(names_read(node))
            kept.append(node)
    del graph.node[:]
    graph.node.extend(reversed(kept))
    unused = released - needed
    for field in (graph.initializer, graph.value_info):
        for index in reversed([n for n, one in enumerate(field) if one.name in unused]):
            del field[index]
