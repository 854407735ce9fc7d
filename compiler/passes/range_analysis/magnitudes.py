"""The forward half of the range analysis: how large each value may become.

Proved bounds are useless in a network, because the worst case grows with every layer. So next to
its bounds, each value has an estimate, which rests on one assumption: a float input, and a layer's
result on operands that fit, is an *ordinary activation*, which fits a 16-bit type. Everything else
follows from evidence in the graph: types, constants, sums, squares and exponentials.

A wrong estimate never changes what the graph means. One that is too large costs speed, and one
that is too small lets a value overflow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.folding import array_of, scalar_of
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.precision import Precision
from compiler.ir.primitives import Op
from compiler.ir.types import F16, F32, F64, STRING, is_float, is_integer, value_range
from compiler.passes.range_analysis import constants, intervals
from compiler.passes.range_analysis.intervals import Interval
from compiler.passes.ranges import guess_size
from compiler.passes.rewriting import is_op

ORDINARY = 8.0
"""The estimate for an ordinary activation: a few standard deviations of normalised data."""
_RAW = 2.0**20
"""The estimate for data in its own units, such as prices and counts."""
_LONG_SUM = 64 * ORDINARY
"""A statistic that is larger is a sum of many terms, which may overflow although they fit."""
_SMALLEST_EMBEDDING = 4096
_TABULAR_DOMAIN = "ai.onnx.ml"
_EXPONENTIAL = (Op.EXP, Op.EXPM1, Op.SINH, Op.COSH, Op.TAN)


class Source(IntEnum):
    """Where a value comes from. One with several operands has the greatest of their sources."""

    CONSTANT = auto()
    """It is known at compile time."""
    SIZE = auto()
    """It depends on the inputs' sizes alone, as counts, positions and interpolation weights do."""
    INDEX = auto()
    """It comes from inputs of 32-bit or 64-bit integers: token ids, masks, positions or counts."""
    INPUT = auto()
    """It comes from any other input, and has passed through no contraction."""
    STATISTIC = auto()
    """It is a reduction, or is computed from reductions alone."""
    ACTIVATION = auto()
    """It follows a contraction or an embedding."""


@dataclass(frozen=True, slots=True)
class Range:
    source: Source
    estimate: float = ORDINARY
    """The largest finite magnitude to expect."""
    bounds: Interval = Interval()  # noqa: RUF009 (it is immutable)
    is_wide: bool = False
    """Whether it grows faster than the activations do, as their squares and exponentials do. It
    may then overflow although they fit."""
    offset: float = 0
    """The mean magnitude of the constants that have been added to it."""

    def fits(self, precision: Precision) -> bool:
        """Whether the precision's type neither overflows nor underflows on it."""
        in_range = precision.smallest <= self.estimate <= precision.largest or not self.estimate
        is_long_sum = self.source is Source.STATISTIC and self.estimate > _LONG_SUM
        return in_range and not self.is_wide and not is_long_sum

    @property
    def has_large_mean(self) -> bool:
        """Whether 16 bits would be spent on its mean, and leave too few for its variation."""
        return self.offset > 4 * ORDINARY


def estimate_ranges(graph: Graph, precision: Precision) -> dict[Value, Range]:
    """The range of every value, in regions too. `precision` says which operands fit."""
    analysis = _Analysis(graph, precision)
    is_tabular = any(_is_tabular(node) for node in graph.walk())
    analysis.run(graph, [_of_input(value, is_tabular) for value in graph.params])
    return analysis.ranges


def is_embedding(node: Node) -> bool:
    if not isinstance(node.op, p.Take):
        return False
    table = node.inputs[0]
    if isinstance(table.op, p.Transpose):
        return isinstance(table.inputs[0].op, p.BlockDecode)
    return isinstance(table.op, p.Constant) and table.op.array.size >= _SMALLEST_EMBEDDING


def is_square(node: Node) -> bool:
    return is_op(node.op, Op.MUL) and node.inputs[0] is node.inputs[1]


def _is_tabular(node: Node) -> bool:
    return node.origin is not None and node.origin.domain == _TABULAR_DOMAIN


