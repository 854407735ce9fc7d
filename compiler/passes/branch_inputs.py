"""Moves the reshaping of a branch's inputs into the branch.

A buffer has one shape, so an input that is reshaped on its way into an If would be copied. A merged
decoder would copy all of its caches in every step, because the importer reshapes inputs to match
each other. Inside the branch, the same Reshape is a view.
"""

from collections.abc import Sequence

from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.graph import Graph, Primitive, Value
from compiler.passes.rewriting import PassContext, rewrite


def reshape_inside_branches(graph: Graph, context: PassContext) -> Graph:
    """It is exact, and has no precondition."""
    has_branch = any(isinstance(node.op, p.If) for node in graph.walk())
    return rewrite(graph, regions=_with_sources) if has_branch else graph


def _with_sources(b: Builder, op: Primitive, inputs: Sequence[Value]) -> Sequence[Value] | None:
    sources = [_parameter_behind(x) for x in inputs]
    if not isinstance(op, p.If) or sources == list(inputs):
        return None
    return b.emit_all(op.with_regions([_taking(arm, sources) for arm in op.regions]), *sources)


def _parameter_behind(x: Value) -> Value:
    """The parameter of which `x` is a Reshape, or else `x`."""
    source = x
    while isinstance(source.op, p.Reshape):
        (source,) = source.inputs
    return source if source.node is None else x


def _taking(arm: Graph, sources: Sequence[Value]) -> Graph:
    """`arm` with parameters of the types of `sources`, which it reshapes as far in as it can."""
    b, params = Builder(), [Value(x.type) for x in sources]
    new = {
        old: x if x.shape == old.shape else b.emit(p.Reshape(old.shape), x)
        for old, x in zip(arm.params, params, strict=True)
    }
    for node in arm.nodes:
        b.origin, inputs = node.origin, tuple(new[x] for x in node.inputs)
        outputs = node.op.regions and _with_sources(b, node.op, inputs)
        new.update(zip(node.outputs, outputs or b.copy(node, inputs), strict=True))
    return b.finish(params, [new[x] for x in arm.results])
