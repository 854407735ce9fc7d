"""Runs a graph in NumPy: the `ref` target, constant folding, and what the host computes."""

from collections.abc import Collection, Sequence

import numpy as np

from compiler.errors import Error
from compiler.ir.dims import Bindings, Symbol
from compiler.ir.graph import Arrays, Graph, Primitive, Types
from compiler.ir.types import Array, Shape


def evaluate(graph: Graph, arguments: Arrays, sizes: Bindings) -> list[Array]:
    """The graph's results. The symbols that it defines are bound in `sizes` as it runs."""
    last_user = {value: node for node in graph.nodes for value in node.inputs}
    kept = set(graph.results)
    arrays = dict(zip(graph.params, arguments, strict=True))
    for node in graph.nodes:
        inputs = [arrays[value] for value in node.inputs]
        try:
            results = run(node.op, inputs, [value.type for value in node.outputs], sizes)
        except Error as error:
            if node.origin and not error.operator:
                error.operator, error.node = node.origin.operator, node.origin.name
            raise
        arrays.update(zip(node.outputs, results, strict=True))
        for value in node.inputs:
            if last_user[value] is node and value not in kept:
                arrays.pop(value, None)
    return [arrays[value] for value in graph.results]


def run(op: Primitive, inputs: Arrays, types: Types, sizes: Bindings) -> list[Array]:
    """One primitive's results, in their own types."""
    with np.errstate(all="ignore"):
        results = zip(op.evaluate(inputs, sizes), types, strict=True)
        arrays = [np.asarray(result).astype(each.dtype, copy=False) for result, each in results]
    if op.defines:
        for each, array in zip(types, arrays, strict=True):
            bind_shape(op.defines, each.shape, array.shape, sizes)
    return arrays


def bind_shape(
    symbols: Collection[Symbol], declared: Shape, actual: Sequence[int], sizes: Bindings
) -> None:
    """Bind those of `symbols` that stand in `declared` to the sizes that the axes really have."""
    for dim, size in zip(declared, actual, strict=True):
        if isinstance(dim, Symbol) and dim in symbols:
            sizes.bind(dim, size)
