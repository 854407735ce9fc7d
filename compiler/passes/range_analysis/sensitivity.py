"""The backward half of the range analysis: which values need more than 16 bits for their users."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import Flag, auto

from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Node, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import BYTES, F16, F32, I32, is_float
from compiler.passes.range_analysis.magnitudes import Range, Source, is_square
from compiler.passes.requantisation import unsaturated
from compiler.passes.rewriting import is_op


class Use(Flag):
    """What a value leads to. Only `LOGARITHM` and `SPECTRUM` reach back through a contraction."""

    NONE = 0
    OPERAND = auto()
    """An operand of a contraction."""
    DIGITS = auto()
    """Something that magnifies rounding errors: an integer, a rounding, a sine, a cosine, a
    logarithm or the box of a detector. Or something that the model explicitly computes in fp32."""
    SCORES = auto()
    """A softmax, whose result depends on differences between scores that may be large."""
    SUM_OR_RATIO = auto()
    """A reduction that adds, or a division by a square, through views and casts alone."""
    DISTANCE = auto()
    """A sum or difference with a squared norm, through sums and scales alone. In
    `|x|**2 - 2 * x @ c + |c|**2` the terms nearly cancel where `x` is near `c`."""
    SCALED_DOWN = auto()
    """A constant factor so small that the value must be large for the result to be ordinary."""
    LOGARITHM = auto()
    """A logarithm, through sums, scales and ratios alone, so that its small elements matter too."""
    SPECTRUM = auto()
    """A logarithm of its power or amplitude, through linear steps alone. A rounding error in a
    large element would then drown the quiet bins."""
    BYTES = auto()
    """The 8-bit operand of a later layer, through its quantiser's zero point and saturation alone.
    That keeps fewer digits than a 16-bit float has, so its rounding magnifies nothing."""


_MOVES = (*p.VIEWS, p.Pad, p.Concat, p.UpdateSlice, p.Take, p.Cast)
_MAGNIFYING = (Op.FLOOR, Op.CEIL, Op.ROUND, Op.SIN, Op.COS, Op.LOG)
_TINY_FACTOR = 2**-12


def find_uses(graph: Graph, ranges: Mapping[Value, Range]) -> defaultdict[Value, Use]:
    """The uses of every float value. Each region is followed by itself."""
    uses: defaultdict[Value, Use] = defaultdict(lambda: Use.NONE)
    for node in reversed(list(graph.walk())):
        later = Use.NONE
        for value in node.outputs:
            later |= uses[value]
        for value, use in _uses_of_inputs(node, later, ranges):
            if is_float(value.dtype):
                uses[value] |= use
            elif value.dtype in (*BYTES, I32):
                uses[value] |= use & Use.OPERAND
    return uses


def _uses_of_inputs(
    node: Node, later: Use, ranges: Mapping[Value, Range]
) -> Iterator[tuple[Value, Use]]:
    op, use = node.op, Use.NONE
    if later & (Use.LOGARITHM | Use.SPECTRUM):
        use = spectral_use(node, later, ranges)
    if isinstance(op, p.Attention):
        yield from ((value, Use.OPERAND) for value in node.inputs[:3])
        yield from ((value, Use.SCORES) for value in node.inputs[3:])
    elif isinstance(op, p.Contraction):
        use |= Use.DIGITS if op.operand_type == F32 else Use.OPERAND
    elif isinstance(op, p.Cast) and op.dtype == F16 and node.origin and node.origin.is_cast:
        # The model rounds the value here, so it is not to be rounded any earlier.
        use |= later & Use.DIGITS
    elif isinstance(op, p.NonMaxSuppression | p.Suppress):
        use |= later & Use.OPERAND
        yield node.inputs[0], Use.DIGITS
    else:
        use |= later & (Use.OPERAND | Use.DIGITS)
        if isinstance(op, p.RoiAlign):
            yield node.inputs[1], Use.DIGITS
        if _quantises_operand(node, later, ranges):
            use |= Use.NONE if is_op(op, Op.ROUND) else Use.BYTES
        elif _magnifies(node):
            use |= Use.DIGITS
        if is_op(op, Op.LOG, Op.LOG1P):
            use |= Use.LOGARITHM
        if _subtracts_peak(node, ranges) or (later & Use.SCORES and _keeps_scores(node, ranges)):
            use |= Use.SCORES
        if _sums_or_divides(node, ranges):
            use |= Use.SUM_OR_RATIO
        elif isinstance(op, (*p.VIEWS, p.Cast)):
            use |= later & Use.SUM_OR_RATIO
        if _adds_squared_norm(node, ranges) or (Use.DISTANCE in later and _is_linear(node, ranges)):
            use |= Use.DISTANCE
        if _scales_down(node, ranges) or (Use.SCALED_DOWN in later and _keeps_magnitude(op)):
            use |= Use.SCALED_DOWN
    yield from ((value, use) for value in node.inputs)


def _quantises_operand(node: Node, later: Use, ranges: Mapping[Value, Range]) -> bool:
    """Whether it helps to quantise an activation, or its zero point, for a contraction."""
    if isinstance(node.op, p.Cast) and node.op.dtype in BYTES and Use.OPERAND in later:
        (x,) = node.inputs
        return ranges[x].source >= Source.STATISTIC and unsaturated(x, node.op.dtype) is not None
    return Use.BYTES in later and is_op(node.op, Op.MIN, Op.MAX, Op.ADD, Op.ROUND)


def _magnifies(node: Node) -> bool:
    to_integer = isinstance(node.op, p.Cast) and not is_float(node.op.dtype)
    return to_integer or isinstance(node.op, p.Bitcast) or is_op(node.op, *_MAGNIFYING)


def _sums_or_divides(node: Node, ranges: Mapping[Value, Range]) -> bool:
    if isinstance(node.op, p.Reduce | p.WindowReduce):
        return node.op.op is Op.ADD
    return is_op(node.op, Op.DIV) and ranges[node.inputs[1]].is_wide


def _adds_squared_norm(node: Node, ranges: Mapping[Value, Range]) -> bool:
    """Whether it adds a sum of squares to a layer's result, or subtracts one from the other."""
    if not is_op(node.op, Op.ADD, Op.SUB):
        return False
    norm, other = sorted((ranges[x] for x in node.inputs), key=lambda x: x.source)
    return norm.source is Source.STATISTIC and norm.is_wide and other.source is Source.ACTIVATION


