"""Checks the invariants that every pass must keep."""

from collections.abc import Iterable, Iterator

from compiler.errors import Category
from compiler.ir import primitives as p
from compiler.ir.dims import Symbol, symbols_of
from compiler.ir.graph import Graph, Node, expect
from compiler.ir.types import DType, arithmetic_type, is_float


def verify(graph: Graph, before: Graph | None = None) -> None:
    """Checks that values and symbols are defined before use, and that types follow the rules.

    `before` is the graph that a pass was given. Its precision must have survived in `graph`.
    """
    _verify_region(graph, ())
    if before is not None:
        _verify_precision_is_kept(before, graph)


def _verify_region(graph: Graph, outer: Iterable[Symbol]) -> None:
    values = set(graph.params)
    symbols = {*outer, *symbols_of(*(dim for value in graph.params for dim in value.shape))}
    for node in graph.nodes:
        op, name = node.op, _name(node)
        _check(values.issuperset(node.inputs), f"{name} uses a value before it is computed")
        _check(all(value.node is node for value in node.outputs), f"{name} has a foreign result")
        inferred = list(op.infer([value.type for value in node.inputs]))
        computed = [value.type.stored_as(value.dtype) for value in node.outputs]
        _check(inferred == computed, f"{name} is wrongly typed")
        _verify_precision(node)
        symbols.update(op.defines)
        if not op.regions:
            _check(node.symbols() <= symbols, f"{name} uses a symbol before it is bound")
        for region in op.regions:
            _check(len(region.params) == len(node.inputs), f"{name} lacks a capture")
            _verify_region(region, symbols | ({op.iteration} if isinstance(op, p.Loop) else set()))
        values.update(node.outputs)
    _check(values.issuperset(graph.results), "a result is never computed")
    _check(all(x.storage == x.dtype for x in graph.params), "a parameter is stored narrowed")


def _verify_precision(node: Node) -> None:
    op, name = node.op, _name(node)
    for value in node.outputs:
        if not _can_stand_for(value.storage, value.dtype):
            _check(False, f"{name} cannot store {value.type}")
    if isinstance(op, p.Contraction):
        dtype = node.inputs[0].dtype
        operand, sums = op.multiplied_as(dtype), op.accumulator_type
        _check(_can_stand_for(operand, dtype), f"{name} cannot multiply {dtype} as {operand}")
        is_wide = sums is None or (sums == arithmetic_type(sums) and _can_stand_for(dtype, sums))
        _check(is_wide, f"{name} cannot accumulate {dtype} in {sums}")


def _can_stand_for(narrow: DType, wide: DType) -> bool:
    is_narrower = narrow.itemsize < wide.itemsize and is_float(narrow) == is_float(wide)
    return narrow == wide or is_narrower


def _verify_precision_is_kept(before: Graph, after: Graph) -> None:
    """A pass may replace or remove nodes, so they are matched by the ONNX node they came from."""
    chosen = {place: choice for _, place, choice in _choices(before) if choice is not None}
    places = list(_choices(after))
    kept = {place for _, place, choice in places if choice is not None}
    kept.update(place for node in after.walk() for place in _kept_by_narrow_inputs(node))
    for node, place, _ in places:
        if place in chosen and place not in kept:
            _check(False, f"{_name(node)} has lost its {place[0]} type {chosen[place]}")


def _kept_by_narrow_inputs(node: Node) -> Iterator[tuple[object, ...]]:
    """A contraction of inputs that are already rounded may replace one that rounded them itself."""
    if isinstance(node.op, p.Contraction) and (sums := node.op.accumulator_type) is not None:
        if node.inputs[0].dtype != sums:
            yield "operand", node.origin, sums
        if node.outputs[0].type.narrowed is not None:
            yield "storage", node.origin, type(node.op), sums, True


def _choices(graph: Graph) -> Iterator[tuple[Node, tuple[object, ...], DType | None]]:
    """Each place that can hold a choice of precision, with the choice if one has been made."""
    for node in graph.walk():
        # A contraction that is given an accumulator type has another result: its unrounded sums.
        sums = node.op.accumulator_type if isinstance(node.op, p.Contraction) else None
        for value in node.outputs:
            place = ("storage", node.origin, type(node.op), value.dtype, sums is None)
            yield node, place, value.type.narrowed
        if isinstance(node.op, p.Contraction):
            dtype = node.inputs[0].dtype
            yield node, ("operand", node.origin, dtype), node.op.operand_type
            yield node, ("accumulator", node.origin, dtype), node.op.accumulator_type


def _name(node: Node) -> str:
    return f"{type(node.op).__name__} from {node.origin}"


def _check(invariant: bool, message: str) -> None:
    expect(invariant, message, Category.INTERNAL)
