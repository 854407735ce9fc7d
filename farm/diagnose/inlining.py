"""Bringing the nodes inside a branch, a loop or a function to the top, where they can be cut."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

from model_zoo.skeleton import subgraphs


def inlinings(model: onnx.ModelProto) -> Iterator[onnx.ModelProto]:
    """Models with the same inputs and less nesting. They need not compute the same."""
    if model.functions:
        with suppress(Exception):  # A model that is being reduced may be invalid in any way.
            if len((flat := inliner.inline_local_functions(model)).functions) < len(
                model.functions
            ):
                yield flat
    for place, node in enumerate(model.graph.node):
        for body in subgraphs(node):
            if node.op_type == "If":
                yield _replaced(model, place, body, [], body.output)
            elif node.op_type == "Loop" and len(body.input) == len(node.input) >= 2:
                yield _replaced(model, place, body, _first_trip(node, body), body.output[1:])


def _first_trip(loop: onnx.NodeProto, body: onnx.GraphProto) -> list[onnx.NodeProto]:
    count, going, *carried = (port.name for port in body.input)
    starts = {count: np.array(0, np.int64), going: np.array(True)}
    return [
        *(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
            for name, value in starts.items()
        ),
        *map(_alias, loop.input[2:], carried),
    ]


def _replaced(
    model: onnx.ModelProto,
    place: int,
    body: onnx.GraphProto,
    opening: Sequence[onnx.NodeProto],
    results: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    nodes = list(model.graph.node)
    pairs = zip(results, nodes[place].output, strict=False)
    closing = [_alias(port.name, name) for port, name in pairs if name]
    flat = onnx.ModelProto()
    flat.CopyFrom(model)
    del flat.graph.node[:]
    flat.graph.node.extend([*nodes[:place], *opening, *body.node, *closing, *nodes[place + 1 :]])
    flat.graph.initializer.extend(body.initializer)
    for port in flat.graph.output:
        port.ClearField("type")  # One trip, or the other branch, may give another shape.
    return flat


def _alias(old: str, new: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [old], [new])
