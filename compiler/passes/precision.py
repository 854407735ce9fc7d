"""Decides what is fp16 in an fp16 program.

No type changes. Contractions are allowed to round their operands, and values are marked as fp16
*if they are stored*; whatever a kernel keeps in registers is fp32 either way.

Only activations between contractions are marked. What comes before the first or after the last is
pre- and post-processing, such as box decoding, of a range that nothing here knows.
"""

import dataclasses
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto

import numpy as np

from compiler.hardware.processors import usable_cores
from compiler.ir import primitives as p
from compiler.ir.folding import array_of, scalar_of
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, STRING, Array, DType, is_float
from compiler.passes.rewriting import PassContext, is_op

_LARGEST = 3e4
"""Half of fp16's range, so that there is room to add."""
_SMALLEST_SCALE = 1e-4
"""A tensor that is all smaller than this would lose digits in fp16's subnormals."""
_LEAST_FACTOR = 1e-5
"""Ordinary numbers times less than this are among fp16's last few subnormals."""
_SHALLOW = 4
_SMALLEST_TABLE = 4096
_PIECE_ELEMENTS = 1 << 19

_GROWING = (Op.EXP, Op.EXPM1, Op.POW, Op.SINH, Op.COSH, Op.TAN)
_TAMING = (Op.TANH, Op.SIGMOID, Op.ERF, Op.SIN, Op.COS, Op.ATAN, Op.LOG, Op.LOG1P)
_SENSITIVE = (Op.FLOOR, Op.CEIL, Op.ROUND, Op.SIN, Op.COS, Op.LOG)


class _Kind(Enum):
    OTHER = auto()
    ACTIVATION = auto()
    STATISTIC = auto()
    """A sum, or what was computed from sums alone. It may be large, and has few elements."""
    LARGE = auto()


def choose_precision(graph: Graph, context: PassContext) -> Graph:
    if not context.precision.is_reduced:
        return graph
    rounded: set[Node] = set()
    narrowed: set[Value] = set()
    _mark(graph, rounded, narrowed)
    return _with_types(graph, rounded, narrowed, context.precision.dtype)


def _mark(graph: Graph, rounded: set[Node], narrowed: set[Value]) -> None:
    for node in graph.nodes:
        for region in node.op.regions:
            _mark(region, rounded, narrowed)
    weights = {x for node in graph.nodes if _reads_weights(node) for x in node.inputs}
    (roundable, exact), unsuited = _roundable(graph), _unsuited(weights)
    rounded.update(_contractions_to_round(graph, exact, unsuited))
    narrowed.update(_values_to_narrow(graph, rounded, weights, roundable, unsuited))


def _contractions_to_round(graph: Graph, exact: set[Value], unsuited: set[Value]) -> Iterator[Node]:
    after_contraction: set[Value] = set()
    for node in graph.nodes:
        is_first = after_contraction.isdisjoint(node.inputs)
        if isinstance(node.op, p.Contraction) or not is_first:
            after_contraction.update(node.outputs)
        if isinstance(node.op, p.Conv | p.MatMul) and node.inputs[0].dtype == F32:
            # It is then no layer of a network, but makes indices, coordinates or angles.
            is_arithmetic = (is_first and node.outputs[0] in exact) or _is_shallow(node)
            in_range = unsuited.isdisjoint(node.inputs) and not any(map(_is_extreme, node.inputs))
            if in_range and not is_arithmetic and node.op.operand_type is None:
                yield node


def _values_to_narrow(
    graph: Graph,
    rounded: set[Node],
    weights: set[Value],
    roundable: set[Value],
    unsuited: set[Value],
) -> set[Value]:
    narrowed: set[Value] = set()
    kinds: dict[Value, _Kind] = {}
    for node in graph.nodes:
        if isinstance(node.op, p.Reduce) and _adds_unknown_mask(node, kinds):
            narrowed.discard(node.inputs[0])
        if len(node.outputs) == 1 and node.outputs[0].dtype == F32:
            (value,) = node.outputs
            if value in roundable and _is_embedding(node) and node.inputs[0] not in unsuited:
                kinds[value] = _Kind.ACTIVATION
                narrowed.update({node.inputs[0]} & roundable)
            elif value in unsuited:
                kinds[value] = _Kind.LARGE
            elif isinstance(node.op, p.Contraction):
                is_rounded = node in rounded or node.op.multiplied_as(F32) != F32
                kinds[value] = _Kind.ACTIVATION if is_rounded else _Kind.OTHER
            else:
                operands = [kinds.get(x, _Kind.OTHER) for x in node.inputs]
                kinds[value] = _kind(node, operands, weights)
            is_activation = kinds[value] is _Kind.ACTIVATION and not _is_extreme(value)
            on_host = node.op.host_only or any(x.dtype == STRING for x in node.inputs)
            if is_activation and value in roundable and not on_host:
                narrowed.add(value)
    return narrowed


def _is_shallow(node: Node) -> bool:
    """Whether it multiplies points or positions. So short a sum gains nothing from fp16."""
    if not isinstance(node.op, p.MatMul):
        return False
    x, w = (each.inputs[0] if isinstance(each.op, p.Pad) else each for each in node.inputs)
    return any(isinstance(n, int) and n <= _SHALLOW for n in (x.shape[-1], w.shape[-2]))