def _of_input(value: Value, in_tabular_model: bool) -> Range:
    if value.dtype == STRING:
        return Range(Source.INPUT)
    if is_float(value.dtype):
        has_features = value.dtype == F64 or (value.dtype == F32 and in_tabular_model)
        return Range(Source.INPUT, _RAW if has_features and value.rank <= 2 else ORDINARY)
    bounds = Interval(*value_range(value.dtype))
    source = Source.INDEX if value.dtype.itemsize > 2 else Source.INPUT
    return Range(source, min(bounds.magnitude, _RAW), bounds)


class _Analysis:
    def __init__(self, graph: Graph, precision: Precision) -> None:
        self.precision = precision
        self.ranges: dict[Value, Range] = {}
        sources = (node.outputs[0] for node in graph.walk() if isinstance(node.op, p.Constant))
        measured = constants.extremes(value for value in sources if value.dtype != STRING)
        for value, (bounds, largest) in measured.items():
            self.ranges[value] = Range(Source.CONSTANT, largest, bounds)

    def run(self, graph: Graph, params: Sequence[Range]) -> list[Range]:
        self.ranges.update(zip(graph.params, params, strict=True))
        for node in graph.nodes:
            if _is_tabular(node):
                self.ranges.update({x: _as_feature(self.ranges[x]) for x in node.inputs})
            operands = [self.ranges[value] for value in node.inputs]
            if node.op.regions:
                self.ranges.update(zip(node.outputs, self._regions(node, operands), strict=True))
            elif node.outputs and node.outputs[0] not in self.ranges:
                result = self._within_bounds(node, self._result(node, operands))
                self.ranges.update(dict.fromkeys(node.outputs, result))
        return [self.ranges[value] for value in graph.results]

    def _regions(self, node: Node, operands: list[Range]) -> list[Range]:
        if not isinstance(node.op, p.Loop):
            arms = (self.run(region, operands) for region in node.op.regions)
            return [_one_of(results) for results in zip(*arms, strict=True)]
        # The body is analysed once, so nothing is known of a carried value's bounds.
        initial, captures = operands[: node.op.carried], operands[node.op.carried :]
        carried = [Range(Source.ACTIVATION, max(x.estimate, ORDINARY)) for x in initial]
        results = self.run(node.op.body, [*carried, *captures])[1:]
        return [replace(x, bounds=Interval()) for x in results]

    def _within_bounds(self, node: Node, x: Range) -> Range:
        """What is proved overrides what is estimated. An exponential may still underflow."""
        limit = x.bounds.magnitude
        if x.is_wide and limit <= self.precision.largest and not is_op(node.op, Op.EXP):
            x = replace(x, is_wide=False)
        return x if x.estimate <= limit else replace(x, estimate=limit)

    def _result(self, node: Node, operands: list[Range]) -> Range:
        op = node.op
        match op:
            case p.Elementwise():
                return _elementwise(node, op.op, operands)
            case p.Cast():
                return _cast(node, operands[0])
            case p.Conv() | p.MatMul():
                return self._contraction(node, *operands)
            case p.Attention():
                total_weight = op.weight_steps[0] if op.weight_steps else 1
                return Range(Source.ACTIVATION, operands[2].estimate * total_weight)
            case p.Reduce():
                count = dims.product(node.inputs[0].shape[axis] for axis in op.axes)
                return replace(_combined(op.op, operands[0], count), source=Source.STATISTIC)
            case p.Cumulative():
                total = _combined(op.op, operands[0], node.inputs[0].shape[-1])
                return replace(total, source=Source.STATISTIC)
            case p.WindowReduce():
                return _combined(op.op, operands[0], dims.product(op.window.size))
            case p.Scatter() if op.op:
                return Range(Source.STATISTIC, _one_of(operands[::2]).estimate)
            case p.Scatter():
                return _one_of(operands[::2])
            case p.UpdateSlice():
                return _one_of(operands[:2])
            case p.Concat() | p.Pad() | p.Reserve():
                return _one_of(operands)
            case p.Take() if is_embedding(node):
                return replace(operands[0], source=Source.ACTIVATION)
            case p.Take() | p.RoiAlign():
                data = operands[0]
                source = max(data.source, min(operands[1].source, Source.INDEX))
                return replace(data, source=source) if data.source <= Source.SIZE else data
            case p.BlockDecode():
                steps = operands[2].estimate if op.has_codebook else 2 ** (op.bits - 1)
                return Range(Source.CONSTANT, operands[1].estimate * steps)
            case p.Iota():
                return Range(Source.SIZE, _typical(op.length), Interval(0))
            case p.Sizes():
                is_positive = all(dims.bounds(size)[0] >= 0 for size in op.values)
                bounds = Interval(0) if is_positive else Interval()
                return Range(Source.SIZE, max(map(_typical, op.values), default=0), bounds)
        if isinstance(op, p.VIEWS):
            return operands[0]
        return Range(max((x.source for x in operands), default=Source.CONSTANT))

    def _contraction(self, node: Node, x: Range, w: Range) -> Range:
        assert isinstance(node.op, p.Contraction)
        source = (
            Source.CONSTANT if max(x.source, w.source) is Source.CONSTANT else Source.ACTIVATION
        )
        bounds = intervals.sum_of_many(intervals.apply(Op.MUL, [x.bounds, w.bounds]))
        # A sum of terms of one sign keeps their range: a filter bank's result is still a power.
        is_wide = (x.is_wide or w.is_wide) and bounds.low >= 0
        if bounds.low >= 0 and not _counts_steps(node):
            is_wide = is_wide or _gain(node) * ORDINARY > _LONG_SUM
        if isinstance(node.op, p.MatMul) and _multiplies_data(node, x, w):
            # Scores and Gram matrices grow as squares do. An average by probabilities does not.
            is_wide = is_wide or (min(x.estimate, w.estimate) > 1 and not _counts_steps(node))
        weights, is_first = array_of(node.inputs[1]), x.source <= Source.INPUT
        is_raw = is_first and x.estimate > self.precision.largest / 8
        if (
            x.fits(self.precision)
            and w.fits(self.precision)
            and not (is_raw or _counts_steps(node))
        ):
            estimate = ORDINARY
        elif weights is None:
            is_exact = _counts_steps(node)
            estimate = x.estimate * w.estimate if is_exact else max(x.estimate, w.estimate)
        else:
            shape = weights.shape
            depth = math.prod(shape[1:]) if isinstance(node.op, p.Conv) else shape[-2]
            # Raw data often has one sign, so that its terms add up. Activations' terms cancel.
            power = 1 if is_raw else 2
            estimate = x.estimate * constants.mean_magnitude(weights, power) * depth ** (1 / power)
        return Range(source, estimate, bounds, is_wide)