def _is_linear(node: Node, ranges: Mapping[Value, Range]) -> bool:
    if is_op(node.op, Op.MUL, Op.DIV):
        return any(ranges[x].source <= Source.SIZE for x in node.inputs)
    return isinstance(node.op, _MOVES) or is_op(node.op, Op.ADD, Op.SUB, Op.NEG)


def _scales_down(node: Node, ranges: Mapping[Value, Range]) -> bool:
    if not is_op(node.op, Op.MUL, Op.DIV):
        return False
    factor, data = sorted((ranges[x] for x in node.inputs), key=lambda x: x.source)
    result = ranges[node.outputs[0]].estimate
    return factor.source is Source.CONSTANT and 0 < result < data.estimate * _TINY_FACTOR


def _keeps_magnitude(op: Primitive) -> bool:
    return isinstance(op, (*_MOVES, p.WindowReduce)) or is_op(op, Op.ADD, Op.SUB, Op.MAX)


def _subtracts_peak(node: Node, ranges: Mapping[Value, Range]) -> bool:
    """Whether it is the `exp(x - statistic)` of a softmax or a log-sum-exp."""
    if not is_op(node.op, Op.EXP):
        return False
    (shifted,) = node.inputs
    while isinstance(shifted.op, p.Cast):
        (shifted,) = shifted.inputs
    return is_op(shifted.op, Op.SUB) and ranges[shifted.inputs[1]].source is Source.STATISTIC


def _keeps_scores(node: Node, ranges: Mapping[Value, Range]) -> bool:
    """Scales, masks and caps do. A normalisation makes its input's magnitude irrelevant."""
    if is_op(node.op, Op.MUL, Op.DIV):
        return all(ranges[x].source is not Source.STATISTIC for x in node.inputs)
    return isinstance(node.op, (p.Elementwise, *_MOVES))


def spectral_use(node: Node, later: Use, ranges: Mapping[Value, Range]) -> Use:
    """Carries a logarithm's needs back to the squares under it, and those on to the signal."""
    op, operands = node.op, [ranges[value] for value in node.inputs]
    use = later & (Use.LOGARITHM | Use.SPECTRUM)
    if is_square(node) or is_op(op, Op.ABS):
        return Use.SPECTRUM if Use.LOGARITHM in use else Use.NONE
    if _is_linear(node, ranges):
        return use
    if isinstance(op, p.Conv | p.MatMul):
        is_filter_bank = _is_filter_bank(*operands) or _is_filter_bank(*reversed(operands))
        return use if is_filter_bank else use & Use.SPECTRUM
    if is_op(op, Op.MIN, Op.MAX, Op.SQRT, Op.POW, Op.SELECT, Op.DIV):
        return use & Use.LOGARITHM
    return use & Use.LOGARITHM if isinstance(op, p.Reduce | p.WindowReduce) else Use.NONE


def _is_filter_bank(energies: Range, weights: Range) -> bool:
    """Its weights are an input, or are not negative except for rounding errors."""
    is_positive = weights.bounds.low >= -1e-3 * weights.estimate
    return energies.bounds.low >= 0 and (is_positive or weights.source is Source.INPUT)
