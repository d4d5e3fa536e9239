"""Applies the rewrites to a graph, in one pass over its nodes.

Nested graphs are left alone, since control flow runs on the host.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, zip_longest

import onnx

from ..._formats.onnx.names import ADDED
from ..graph.model import prune, replace_items
from ..graph.ops import REWRITTEN_FROM, is_standard
from ..graph.shapes import TensorFacts, forget_shapes
from .editor import CannotRewriteError, Edit, Rewrite, known
from .quantized import keep_quantized


def apply_rewrites(
    graph: onnx.GraphProto, tensors: TensorFacts, table: Mapping[str, Sequence[Rewrite]]
) -> dict[str, list[str]]:
    """Apply rewrites to `graph` in place, and return which nodes each rewrite replaced.

    The result maps a rewrite's name to the names of those nodes. `table` lists the rewrites to try
    on each op type, and the first that applies to a node is used. Vendors' ops, nodes with constant
    results and nested graphs are left alone. If any rewrite applied, the nodes and weights that no
    output needs are deleted. `tensors` learns the type and shape of each tensor along the way.
    """
    taken = {name for node in graph.node for name in (node.name, *node.output)}
    taken |= {one.name for one in (*graph.initializer, *graph.input)}
    numbers = count(1)

    def names(node: onnx.NodeProto) -> Iterator[str]:
        return (name for n in numbers if (name := f"{node.name}{ADDED}{n}") not in taken)

    applied: dict[str, list[str]] = {}
    nodes: list[onnx.NodeProto] = []
    consumers = {name: node for node in graph.node for name in node.input[:1]}
    for node in graph.node:
        tensors.learn(node)
        left_alone = not is_standard(node) or all(map(tensors.is_constant, node.output))
        for rewrite in () if left_alone else table.get(node.op_type, ()):
            edit = Edit(node, tensors, names(node))
            try:
                results = _results(rewrite, edit)
                keep_quantized(edit, results, consumers.get(node.output[0]))
            except CannotRewriteError:
                continue
            _replace_node(edit, results, graph)
            nodes += edit.nodes
            applied.setdefault(rewrite.__name__, []).append(node.name)
            break
        else:
            nodes.append(node)
    if applied:
        replace_items(graph.node, nodes)
        prune(graph)
    return applied


def _results(rewrite: Rewrite, edit: Edit) -> dict[str, str]:
    """Run `rewrite` on the node of `edit`, and return which new tensor replaces which output.

    The result maps each new tensor's name to the name of the node's output. Raises
    `CannotRewriteError` if the rewrite does not apply, or if its results have other dtypes than the
    node's.
    """
    if not edit.tensors.is_inferred(edit.node):  # the compiler will say what is wrong with it
        raise CannotRewriteError
    try:
        found = known(rewrite(edit))
    except (IndexError, ValueError):  # ONNX does not check every axis and length
        raise CannotRewriteError from None
    tensors = [found] if isinstance(found, str) else found
    made, results = {name for node in edit.nodes for name in node.output}, {}
    for new, old in zip_longest(tensors, edit.node.output):
        if old and (not new or edit.dtype(new) != edit.dtype(old)):
            raise CannotRewriteError
        if old:
            results[new if new in made else edit.add("Identity", new)] = old
    return results


def _replace_node(edit: Edit, results: Mapping[str, str], graph: onnx.GraphProto) -> None:
    """Rename what a rewrite added in `edit`, so that it takes the old node's place.

    The rewrite's constants are added to `graph`. `results` maps the name of each new result to the
    old node's output, whose name it takes. The new node that computes the first output takes the
    old node's name.
    """
    for new, old in results.items():
        # For some pools and resizes ONNX infers a size that ONNX Runtime does not compute.
        if edit.tensors.shape(new) != edit.tensors.shape(old):
            forget_shapes(graph)
        edit.tensors.rename(new, old)
    for node in edit.nodes:
        node.input[:] = [results.get(name, name) for name in node.input]
        node.output[:] = [results.get(name, name) for name in node.output]
        node.name = edit.node.name if edit.node.output[0] in node.output else node.name
        node.doc_string = REWRITTEN_FROM + edit.node.op_type
        node.metadata_props.extend(edit.node.metadata_props)
        edit.tensors.set_producer(node)
    graph.initializer.extend(edit.constants)
