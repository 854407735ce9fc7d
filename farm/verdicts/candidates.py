"""Rewrites a detector so that it lists every candidate, and not only those that it selects.

Rounding decides which candidates survive suppression, but it cannot invent one.
"""

from collections.abc import Sequence

import onnx

from model_zoo.skeleton import subgraphs, values_read


def without_selection(graph: onnx.GraphProto, outputs: Sequence[str]) -> bool:
    """Makes `outputs` the only outputs, and has each Gather of survivors pass all of its rows on.

    Only the last suppression is undone: a second stage keeps the proposals that it had.
    Returns whether there was such a Gather. The caller must check that the rows still line up.
    """
    suppressions = _suppressions_behind(graph)
    last = frozenset().union(*(suppressions.get(name, ()) for name in outputs))
    needed, kept, bypassed = set(outputs), [], False
    for node in reversed(graph.node):
        if needed.isdisjoint(node.output):
            continue
        if node.op_type == "Gather":
            table, indices = (suppressions.get(name, frozenset()) for name in node.input)
            if indices == last > table:
                node.op_type, bypassed = "Identity", True
                del node.input[1:], node.attribute[:]
        kept.append(node)
        needed.update(values_read(node))
    del graph.node[:], graph.output[:], graph.value_info[:]
    graph.node.extend(reversed(kept))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return bypassed


def _suppressions_behind(graph: onnx.GraphProto) -> dict[str, frozenset[int]]:
    """For each value, the positions of the nodes that suppress boxes and that it depends on."""
    behind: dict[str, frozenset[int]] = {}
    for position, node in enumerate(graph.node):
        found = frozenset().union(*(behind.get(name, ()) for name in values_read(node)))
        behind |= dict.fromkeys(node.output, found | {position} if _suppresses(node) else found)
    return behind


def _suppresses(node: onnx.NodeProto) -> bool:
    inner = (each for body in subgraphs(node) for each in body.node)
    return node.op_type == "NonMaxSuppression" or any(map(_suppresses, inner))
