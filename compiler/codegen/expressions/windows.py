"""Pooling, and the contractions that are too narrow for a tile: a loop for each element."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import Protocol

from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.accumulators import SERIAL_TERMS, Accumulator
from compiler.codegen.expressions.body import Body, Guard, Scope, Term
from compiler.codegen.expressions.context import KernelContext, is_weight
from compiler.codegen.expressions.memory import held_as
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.gemm import SERIAL_PRODUCTS, under_window
from compiler.ir.graph import Value
from compiler.ir.indexing import Index
from compiler.ir.primitives import Op
from compiler.ir.types import DType, Shape, static

_UNROLLED_TAPS = 49
_UNROLLED_POOL = 25


class ElementSource(Protocol):
    """What a window loop needs of `Elements`, which in turn uses it."""

    context: KernelContext
    body: Body
    scope: Scope

    def at(self, value: Value, index: Index, guard: Guard = True) -> Term: ...
    def literal(self, number: float, like: Value) -> Term: ...
    def operation(self, op: Op, dtype: DType) -> str: ...
    def choose(self, condition: Guard, chosen: Term, otherwise: Term) -> Term: ...


class WindowLoop:
    """Computes elements of `value`, which is a `WindowReduce`, a `Conv` or a `MatMul`."""

    def __init__(self, elements: ElementSource, value: Value) -> None:
        self._elements, self._body, self._value = elements, elements.body, value
        self._combine = value.op.op if isinstance(value.op, p.WindowReduce) else Op.ADD

    def element(self, index: Index) -> Term:
        if few := self._few_taps():
            return self._unrolled(index, few)
        op, total = self._value.op, self._accumulator()
        with ExitStack() as loops:
            if isinstance(op, p.MatMul):
                x, w = self._value.inputs
                scope, (k,) = self._nest(loops, self._elements.scope, w.shape[-2:-1], total)
                left = self._elements.at(x, (*index[:-1], k))
                term = self._times(left, (*index[: w.rank - 2], k, index[-1]))
            else:
                channels = self._value.inputs[1].shape[1] if isinstance(op, p.Conv) else 1
                size = self._window.size
                scope, taps = self._nest(loops, self._elements.scope, size, total, channels)
                inside = self._skip_unless(scope, self._inside(index, taps))
                scope, (k,) = self._nest(loops, scope, [channels], total)
                term = self._term(index, taps, inside, k)
            total.add(scope, term)
        return total.result()

    def neighbours(self, indices: Sequence[Index]) -> list[Term]:
        """Elements that are neighbours along the last axis. They share their loads."""
        *lines, columns = self._window.size
        assert isinstance(columns, int)
        totals = [self._accumulator() for _ in indices]
        with ExitStack() as loops:
            scope, line = self._nest(loops, self._elements.scope, lines)
            for taps in ((*line, column) for column in range(columns)):
                for index, total in zip(indices, totals, strict=True):
                    total.add(scope, self._term(index, taps, self._inside(index, taps)))
        return [total.result() for total in totals]

    @property
    def _window(self) -> p.Window:
        assert isinstance(self._value.op, p.Conv | p.WindowReduce)
        return self._value.op.window

    def _accumulator(self) -> Accumulator:
        return Accumulator(self._body, self._elements.scope, self._combine, self._value.dtype)

    def _inside(self, index: Index, taps: Index) -> Guard:
        window, x = self._window, self._value.inputs[0]
        places = under_window(window, index[2:], taps)
        padded = zip(places, x.shape[2:], window.before, window.after, strict=True)
        return self._body.both(
            *(self._body.within(at, n) for at, n, *pad in padded if pad != [0, 0])
        )

    def _term(self, index: Index, taps: Index, inside: Guard, k: Dim = 0) -> Term:
        """What one tap adds to an element. `k` is a channel of a convolution's group."""
        elements, value, op = self._elements, self._value, self._value.op
        x, channel, layouts = value.inputs[0], index[1], elements.context.layouts
        if isinstance(op, p.Conv):
            channel = channel // (value.shape[1] // op.groups) * value.inputs[1].shape[1] + k
        places = under_window(self._window, index[2:], taps)
        term = elements.at(x, (index[0], channel, *places), inside)
        # What is loaded from padding is zero already.
        source, _ = layouts.address(x, (0,) * x.rank)
        is_loaded = source in layouts.stored and not is_weight(source)
        is_skipped = isinstance(inside, Term) and inside.assumed
        nothing = p.identity(self._combine, value.dtype)
        if not is_skipped and not (is_loaded and nothing == 0):
            term = elements.choose(inside, term, elements.literal(nothing, value))
        return self._times(term, (index[1], k, *taps)) if isinstance(op, p.Conv) else term

    def _times(self, term: Term, at: Index) -> Term:
        weight = self._elements.at(self._value.inputs[1], at)
        return self._body.let(scalars.computed_as(self._value.dtype), "{} * {}", term, weight)

    def _few_taps(self) -> tuple[int, ...] | None:
        """The size of a window that a CPU takes without a loop, so that no sum is in memory."""
        op = self._value.op
        if self._body.gpu or not is_by_channel(self._value):
            return None
        size = static(self._window.size)
        most = _UNROLLED_TAPS if isinstance(op, p.Conv) else _UNROLLED_POOL
        return size if size and 0 < math.prod(size) <= most else None

    def _unrolled(self, index: Index, size: tuple[int, ...]) -> Term:
        body, dtype = self._body, self._value.dtype
        is_extreme = self._combine in (Op.MIN, Op.MAX)
        ctype = held_as(body, dtype) if is_extreme else scalars.computed_as(dtype)
        combine = partial(body.let, ctype, self._elements.operation(self._combine, dtype))

        def total(*outer: int) -> Term:
            """Each line of the window has a sum of its own, which waits for no other."""
            if len(outer) == len(size):
                return self._term(index, outer, self._inside(index, outer))
            return reduce(combine, (total(*outer, at) for at in range(size[len(outer)])))

        return total()

    def _nest(
        self,
        loops: ExitStack,
        scope: Scope,
        shape: Sequence[Dim],
        total: Accumulator | None = None,
        terms: Dim = 1,
    ) -> tuple[Scope, Shape]:
        """Loops over `shape`, where each index adds `terms` terms to `total`. The innermost loop
        that makes the sum too long is the one that carries it."""
        most = SERIAL_TERMS if isinstance(self._value.op, p.WindowReduce) else SERIAL_PRODUCTS
        index: list[Dim] = []
        for axis, extent in enumerate(shape):
            inner, strips = dims.bounds(dims.product(shape[axis + 1 :]) * terms)[1], None
            if total and 0 < inner <= most:
                strips = total.strips(extent, most // inner)
            scope, at = loops.enter_context(self._body.loop(scope, extent, strips))
            index.append(0 if extent == 1 else at)
        return scope, tuple(index)

    def _skip_unless(self, scope: Scope, guard: Guard) -> Guard:
        """A CPU branches around padding. A GPU does better with all the loads in flight."""
        if self._body.gpu or isinstance(guard, bool) or guard.varies:
            return guard
        self._body.write("if (!{}) continue;", guard, scope=scope)
        return Term(guard.text, guard.ctype, scope, assumed=True)


def is_by_channel(value: Value) -> bool:
    """Whether it is a window in which each element reads one channel."""
    is_depthwise = isinstance(value.op, p.Conv) and value.inputs[1].shape[1] == 1
    return is_depthwise or isinstance(value.op, p.WindowReduce)