def _multiplies_data(node: Node, x: Range, w: Range) -> bool:
    """Whether neither operand of a matmul is a layer's weights.

    A model may take its weights as inputs, but those are one matrix for the whole batch.
    """
    is_batched = all(map(_has_batch_axis, node.inputs))
    return min(x.source, w.source) >= (Source.INPUT if is_batched else Source.STATISTIC)


def _has_batch_axis(operand: Value) -> bool:
    """The importer reshapes a batch of one matrix to that matrix."""
    return (operand.inputs[0] if isinstance(operand.op, p.Reshape) else operand).rank > 2


def _gain(node: Node) -> float:
    """The mean sum of the constant factors in one result of a contraction, or 0 without any."""
    x, w = node.inputs
    factors = next((each for each in map(array_of, (w, x)) if each is not None), None)
    if factors is None or not factors.size:
        return 0
    depth = dims.product(w.shape[1:]) if isinstance(node.op, p.Conv) else x.shape[-1]
    return constants.mean_magnitude(factors) * _typical(depth)


def _counts_steps(node: Node) -> bool:
    """Whether a contraction multiplies quantised integers, whose scale is applied after it."""
    assert isinstance(node.op, p.Contraction)
    w, weights = node.inputs[1], array_of(node.inputs[1])
    is_shortened = node.op.multiplied_as(w.dtype) != w.dtype
    return is_shortened or is_integer(w.dtype if weights is None else weights.dtype)


