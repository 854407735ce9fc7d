"""Works out, from an attention's masks, the range of keys that each query needs.

A causal or sliding-window mask is a band of diagonals. Where that can be proved, the range follows
from the query's index, and a mask that does nothing inside the band is dropped. For any other mask
the program finds the ranges when it runs, once for all the layers that share the mask.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir import dims
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, I32, Shape, is_float
from compiler.passes.attention.bands import FALSE, TRUE, Band, BandAnalysis, Interval, apply_op
from compiler.passes.attention.matching import Step

_HIDING_DISTANCE = 9e3
"""A mask hides a key if it puts its logit this far below another's. The mildest in use is -1e4."""

_FEWEST_KEYS_TO_SEARCH = 1024
"""With fewer, the tiles that can be skipped do not pay for the kernels that find them."""

_ORDINARY_SCORES = Interval(-1, 1)


@dataclass(frozen=True)
class Masking:
    steps: list[Step]
    """Those that are needed within the key ranges."""
    key_ranges: tuple[Value, ...] = ()
    optional_step: int | None = None
    """These two are as the Attention primitive has them."""


def analyse_masks(b: Builder, shape: Shape, steps: Sequence[Step]) -> Masking:
    """`shape` is that of the scores."""
    band = _visible_band(shape, steps)
    inside = BandAnalysis(shape, band)
    needed = [step for step in steps if not _does_nothing(step, inside)]
    ranges = () if band == Band() else _ranges_of_band(b, shape, band)
    if _is_worth_searching(shape, needed, bool(ranges) or inside.depends_on_query):
        return _search(b, shape, needed, ranges)
    return Masking(needed, ranges)


def _logits(analysis: BandAnalysis, steps: Sequence[Step]) -> Interval:
    logits = _ORDINARY_SCORES
    for step in steps:
        others = [analysis.interval(x) for x in step.others]
        logits = apply_op(step.kind.op, step.kind.arrange(logits, others))
    return logits


def _visible_band(shape: Shape, steps: Sequence[Step]) -> Band:
    """A band outside which every key has a weight of zero."""
    survey = BandAnalysis(shape, Band())
    _logits(survey, steps)

    def highest_logit(band: Band) -> float:
        return _logits(BandAnalysis(shape, band), steps).high

    def narrowest_band(ceiling: float) -> Band:
        """The band that leaves out the diagonals whose logits are at most `ceiling`."""
        lows = [e + 1 for e in survey.edges if highest_logit(Band(high=e)) <= ceiling]
        highs = [e for e in survey.edges if highest_logit(Band(low=e + 1)) <= ceiling]
        return Band(dims.maximum(*lows) if lows else None, dims.minimum(*highs) if highs else None)

    # A finite mask hides a key only if the row has a better one. If another mask may hide all of
    # those too, as padding can, the softmax spreads the row's weight over the masked keys.
    band = narrowest_band(-_HIDING_DISTANCE)
    if band != Band() and _gives_each_query_a_key(band, *shape[-2:]):
        floor = _logits(BandAnalysis(shape, band), steps).low - _HIDING_DISTANCE
        if all(highest_logit(outside) < floor for outside in band.complement()):
            return band
    return narrowest_band(-math.inf)


def _gives_each_query_a_key(band: Band, queries: Dim, keys: Dim) -> bool:
    conditions = []
    if band.high is not None:
        conditions.append(dims.is_at_most(0, band.high))
    if band.low is not None:
        conditions.append(dims.is_at_most(queries + band.low, keys))
    if band.low is not None and band.high is not None:
        conditions.append(dims.is_at_most(band.low, band.high))
    return all(conditions)


def _does_nothing(step: Step, analysis: BandAnalysis) -> bool:
    if not step.others:
        return False
    operand = analysis.interval(step.others[0])
    match step.kind.op, step.kind.position:
        case (Op.ADD, _) | (Op.SUB, 0):
            return operand == Interval(0, 0)
        case (Op.MUL, _) | (Op.DIV, 0):
            return operand == Interval(1, 1)
        case Op.SELECT, position:
            return operand == (TRUE if position == 1 else FALSE)
    return False


