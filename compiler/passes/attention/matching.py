"""Finds attention in the graph, working back from its second matrix product."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import BF16, F16, F32, I32, Shape, replaced
from compiler.passes.attention.quantised import Steps, with_float_quantisers, without_factor
from compiler.passes.ranges import are_whole_in_fp16, largest_integer
from compiler.passes.rewriting import is_op

_FLOATS = (F32, F16, BF16)
_SCORE_OPS = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.MIN, Op.MAX, Op.TANH, Op.SELECT)
"""Scales, biases, masks, clamps and soft caps."""
_DEEPEST = 16
"""The most nodes between the first product and the softmax."""
_MOST_STEPS = 255


@dataclass(frozen=True)
class Step:
    """An operation on the scores. Its other operands are scalars, or have the scores' rank."""

    kind: p.ScoreStep
    others: tuple[Value, ...]

    @classmethod
    def scaling(cls, b: Builder, factor: float) -> Step:
        return cls(p.ScoreStep(Op.MUL, 0, 1), (b.scalar(factor, F32),))


@dataclass(frozen=True)
class Match:
    """`softmax(steps(q @ k)) @ v`, in which q, k and v have the same batch axes."""

    q: Value
    k: Value
    v: Value
    steps: tuple[Step, ...]
    zero_if_masked: bool
    needs_fp32: bool
    """Whether the model asks for one of the products to be computed in fp32."""
    is_transposed: bool
    """Whether the model computes the result's transpose, as V' P'."""
    weight_steps: tuple[float, float] | None = None
    """As the Attention primitive has them."""
    result_factor: float = 1
    """The scale of those steps, if the model applies it before the second product."""
    has_whole_operands: bool = False
    """Whether Q, K, V and the weights are all quantised steps, which 16-bit floats hold exactly."""

    @property
    def scores_shape(self) -> Shape:
        return (*self.q.shape[:-1], self.k.shape[-1])

    @property
    def head_sizes(self) -> tuple[Dim, Dim]:
        return self.q.shape[-1], self.v.shape[-1]


def match_attention(b: Builder, op: Primitive, inputs: Sequence[Value]) -> Match | None:
    """The attention whose second product is `op` of `inputs`, if there is one."""
    if not isinstance(op, p.MatMul) or inputs[0].dtype not in (*_FLOATS, I32):
        return None
    left, right = inputs
    if left.dtype == I32 or without_factor(left)[0].op == p.Cast(F32):
        found = _match_quantised(b, op, left, right)
        if found or left.dtype == I32:
            return found
    if found := _match(b, op, left, right, is_transposed=False):
        return found
    weights = _before_transposing(b, right)
    if weights is None or weights.shape[:-2] not in ((), left.shape[:-2]):
        return None
    if weights.rank < left.rank and any(n != 1 for n in left.shape[:-2]):
        return None
    values = b.reshape(left, (*weights.shape[:-2], *left.shape[-2:]))
    return _match(b, op, weights, b.move_axis(values, -1, -2), is_transposed=True)


def _match_quantised(b: Builder, op: p.MatMul, weights: Value, v: Value) -> Match | None:
    weights, scale = without_factor(weights)
    steps, are_integers = Steps.of(weights), v.dtype == I32
    if steps is None or steps.low > 0 or (are_integers and not _are_steps(v)):
        return None
    found = _match(b, op, steps.viewed(b, steps.source), b.cast(v, F32), is_transposed=False)
    return found and dataclasses.replace(
        found,
        weight_steps=(steps.factor, steps.high),
        result_factor=scale,
        has_whole_operands=are_integers and _are_steps(found.q) and _are_steps(found.k),
    )


def _are_steps(x: Value) -> bool:
    while isinstance(x.op, p.VIEWS) or x.op == p.Cast(F32):
        (x,) = x.inputs
    return x.dtype == I32 and largest_integer(x) <= _MOST_STEPS


