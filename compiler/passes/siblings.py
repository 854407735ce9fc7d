"""Multiplies one input by several weights in one product, as attention's Q, K and V are."""

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir import primitives as p
from compiler.ir.folding import array_of
from compiler.ir.graph import Graph, Node, Primitive, Value
from compiler.ir.primitives import Op
from compiler.passes.range_analysis.constants import sampled_magnitude
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite, with_constant


@dataclass(frozen=True)
class _Projection:
    """A product with constant weights, in the old graph."""

    weights: Value
    bias: Value | None
    result: Value


def merge_sibling_matmuls(graph: Graph, context: PassContext) -> Graph:
    """Each column is computed as before, so no infinity or NaN passes between siblings.

    Precondition: they have the same operand type, and none has weights too small for the precision.
    The merged weights get one type, which the largest of them decide.
    """
    merged: dict[Value, Value] = {}
    seen: set[Node] = set()

    def rule(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        (old,) = b.node.outputs
        if isinstance(op, p.MatMul) and b.node not in seen:
            users = b.old_users[b.node.inputs[0]]
            alike = (n for n in users if n and n.op == op and _has_ordinary_weights(n, context))
            family = {n: each for n in alike if (each := _projection(b, n, b.node.inputs[0]))}
            if len(family) > 1 and b.node in family:
                merged.update(_merge(b, inputs[0], list(family.values())))
                seen.update(family)
        return merged.get(old)

    return rewrite(graph, rule)


def _has_ordinary_weights(node: Node, context: PassContext) -> bool:
    weights, precision = array_of(node.inputs[1]), context.precision
    if weights is None or not precision.is_reduced or weights.dtype == precision.dtype:
        return True
    return not 0 < sampled_magnitude(weights) < precision.smallest


def _projection(b: Rewriter, node: Node, source: Value) -> _Projection | None:
    if not isinstance(node.op, p.MatMul) or node.inputs[0] is not source:
        return None
    weights, result, bias = node.inputs[1], node.outputs[0], None
    if not isinstance(weights.op, p.Constant) or weights.rank != 2:
        return None
    user, *others = b.old_users[result]
    if user and not others and is_op(user.op, Op.ADD) and (pair := with_constant(user.inputs)):
        if not pair[1].shape[-1:] == (pair[1].size,) == result.shape[-1:]:
            return None
        result, bias = user.outputs[0], pair[1]
    # Any user but a view would have been the GEMM's epilogue, and would now need a kernel of its
    # own.
    if all(user and isinstance(user.op, p.VIEWS) for user in b.old_users[result]):
        return None if _enters_a_region(b, result) else _Projection(weights, bias, result)
    return None


def _enters_a_region(b: Rewriter, x: Value) -> bool:
    """A loop or a branch needs a dense copy, which the epilogue of a GEMM of its own can store."""
    users = [user for user in b.old_users.get(x, ()) if user]
    views = (user.outputs[0] for user in users if isinstance(user.op, p.VIEWS))
    return any(user.op.regions for user in users) or any(_enters_a_region(b, y) for y in views)


def _merge(b: Rewriter, x: Value, family: list[_Projection]) -> dict[Value, Value]:
    def again(constant: Value) -> Value:
        assert constant.op is not None
        return b.emit(constant.op)

    widths = [each.weights.shape[1] for each in family]
    product = b.matmul(x, b.concat([again(each.weights) for each in family], 1))
    if any(each.bias for each in family):
        biases = [
            b.reshape(again(each.bias), [n]) if each.bias else b.full([n], 0, x.dtype)
            for each, n in zip(family, widths, strict=True)
        ]
        product = b.add(product, b.concat(biases, 0))
    return {
        each.result: b.slice(product, -1, sum(widths[:i]), widths[i])
        for i, each in enumerate(family)
    }