def _is_extreme(x: Value, depth: int = 6) -> bool:
    """Whether it is an exponential, a sum of squares, or scaled out of fp16's range."""
    if not depth:
        return False
    if isinstance(x.op, (*p.VIEWS, p.Pad)):
        return _is_extreme(x.inputs[0], depth - 1)
    if is_op(x.op, Op.ADD):
        return all(_is_extreme(each, depth - 1) for each in x.inputs)
    if not is_op(x.op, Op.MUL):
        return is_op(x.op, Op.EXP)
    factors = [abs(factor) for each in x.inputs if (factor := scalar_of(each))]
    return x.inputs[0] is x.inputs[1] or not all(_LEAST_FACTOR <= n <= _LARGEST for n in factors)


def _adds_unknown_mask(reduction: Node, kinds: dict[Value, _Kind]) -> bool:
    """Whether a softmax begins here, on scores plus something from outside such as -1e9."""
    (scores,) = reduction.inputs
    if reduction.op != p.Reduce(Op.MAX, (scores.rank - 1,)) or not is_op(scores.op, Op.ADD):
        return False
    outside = (x for x in scores.inputs if kinds.get(x, _Kind.OTHER) is _Kind.OTHER)
    return any(array_of(x) is None for x in outside)


def _roundable(graph: Graph) -> tuple[set[Value], set[Value]]:
    """The values that lead to a contraction, and on the way neither out nor to something that
    magnifies rounding; and those that do lead to such a thing."""
    leads: set[Value] = set()
    exact: set[Value] = set()
    for node in reversed(graph.nodes):
        floats = [value for value in node.inputs if is_float(value.dtype)]
        if isinstance(node.op, p.Contraction):
            leads.update(floats)
            continue
        if not leads.isdisjoint(node.outputs):
            leads.update(floats)
        if isinstance(node.op, p.NonMaxSuppression | p.Suppress):
            exact.add(node.inputs[0])
        elif isinstance(node.op, p.RoiAlign) and exact.isdisjoint(node.outputs):
            exact.add(node.inputs[1])
        elif _magnifies(node) or not exact.isdisjoint(node.outputs):
            exact.update(floats)
    return leads - exact - set(graph.results), exact


def _magnifies(node: Node) -> bool:
    to_integer = isinstance(node.op, p.Cast) and not is_float(node.op.dtype)
    return to_integer or isinstance(node.op, p.Bitcast) or is_op(node.op, *_SENSITIVE)


def _kind(node: Node, operands: list[_Kind], weights: set[Value]) -> _Kind:
    op = node.op
    if isinstance(op, p.Constant):
        may_mask = node.outputs[0] not in weights
        return _Kind.LARGE if may_mask and _magnitude(op.array) > _LARGEST else _Kind.OTHER
    if op.regions:
        return _Kind.OTHER
    if isinstance(op, p.RoiAlign):
        return operands[0]
    if isinstance(op, p.Reduce) or (isinstance(op, p.Scatter) and op.op):
        return _Kind.STATISTIC
    if is_op(op, *_TAMING) or (is_op(op, Op.DIV) and operands[1] is _Kind.STATISTIC):
        return _Kind.ACTIVATION if operands[0] is _Kind.LARGE else operands[0]
    if _Kind.LARGE in operands:
        return _Kind.LARGE
    if _Kind.ACTIVATION not in operands:
        return _Kind.STATISTIC if _Kind.STATISTIC in operands else _Kind.OTHER
    squares = is_op(op, Op.MUL) and node.inputs[0] is node.inputs[1]
    if squares or is_op(op, *_GROWING) or isinstance(op, p.Cumulative):
        return _Kind.LARGE
    return _Kind.ACTIVATION


def _is_embedding(node: Node) -> bool:
    table = array_of(node.inputs[0]) if isinstance(node.op, p.Take) else None
    return table is not None and table.size >= _SMALLEST_TABLE


def _unsuited(operands: set[Value]) -> set[Value]:
    """The fp32 constants among `operands` whose scale fp16 cannot hold.

    This reads every weight, so all cores share it, in pieces that fit their caches.
    """
    arrays = {x: array for x in operands if x.dtype == F32 and (array := array_of(x)) is not None}
    pieces = [(x, piece) for x, array in arrays.items() for piece in _pieces(array)]
    largest = dict.fromkeys(arrays, 0.0)
    with ThreadPoolExecutor(usable_cores(None)) as threads:
        found = threads.map(_magnitude, (piece for _, piece in pieces))
        for (x, _), magnitude in zip(pieces, found, strict=True):
            largest[x] = max(largest[x], magnitude)
    return {x for x, size in largest.items() if size and not _SMALLEST_SCALE <= size <= _LARGEST}


def _reads_weights(node: Node) -> bool:
    return isinstance(node.op, p.Conv | p.MatMul) or _is_embedding(node)


def _pieces(array: Array) -> list[Array]:
    as_stored = array.transpose(np.argsort(array.strides)[::-1])
    return np.array_split(as_stored, min(array.size // _PIECE_ELEMENTS, len(as_stored)) or 1)


def _magnitude(array: Array) -> float:
    """The largest finite element, without its sign."""
    ends = -float(array.min(initial=0)), float(array.max(initial=0))
    return max(ends) if np.isfinite(ends).all() else _magnitude(array[np.isfinite(array)])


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