def mismatch(op: Primitive, inputs: Sequence[Value]) -> str | None:
    """For a product that `match_attention` refuses but that looks like attention's, the reason."""
    if not isinstance(op, p.MatMul):
        return None
    changes = _chain(inputs[0], _softmax_input, _DEEPEST // 4)
    logits = _softmax_input(changes[-1]) if changes else None
    steps = _chain(logits, _is_product_of_activations, _DEEPEST) if logits else []
    if not steps:
        return None
    for x in steps[:-1]:
        if not (_keeps_rows(x) or _may_keep_size(x) or is_op(x.op, *_SCORE_OPS)):
            return f"{_operator_of(x)} stands between the scores and the softmax"
    if not is_softmax(inputs[0]):
        return f"{_operator_of(_behind_moves(inputs[0]))} changes the weights after the softmax"
    return "its scores are not one product of the weights' shape, in fp32 or narrower"


def _chain(x: Value, is_end: Callable[[Value], object], depth: int) -> list[Value]:
    """The shortest chain of values as large as `x`, from it back to one that `is_end` accepts.

    It is empty if there is none.
    """
    chains = {x: [x]}
    for _ in range(depth + 1):
        if found := [chain for last, chain in chains.items() if is_end(last)]:
            return found[0]
        chains = {
            each: [*chain, each]
            for last, chain in chains.items()
            if not isinstance(last.op, p.Contraction)
            for each in last.inputs
            if each.size == last.size or isinstance(last.op, p.Broadcast)
        }
    return []


def _is_product_of_activations(x: Value) -> bool:
    return isinstance(x.op, p.MatMul) and not isinstance(x.inputs[1].op, p.Constant)


def _operator_of(x: Value) -> str:
    return x.origin.operator if x.origin else type(x.op).__name__


def is_softmax(x: Value) -> bool:
    """Whether `x` is a softmax over its last axis, with or without a guard against NaN."""
    return _softmax_input(_without_nan_guard(_behind_moves(x))) is not None


def _match(b: Builder, op: p.MatMul, weights: Value, v: Value, is_transposed: bool) -> Match | None:
    moves = [weights.inputs[0], weights] if _may_keep_size(weights) else [weights]
    guarded = _behind_moves(moves[0])
    probabilities = _without_nan_guard(guarded)
    logits = _softmax_input(probabilities)
    path = _path_from_product(logits, weights.shape[-2:], _DEEPEST) if logits else None
    if logits and path is None:
        logits = with_float_quantisers(b, logits, _DEEPEST)
        path = _path_from_product(logits, weights.shape[-2:], 2 * _DEEPEST)
    if path is None:
        return None
    product = path[0]
    assert isinstance(product.op, p.MatMul)
    # Where the lengths of a mask and of the keys are different symbols, the scores are broadcast to
    # their common length. If V has the keys' own length, the model requires them to be equal.
    v = _with_length(b, v, product.shape[-1]) or v
    frame = _Frame.of(b, [*path, *moves], v.shape[-2])
    if frame is None:
        return None
    q, k = (b.cast(x, F32) if x.dtype == I32 else x for x in product.inputs)
    queries, keys = frame.shape[-2:]
    return Match(
        q=frame.factor(q, product, (queries, q.shape[-1])),
        k=frame.factor(k, product, (k.shape[-2], keys)),
        v=frame.factor(v, weights, v.shape[-2:]),
        steps=tuple(
            _step(frame, x, before)
            for before, x in itertools.pairwise(path)
            if isinstance(x.op, p.Elementwise)
        ),
        zero_if_masked=probabilities is not guarded,
        needs_fp32=any(each.operand_type == F32 for each in (op, product.op)),
        is_transposed=is_transposed,
    )


def _with_length(b: Builder, v: Value, keys: Dim) -> Value | None:
    """V with that symbol for its length, if it had it before the second product renamed it."""
    if v.shape[-2] == keys:
        return v
    if not isinstance(v.op, p.Reshape | p.Broadcast):
        return None
    (source,), shape = v.inputs, replaced(v.shape, v.rank - 2, keys)
    if isinstance(v.op, p.Reshape):
        return source if source.shape == shape else None
    found = _with_length(b, source, keys) if source.shape[-2] == v.shape[-2] else None
    return found and b.broadcast(found, shape)


@dataclass(frozen=True)
class _Frame:
    """Brings operands from where they join the path to one shape of the scores.

    Some models fold the heads into the batch for the products, and unfold them to add a mask. With
    open sizes, the scores may also be broadcast to the shape of a mask.
    """

    b: Builder
    path: list[Value]
    shape: Shape

    @classmethod
    def of(cls, b: Builder, path: list[Value], keys: Dim) -> _Frame | None:
        """`path` leads from the first product to the weights."""
        stretched = [x for x in path if isinstance(x.op, p.Broadcast)]
        matrix = path[-1].shape[-2:]
        if len({x.rank for x in stretched}) > 1:
            return None
        shapes = [x.shape for x in stretched[-1:] or path if x.shape[-2:] == matrix]
        return cls(b, path, (*max(shapes, key=len)[:-1], keys))

    def factor(self, x: Value, at: Value, matrix: Shape) -> Value:
        """Q, K or V, whose batch axes broadcast against those of the path's value `at`."""
        x = _with_batch(self.b, x, at.shape[:-2], self._batch_after(at))
        return self.b.broadcast(x, (*self.shape[:-2], *matrix))

    def operand(self, x: Value, at: Value) -> Value:
        """An operand of the step whose result is `at`. It keeps its axes of size 1."""
        b = self.b
        if x.size == 1:
            return b.reshape(x, ())
        x = _with_batch(b, x, at.shape[:-2], self._batch_after(at), may_broadcast=True)
        keys = self.shape[-1]
        whole = (*self.shape[:-1], keys if x.shape[-1] == keys else self.path[-1].shape[-1])
        x = b.broadcast(x, [1 if n == 1 else size for n, size in zip(x.shape, whole, strict=True)])
        return x if x.shape[-1] == 1 else b.slice(x, -1, 0, keys)

    def _batch_after(self, at: Value) -> Shape:
        """The batch axes of the scores where they are next broadcast, or else at the end."""
        later = self.path[self.path.index(at) + 1 :]
        found = (x.inputs[0].shape for x in later if isinstance(x.op, p.Broadcast))
        return next(found, self.shape)[:-2]


def _keeps_rows(x: Value) -> bool:
    """Whether it only changes the type of its input, or regroups the axes before the last."""
    if isinstance(x.op, p.Cast):
        return x.dtype in _FLOATS and x.inputs[0].dtype in _FLOATS
    return isinstance(x.op, p.Reshape) and x.inputs[0].shape[-1:] == x.shape[-1:]


def _may_keep_size(x: Value) -> bool:
    """Whether it is a broadcast of open sizes only. Those are nearly always equal."""
    if not isinstance(x.op, p.Broadcast):
        return False
    pairs = zip(x.inputs[0].shape, x.shape, strict=True)
    return all(old == new or not isinstance(old, int) for old, new in pairs)


def _behind_moves(x: Value) -> Value:
    while _keeps_rows(x):
        x = x.inputs[0]
    return x


def _before_transposing(b: Builder, x: Value) -> Value | None:
    """The value that `x` is the transpose of, in its last two axes."""
    source = x
    while _keeps_rows(source) and source.inputs[0].shape[-2:] == x.shape[-2:]:
        source = source.inputs[0]
    rank = source.rank
    if source.op != p.Transpose((*range(rank - 2), rank - 1, rank - 2)):
        return None
    return b.reshape(source.inputs[0], (*x.shape[:-2], x.shape[-1], x.shape[-2]))


def _without_nan_guard(x: Value) -> Value:
    """PyTorch exports `where(isnan(p), 0, p)`, for rows in which every key is masked."""
    if is_op(x.op, Op.SELECT):
        test, zero, kept = x.inputs
        if scalar_of(zero) == 0 and is_op(test.op, Op.NOT):
            (same,), kept = test.inputs, _behind_moves(kept)
            if is_op(same.op, Op.EQ) and {*map(_behind_moves, same.inputs)} == {kept}:
                return kept
    return x


def _softmax_input(x: Value) -> Value | None:
    def against_own_row(value: Value, op: Op, reduction: Op) -> Value | None:
        if not is_op(value.op, op):
            return None
        row, summary = value.inputs
        fits = summary.op == p.Reduce(reduction, (x.rank - 1,)) and summary.inputs == (row,)
        return row if fits else None

    powers = against_own_row(x, Op.DIV, Op.ADD)
    if powers is None or not is_op(powers.op, Op.EXP):
        return None
    return against_own_row(powers.inputs[0], Op.SUB, Op.MAX)


def _path_from_product(x: Value, matrix: Shape, depth: int) -> list[Value] | None:
    """The values from a product of the shape `matrix` to `x`, each computed from the one before."""
    is_matrix = x.shape[-2:] == matrix
    if isinstance(x.op, p.MatMul):
        # A quantised model's scores are a product of integers, which fp16 holds exactly.
        is_exact = x.dtype == I32 and are_whole_in_fp16(*x.inputs)
        return [x] if is_matrix and (x.dtype in _FLOATS or is_exact) else None
    if _keeps_rows(x) or (x.op == p.Cast(F32) and isinstance(x.inputs[0].op, p.MatMul)):
        sources = list(x.inputs)
    elif is_matrix and _may_keep_size(x):
        sources, matrix = list(x.inputs), x.inputs[0].shape[-2:]
    elif is_op(x.op, *_SCORE_OPS) and is_matrix and x.dtype in _FLOATS:
        sources = [each for each in x.inputs if (each.shape, each.dtype) == (x.shape, x.dtype)]
    else:
        return None
    for source in sources if depth else ():
        if path := _path_from_product(source, matrix, depth - 1):
            return [*path, x]
    return None


def _step(frame: _Frame, x: Value, scores: Value) -> Step:
    assert isinstance(x.op, p.Elementwise)
    position = x.inputs.index(scores)
    others = (*x.inputs[:position], *x.inputs[position + 1 :])
    operands = tuple(frame.operand(each, x) for each in others)
    return Step(p.ScoreStep(x.op.op, position, len(others)), operands)


def _with_batch(b: Builder, x: Value, old: Shape, new: Shape, may_broadcast: bool = False) -> Value:
    """`x`, which broadcasts against the batch axes `old`, regrouped to the batch axes `new`."""
    if may_broadcast and old == new:
        return x
    if may_broadcast and all(n == 1 for n in x.shape[:-2]):
        return b.reshape(x, (*(1 for _ in new), *x.shape[-2:]))
    return b.reshape(b.broadcast(x, (*old, *x.shape[-2:])), (*new, *x.shape[-2:]))
