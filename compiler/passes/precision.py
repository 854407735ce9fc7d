"""Decides what is rounded in a program of reduced precision, and writes that into the types.

No element type changes. A contraction gets a narrower operand type, and a value a narrower storage
type. Whatever a kernel keeps in registers is fp32 either way. docs/precision.md has the rules.
"""

import dataclasses
from collections.abc import Collection

from compiler.ir import primitives as p
from compiler.ir.gemm import k_of
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.types import F32, STRING, DType
from compiler.passes.range_analysis import (
    RangeAnalysis,
    Source,
    Use,
    expects_raw_features,
    is_embedding,
)
from compiler.passes.ranges import guess_size
from compiler.passes.rewriting import PassContext

_MANY_PRODUCTS = 1 << 27
_SHALLOW = 4
"""A matmul with no more terms than this in each sum transforms points or positions."""


def choose_precision(graph: Graph, context: PassContext) -> Graph:
    """Precondition of each rounding: the range analysis expects the value to fit, and finds no user
    that needs its digits. An operand type that an earlier pass chose is kept."""
    if not context.precision.is_reduced:
        return graph
    analysis = RangeAnalysis(graph, context.precision)
    rounded = {node for node in graph.walk() if _may_round_operands(node, analysis)}
    for node in graph.walk():
        if node not in rounded and (what := _costly_in_fp32(node, context)):
            reason = f"its operands may not fit {context.precision.name}"
            context.missed.add(node.origin, f"{what} multiplies in fp32", reason)
    narrowed = _values_to_narrow(graph, rounded, analysis)
    return _with_types(graph, rounded, narrowed, context.precision.dtype)


def _may_round_operands(node: Node, analysis: RangeAnalysis) -> bool:
    op = node.op
    if not isinstance(op, p.Contraction) or node.inputs[0].dtype != F32:
        return False
    if op.operand_type is not None or _is_shallow(node) or analysis.needs_exact_operands(node):
        return False
    operands, precision = [analysis.ranges[x] for x in node.inputs[:3]], analysis.precision
    if isinstance(op, p.Attention):
        return all(x.fits(precision) for x in operands)
    # A first contraction that leads to these computes indices or angles, or has a large input.
    is_first = all(x.source <= Source.INPUT for x in operands)
    if is_first and analysis.uses[node.outputs[0]] & (Use.DIGITS | Use.SCALED_DOWN):
        return False
    fits = all(x.fits(precision) for x in operands)
    return fits and not expects_raw_features(node, operands[0], precision)


def _costly_in_fp32(node: Node, context: PassContext) -> str | None:
    """What to call a contraction that loses much by multiplying in fp32, unless the model asks."""
    is_undecided = isinstance(node.op, p.Contraction) and node.op.operand_type is None
    if not is_undecided or node.inputs[0].dtype != F32:
        return None
    if isinstance(node.op, p.Attention):
        return "attention"
    products = node.outputs[0].size * k_of(node.op, node.inputs[1])
    is_large = guess_size(products) >= _MANY_PRODUCTS and not _is_shallow(node)
    return "a large GEMM" if context.gpu and is_large else None


def _is_shallow(node: Node) -> bool:
    if not isinstance(node.op, p.MatMul):
        return False
    x, w = (each.inputs[0] if isinstance(each.op, p.Pad) else each for each in node.inputs)
    return any(isinstance(n, int) and n <= _SHALLOW for n in (x.shape[-1], w.shape[-2]))


def _values_to_narrow(graph: Graph, rounded: set[Node], analysis: RangeAnalysis) -> set[Value]:
    """The activations between two contractions, and the tables of embeddings.

    What comes before the first contraction or after the last is pre- and post-processing, such as
    box decoding. It stays fp32, and so does whatever enters or leaves a graph or a region.
    """
    regions = [region for node in graph.walk() for region in node.op.regions]
    results = {value for each in (graph, *regions) for value in each.results}

    def may_narrow(value: Value) -> bool:
        is_operand = Use.OPERAND in analysis.uses[value]
        return is_operand and value not in results and analysis.tolerates_rounding(value)

    activations: set[Value] = set()
    narrowed: set[Value] = set()
    for node in graph.walk():
        if len(node.outputs) != 1 or node.outputs[0].dtype != F32 or node.op.regions:
            continue
        (value,) = node.outputs
        if isinstance(node.op, p.Cast) and node.inputs[0].dtype == analysis.precision.dtype:
            # It has only the digits of the model's own 16-bit value.
            narrowed.update({value} - results)
            continue
        if isinstance(node.op, p.Contraction):
            is_activation = node in rounded or node.op.multiplied_as(F32) != F32
        elif is_embedding(node):
            is_activation = may_narrow(value)
            if is_activation and may_narrow(node.inputs[0]):
                narrowed.add(node.inputs[0])
        else:
            data = node.inputs[:1] if isinstance(node.op, p.RoiAlign) else node.inputs
            is_activation = not activations.isdisjoint(data)
        if is_activation and analysis.ranges[value].source is Source.ACTIVATION:
            activations.add(value)
            if may_narrow(value) and not _runs_on_host(node):
                narrowed.add(value)
    return narrowed


def _runs_on_host(node: Node) -> bool:
    return node.op.host_only or any(value.dtype == STRING for value in node.inputs)


def _with_types(
    graph: Graph, rounded: Collection[Node], narrowed: Collection[Value], dtype: DType
) -> Graph:
    """A copy in which the `rounded` contractions multiply, and `narrowed` is stored, in `dtype`."""
    copies = {value: value for value in graph.params}
    nodes = []
    for node in graph.nodes:
        op = node.op
        if op.regions:
            op = op.with_regions([_with_types(x, rounded, narrowed, dtype) for x in op.regions])
        elif node in rounded:
            assert isinstance(op, p.Contraction)
            op = dataclasses.replace(op, operand_type=dtype)
        types = [x.type.stored_as(dtype) if x in narrowed else x.type for x in node.outputs]
        nodes.append(Node.of(op, [copies[x] for x in node.inputs], types, node.origin))
        copies.update(zip(node.outputs, nodes[-1].outputs, strict=True))
    return Graph(graph.params, tuple(nodes), tuple(copies[x] for x in graph.results))