def expects_raw_features(node: Node, x: Range, precision: Precision) -> bool:
    """Whether a first layer's weights for some input feature are all too small for the precision.

    The feature is then large to match. Weights that training has decayed to nothing do not count.
    """
    weights = array_of(node.inputs[1])
    if x.source > Source.INPUT or weights is None or weights.dtype != F32:
        return False
    largest = constants.largest_along(
        weights, 1 if isinstance(node.op, p.Conv) else weights.ndim - 2
    )
    return bool(((largest < precision.smallest) & (largest > precision.smallest**3)).any())


def _as_feature(x: Range) -> Range:
    """An input that an operator of classical machine learning reads is in its own units."""
    if x.source is not Source.INPUT:
        return x
    return replace(x, estimate=max(x.estimate, min(_RAW, x.bounds.magnitude)))


def _typical(dim: Dim) -> float:
    return abs(guess_size(dim))


def _one_of(parts: Sequence[Range]) -> Range:
    """The range of a value that has elements of each of `parts`."""
    return Range(
        max(x.source for x in parts),
        max(x.estimate for x in parts),
        intervals.hull([x.bounds for x in parts]),
        any(x.is_wide for x in parts),
        max(x.offset for x in parts),
    )


def _combined(op: Op, x: Range, count: Dim) -> Range:
    """The range of a reduction of `count` elements."""
    if op is Op.ADD:
        bounds = intervals.sum_of_many(x.bounds)
        return Range(x.source, x.estimate * _typical(count), bounds, x.is_wide)
    return Range(x.source, x.estimate, is_wide=True) if op is Op.MUL else x


def _cast(node: Node, x: Range) -> Range:
    (value,) = node.outputs
    if value.dtype == STRING or node.inputs[0].dtype == STRING:
        return Range(x.source)
    if not is_float(value.dtype):
        limits = Interval(*value_range(value.dtype))
        is_inside = limits.low <= x.bounds.low and x.bounds.high <= limits.high
        keeps_values = is_inside and not is_float(node.inputs[0].dtype)
        return Range(x.source, max(x.estimate, 1), x.bounds if keeps_values else limits)
    if value.dtype == F16 and node.origin and node.origin.is_cast and x.source > Source.INPUT:
        # By casting it, the model's author says that it is an ordinary activation from here on.
        return Range(x.source, min(x.estimate, ORDINARY), x.bounds)
    return x


def _elementwise(node: Node, op: Op, operands: list[Range]) -> Range:
    source, (x, *others) = max(each.source for each in operands), operands
    bounds = intervals.apply(op, [each.bounds for each in operands])
    if source is Source.STATISTIC and any(each.source is Source.INPUT for each in operands):
        # An input that is combined with its own statistics is still an input.
        source = Source.INPUT
    match op:
        case Op.ADD | Op.SUB:
            return _sum(node, source, bounds, *operands)
        case Op.MUL if is_square(node):
            return Range(source, x.estimate * x.estimate, intervals.square(x.bounds), is_wide=True)
        case Op.MUL:
            return _product(source, bounds, *operands)
        case Op.DIV:
            return _quotient(node, source, bounds, *operands)
        case Op.MIN | Op.MAX:
            return replace(_one_of(operands), estimate=_extreme(op, *operands), bounds=bounds)
        case Op.SELECT:
            return replace(_one_of(others), source=source)
        case Op.NEG | Op.ABS | Op.FLOOR | Op.CEIL | Op.ROUND | Op.REM:
            return replace(x, source=source, bounds=bounds)
        case Op.SQRT:
            return Range(source, math.sqrt(x.estimate), bounds)
        case Op.POW:
            exponent = scalar_of(node.inputs[1])
            if exponent is None or not math.isfinite(exponent):
                return Range(source, ORDINARY, bounds, is_wide=True)
            digits = exponent * math.log10(x.estimate or 1)
            return Range(source, 10 ** min(digits, 300), bounds, is_wide=exponent > 1)
    return Range(source, ORDINARY, bounds, is_wide=op in _EXPONENTIAL)