def _ranges_of_band(b: Builder, shape: Shape, band: Band) -> tuple[Value, Value]:
    query, keys = b.iota(shape[-2], -2, len(shape)), shape[-1]

    def edge(diagonal: Dim) -> Value:
        return b.cast(b.add(query, dims.clamp(diagonal, -shape[-2], keys)), I32)

    first = b.scalar(0, I32) if band.low is None else edge(band.low)
    return first, b.scalar(keys, I32) if band.high is None else edge(band.high + 1)


def _is_worth_searching(shape: Shape, steps: Sequence[Step], depends_on_query: bool) -> bool:
    """Whether the masks may hide many tiles, and are much smaller than the scores."""
    *batch, _, keys = shape
    operands = [x for step in steps for x in step.others if x.rank]
    is_shared = bool(batch) and batch[-1] != 1 and all(x.shape[-3] == 1 for x in operands)
    if not is_shared or not any(x.shape[-1] != 1 for x in operands):
        return False
    # A factor that varies, such as a temperature for each query, says nothing about hiding.
    if any(x.rank for s in steps if s.kind.op in (Op.MUL, Op.DIV) for x in s.others):
        return False
    if isinstance(keys, int):
        return keys >= _FEWEST_KEYS_TO_SEARCH
    # A sequence of open length is seldom padded by much, so a padding mask alone is not searched.
    return depends_on_query and not dims.is_less(keys, _FEWEST_KEYS_TO_SEARCH)


def _search(b: Builder, shape: Shape, steps: list[Step], known: Sequence[Value]) -> Masking:
    """Narrows the `known` ranges, if any, to the keys that the masks leave near the row's best."""

    def apply(scores: Value, step: Step) -> Value:
        others = [b.cast(x, F32) if is_float(x.dtype) else x for x in step.others]
        return b.apply(step.kind.op, *step.kind.arrange(scores, others))

    # These are the logits if every product is zero. Layers with the same mask share these nodes.
    bias = functools.reduce(apply, steps, b.scalar(0, F32))
    key = b.cast(b.iota(shape[-1], -1, len(shape)), I32)
    if known:
        is_known = b.apply(Op.AND, b.apply(Op.LE, known[0], key), b.less(key, known[1]))
        bias = b.where(is_known, bias, -math.inf)
    is_hidden = b.less(bias, b.sub(b.reduce(Op.MAX, bias, [-1]), _HIDING_DISTANCE))
    # A row of nothing but minus infinity gets an empty range.
    is_hidden = b.apply(Op.OR, is_hidden, b.equal(bias, -math.inf))
    first = b.reduce(Op.MIN, b.where(is_hidden, b.scalar(shape[-1], I32), key), [-1])
    end = b.reduce(Op.MAX, b.where(is_hidden, 0, b.add(key, 1)), [-1])

    number, *more = (i for i, step in enumerate(steps) if any(x.rank for x in step.others))
    if more or (is_kept := _keeps_scores(b, steps[number])) is None:
        return Masking(steps, (first, end))
    is_plain = b.apply(Op.AND, is_kept, b.apply(Op.NOT, is_hidden))
    needs_mask = b.less(b.reduce(Op.ADD, b.cast(is_plain, I32), [-1]), b.sub(end, first))
    return Masking(steps, (first, end, needs_mask), number)


def _keeps_scores(b: Builder, step: Step) -> Value | None:
    """Where a mask leaves the scores as they are."""
    match step.kind.op, step.kind.position:
        case (Op.ADD, _) | (Op.SUB, 0):
            return b.equal(step.others[0], 0)
        case Op.SELECT, 1:
            return step.others[0]
        case Op.SELECT, 2:
            return b.apply(Op.NOT, step.others[0])
    return None
