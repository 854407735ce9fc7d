"""Keeps in fp32 what the author of a 16-bit model put in fp32."""

import dataclasses
from collections.abc import Sequence

from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Node, Primitive, Value
from compiler.ir.types import F16, F32, F64, SHORT_FLOATS
from compiler.passes.attention.matching import is_softmax
from compiler.passes.rewriting import PassContext, Rewriter, rewrite


def obey_explicit_casts(graph: Graph, context: PassContext) -> Graph:
    """Gives fp32 operands to each contraction on values that the model has cast up to fp32.

    Later passes keep that choice, and never narrow what follows such a contraction. This pass runs
    first, while the casts are still where the model has them. It changes no value.
    """
    if not context.precision.is_reduced:
        return graph
    # A model with 16-bit contractions has been converted, so what it leaves in fp32 is meant to be.
    is_converted = any(
        isinstance(node.op, p.Contraction) and node.inputs[0].dtype in SHORT_FLOATS
        for node in graph.walk()
    )
    upcast = {value for value in graph.params if is_converted and value.dtype == F32}
    _follow_upcasts(graph, upcast)

    def rule(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        if not isinstance(op, p.Contraction) or b.node.outputs[0] not in upcast:
            return None
        if inputs[0].dtype != F32 or _multiplies_fp16(b.node):
            return None
        return b.emit(dataclasses.replace(op, operand_type=F32), *inputs)

    return rewrite(graph, rule) if upcast else graph


def _follow_upcasts(graph: Graph, upcast: set[Value]) -> None:
    """Adds the fp32 values that follow a Cast of the model. Importers' own casts do not count."""
    for node in graph.nodes:
        sources = list(node.inputs)
        for region in node.op.regions:
            pairs = zip(region.params, node.inputs, strict=True)
            upcast.update(param for param, value in pairs if value in upcast)
            _follow_upcasts(region, upcast)
            sources += region.results
        follows = not upcast.isdisjoint(sources) and not _averages_fp16(node)
        if follows or _is_explicit_upcast(node):
            upcast.update(value for value in node.outputs if value.dtype in (F32, F64))


def _is_explicit_upcast(node: Node) -> bool:
    is_requested = node.origin is not None and node.origin.is_cast
    return is_requested and isinstance(node.op, p.Cast) and node.inputs[0].dtype in SHORT_FLOATS


def _multiplies_fp16(node: Node) -> bool:
    """Whether it multiplies two fp16 activations, as attention's first product does.

    Models cast these up for the sake of the scores, which stay fp32 in any case. Rounding the
    operands then loses no range, and lets the attention be fused.
    """
    return isinstance(node.op, p.MatMul) and all(_was_fp16(_behind_views(x)) for x in node.inputs)


def _averages_fp16(node: Node) -> bool:
    """Whether it is attention's second product, on fp16 values.

    Its result is within their range, so the upcast of the scores ends here. PyTorch exports causal
    attention with an fp32 mask and no cast back, which would otherwise put the next layer in fp32.
    """
    if not isinstance(node.op, p.MatMul):
        return False
    weights, values = map(_behind_views, node.inputs)
    return _was_fp16(values) and is_softmax(weights)


def _behind_views(x: Value) -> Value:
    while isinstance(x.op, p.VIEWS):
        (x,) = x.inputs
    return x


def _was_fp16(x: Value) -> bool:
    return isinstance(x.op, p.Cast) and x.inputs[0].dtype == F16