def _sum(node: Node, source: Source, bounds: Interval, x: Range, y: Range) -> Range:
    """The estimate is the larger one and not the sum, which would grow along a residual stream."""
    first, second = node.inputs
    offset = max(x.offset, y.offset)
    if is_op(node.op, Op.SUB) and y.source is Source.STATISTIC:
        offset = 0
        if isinstance(second.op, p.Reduce) and (second.op.op, second.inputs) == (Op.MAX, (first,)):
            bounds = Interval(high=0)
    elif is_op(node.op, Op.SUB) and is_op(second.op, Op.FLOOR) and second.inputs == (first,):
        bounds = Interval(0, 1)
    elif source is Source.ACTIVATION:
        for value, each in zip(node.inputs, (x, y), strict=True):
            if each.estimate > ORDINARY and (array := array_of(value)) is not None:
                offset += constants.mean_magnitude(array)
    return Range(source, max(x.estimate, y.estimate), bounds, x.is_wide or y.is_wide, offset)


def _product(source: Source, bounds: Interval, x: Range, y: Range) -> Range:
    for data, factor in ((x, y), (y, x)):
        if factor.source is Source.CONSTANT:
            estimate, offset = data.estimate * factor.estimate, data.offset * factor.estimate
            return Range(source, estimate, bounds, data.is_wide, offset)
    for data, factor in ((x, y), (y, x)):
        if factor.source is Source.SIZE and data.source > Source.SIZE:
            return _rescaled(source, bounds, data, factor.estimate)
        if factor.source is Source.INDEX and data.source > Source.INDEX:
            # Integers that multiply other data are a mask.
            return replace(data, bounds=bounds)
        if factor.source is Source.STATISTIC and factor.estimate < 1 <= data.estimate:
            return _normalised(source, bounds, data, 1 / (factor.estimate or 1))
    # The smaller factor is taken for a gate, so two ordinary activations give an ordinary one.
    return Range(source, max(x.estimate, y.estimate), bounds, x.is_wide or y.is_wide)


def _rescaled(source: Source, bounds: Interval, x: Range, factor: float) -> Range:
    """Data times a function of sizes. That may turn a sum into a mean, but sizes are only guessed,
    so it is no evidence that the data becomes very large or very small."""
    estimate = max(x.estimate * min(factor, 1), min(x.estimate, ORDINARY))
    return Range(source, estimate, bounds, x.is_wide, x.offset)


def _quotient(node: Node, source: Source, bounds: Interval, x: Range, y: Range) -> Range:
    if y.source is Source.CONSTANT:
        array = array_of(node.inputs[1])
        divisor = (y.estimate or 1) if array is None else constants.smallest_magnitude(array)
        return Range(source, x.estimate / divisor, bounds, x.is_wide, x.offset / divisor)
    if y.source is Source.SIZE and x.source > Source.SIZE:
        return _rescaled(source, bounds, x, 1 / (y.estimate or 1))
    if x.source <= Source.SIZE and y.source in (Source.SIZE, Source.STATISTIC):
        return Range(source, x.estimate / (y.estimate or 1), bounds)
    if y.source is Source.STATISTIC or y.is_wide:
        return _normalised(source, bounds, x, y.estimate or 1)
    # A model that adds an epsilon to a divisor expects it to reach 0, as inverse distances do.
    has_pole = x.source <= Source.SIZE and y.bounds.low > 0
    return Range(source, x.estimate, bounds, x.is_wide or has_pole)


def _normalised(source: Source, bounds: Interval, x: Range, divisor: float) -> Range:
    """A value over a statistic of it is ordinary. If none is negative, they are shares of 1."""
    ordinary = 1 if bounds.low >= 0 else ORDINARY
    return Range(source, max(x.estimate / divisor, min(x.estimate, ordinary)), bounds)


def _extreme(op: Op, x: Range, y: Range) -> float:
    """The estimate of a minimum or maximum. A far limit, as of a one-sided Clip, does not count."""
    above = [min(each.estimate, max(each.bounds.high, 0)) for each in (x, y)]
    below = [min(each.estimate, max(-each.bounds.low, 0)) for each in (x, y)]
    return max(*above, min(below)) if op is Op.MAX else max(*below, min(above))
