"""A variable that a loop reduces into."""

from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.body import Body, Scope, Term
from compiler.ir.primitives import Op, identity
from compiler.ir.types import F32, I32, DType, arithmetic_type, is_float

_OPENMP = {Op.ADD: "+", Op.MUL: "*", Op.MIN: "min", Op.MAX: "max"}


class Accumulator:
    """In a scope with lanes, each lane has its own. Otherwise the loop's lanes all add to one."""

    def __init__(self, body: Body, scope: Scope, op: Op, dtype: DType) -> None:
        self._body, self._op = body, op
        self._ranked = (
            not body.gpu
            and scope.lanes is None
            and op in (Op.MIN, Op.MAX)
            and arithmetic_type(dtype) == F32
        )
        start = scalars.literal(identity(op, dtype), dtype)
        self._dtype = I32 if self._ranked else dtype
        name, ctype = body.name("accumulator"), scalars.computed_as(self._dtype)
        if scope.lanes is None:
            self._term = Term(name, ctype, scope)
            scope.items.append(
                f"{ctype} {name} = {f'rank_of({start}, 0)' if self._ranked else start};"
            )
        else:
            self._term = Term(f"{name}[l]", ctype, scope, varies=True)
            scope.items.append(f"{ctype} {name}[{scope.lanes.capacity}];")
            body.write(f"{{}} = {start};", self._term, scope=scope)

    def add(self, scope: Scope, element: Term) -> None:
        body, term = self._body, self._term
        if self._ranked:
            nan = scalars.literal(identity(Op.MIN if self._op is Op.MAX else Op.MAX, I32), I32)
            element = body.let("i32", f"rank_of({{}}, {nan})", element)
        template = f"{{0}} = {scalars.operation(self._op, self._dtype)};"
        loop = body.write(template, term, element, scope=scope, each_lane=scope.lanes is not None)
        if loop and not term.varies:
            loop.clauses.append(f"reduction({_OPENMP[self._op]}:{term.text})")
            loop.independent &= self._op in (Op.ADD, Op.MUL) or not is_float(self._dtype)

    def so_far(self, scope: Scope) -> Term:
        """Inside the loop, after `add`."""
        text = f"of_rank({self._term.text})" if self._ranked else self._term.text
        return Term(text, "float" if self._ranked else self._term.ctype, scope)

    def result(self, threads: int = 1, rows_per_block: int = 1) -> Term:
        """The total, after the loop. On a GPU, each of `threads` threads has seen a part of it."""
        term = self._term
        if self._ranked:
            return self._body.let("float", "of_rank({})", term)
        if threads == 1:
            return term
        combine = scalars.operation(self._op, self._dtype).format("a", "b")
        function = f"[]({term.ctype} a, {term.ctype} b) -> {term.ctype} {{{{ return {combine}; }}}}"
        template = f"all_reduce<{threads}, {rows_per_block}>({{}}, {function})"
        return self._body.let(term.ctype, template, term)
