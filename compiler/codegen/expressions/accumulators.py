"""A variable that a loop reduces into.

The rounding error of a serial float sum grows with its length. So a long sum is taken in strips,
and after each strip the accumulator is carried into a second variable by compensated (Kahan)
summation. The error is then that of one strip, whatever the length.
"""

from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.body import MOST_LANES, Body, Scope, Strips, Term
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.primitives import Op, identity
from compiler.ir.types import BYTES, F32, I32, DType, arithmetic_type, is_float

SERIAL_TERMS = 64
"""The most terms that are added one after another before the sum is carried."""

_OPENMP = {Op.ADD: "+", Op.MUL: "*", Op.MIN: "min", Op.MAX: "max"}


class Accumulator:
    """In a scope with lanes, each lane has its own. Otherwise the loop's lanes all add to one."""

    def __init__(self, body: Body, scope: Scope, op: Op, dtype: DType) -> None:
        self._body, self._op = body, op
        self._rounds = op is Op.ADD and is_float(dtype)
        """Whether it is a float sum, whose error depends on the order of its terms."""
        self._ranked = (
            not body.gpu
            and scope.lanes is None
            and op in (Op.MIN, Op.MAX)
            and arithmetic_type(dtype) == F32
        )
        start = scalars.literal(identity(op, dtype), dtype)
        # A GPU's compiler would mask a byte again after each step.
        picks_bytes = body.gpu and op in (Op.MIN, Op.MAX) and dtype in BYTES
        self._dtype = I32 if self._ranked or picks_bytes else dtype
        start = f"rank_of({start}, 0)" if self._ranked else start
        self._term = self._declare(scope, "accumulator", start)
        self._carried: Term | None = None
        """The sum of the earlier strips. Its rounding error stays behind in the accumulator."""

    def _declare(self, scope: Scope, stem: str, start: str) -> Term:
        name, ctype = self._body.name(stem), scalars.computed_as(self._dtype)
        if scope.lanes is None:
            scope.items.append(f"{ctype} {name} = {start};")
            return Term(name, ctype, scope)
        term = Term(f"{name}[l]", ctype, scope, varies=True)
        scope.items.append(f"{ctype} {name}[{scope.lanes.capacity}];")
        self._body.write(f"{{}} = {start};", term, scope=scope)
        return term

    def strips(self, extent: Dim, length: int = SERIAL_TERMS) -> Strips | None:
        """How to run a loop of `extent` iterations, so that a sum is carried after every `length`.

        It is None where the loop is short, and for reductions whose error does not depend on order.
        """
        if not self._rounds or dims.is_at_most(extent, length):
            return None
        carried = self._carried = self._carried or self._declare(self._term.scope, "carried", "0")

        def carry(scope: Scope) -> None:
            statement = f"CARRY_SUM({carried.ctype}, {{}}, {{}});"
            self._body.write(statement, carried, self._term, scope=scope)

        return Strips(length, carry)

    def add(self, scope: Scope, element: Term) -> None:
        body, term = self._body, self._term
        if self._rounds and not body.gpu and not term.varies and _has_many_lanes(scope):
            self._add_in_vectors(scope, element)
            return
        if self._ranked:
            nan = scalars.literal(identity(Op.MIN if self._op is Op.MAX else Op.MAX, I32), I32)
            element = body.let("i32", f"rank_of({{}}, {nan})", element)
        template = f"{{0}} = {scalars.operation(self._op, self._dtype)};"
        loop = body.write(template, term, element, scope=scope, each_lane=scope.lanes is not None)
        if loop and not term.varies:
            loop.clauses.append(f"reduction({_OPENMP[self._op]}:{term.text})")
            loop.independent &= self._op in (Op.ADD, Op.MUL) or not is_float(self._dtype)

    def _add_in_vectors(self, scope: Scope, element: Term) -> None:
        """Explicit vector code adds up the lanes' terms after their loop, from an array.

        An OpenMP reduction would add them all one after another whenever the C compiler does not
        vectorise the loop, as for a gather, a division of indices or a call of libm.
        """
        body, total, loop = self._body, self._term, scope.lane_loop()
        if element.in_memory and element.ctype == total.ctype:
            pointer, start = element.in_memory
            terms = f"{pointer} + {body.index(start).text}"
        else:
            terms = body.name("terms")
            loop.before.append(f"_Alignas(CACHE_LINE) {total.ctype} {terms}[{MOST_LANES}];")
            body.write(f"{terms}[l] = {{}};", element, scope=scope, each_lane=True)
        loop.after.append(f"{total.text} += sum_{total.ctype}s({terms}, {loop.lanes.count});")

    def so_far(self, scope: Scope) -> Term:
        """Inside the loop, after `add`."""
        text = f"of_rank({self._term.text})" if self._ranked else self._term.text
        if self._carried:
            text = f"({self._carried.text} + {text})"
        return Term(text, "float" if self._ranked else self._term.ctype, scope)

    def result(self, threads: int = 1, rows_per_block: int = 1) -> Term:
        """The total, after the loop. On a GPU, each of `threads` threads has seen a part of it."""
        term = self._term
        if self._ranked:
            return self._body.let("float", "of_rank({})", term)
        if self._carried:
            term = self._body.let(term.ctype, "{} + {}", self._carried, term)
        if threads == 1:
            return term
        combine = scalars.operation(self._op, self._dtype).format("a", "b")
        function = f"[]({term.ctype} a, {term.ctype} b) -> {term.ctype} {{{{ return {combine}; }}}}"
        template = f"all_reduce<{threads}, {rows_per_block}>({{}}, {function})"
        return self._body.let(term.ctype, template, term)


def _has_many_lanes(scope: Scope) -> bool:
    return scope.lanes is not None and (scope.lanes.capacity or MOST_LANES) > SERIAL_TERMS
