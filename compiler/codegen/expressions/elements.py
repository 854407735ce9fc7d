"""The lowering of primitives: the code that computes one element of a value.

A stored value is loaded. Any other is computed from its operands at the indices that it needs.
"""

import itertools
from collections.abc import Callable, Sequence

from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.body import Body, Guard, Scope, Term
from compiler.codegen.expressions.concat import load_from_part
from compiler.codegen.expressions.context import KernelContext, scalar_weight
from compiler.codegen.expressions.memory import (
    BYTES_HEADER,
    held_as,
    load,
    store,
    store_interleaved,
    store_quantised,
)
from compiler.codegen.expressions.quantisers import Quantiser, quantiser_of, undone_quantiser
from compiler.codegen.expressions.windows import WindowLoop
from compiler.codegen.rendered import STATUS_REF
from compiler.errors import Category, Error
from compiler.ir import primitives as p
from compiler.ir.dims import Dim, running_totals
from compiler.ir.graph import Value
from compiler.ir.indexing import Index, aligned, flatten, into_view, through_view
from compiler.ir.primitives import Op
from compiler.ir.primitives.block_weights import PANEL
from compiler.ir.types import BYTES, F32, I32, SHORT_FLOATS, DType, replaced, value_range
from compiler.schedule.layouts import Copy
from compiler.schedule.spec import Input, Weight

_AFFINE = (Op.ADD, Op.SUB, Op.MUL, Op.DIV)


def _has_ordinary_divisor(quotient: Value) -> bool:
    """Whether it divides by a constant whose reciprocal is far from either end of the range."""
    divisor = scalar_weight(quotient.inputs[1])
    return divisor is not None and bool(2**-40 < divisor.item() < 2**40)


class Elements:
    def __init__(self, context: KernelContext, body: Body) -> None:
        self.context, self.body = context, body
        self.scope = body.top
        """Where a loop that computes an element goes."""
        self.reduce: Callable[[Value], Term] | None = None
        """In a kernel over rows: the reduction of the present row."""
        self._known: dict[tuple[Value, Index, Guard], Term] = {}
        self._given: dict[Value, Term] = {}
        self._behind: dict[tuple[Value, Index], Index] = {}
        self._arguments: dict[object, Term] = {}
        self._unrounded: dict[Term, Term] = {}
        """For a byte that a GPU has quantised, the float to which it is nearest."""

    def store_outputs(self, scope: Scope, index: Index) -> None:
        """All are computed before any is stored, since one may overwrite an input."""
        context, root = self.context, self.context.graph.root
        if isinstance(root.op, p.UpdateInPlace):
            self._store_update(scope, root, root.op, index)
            return
        terms = {value: self.at(value, index) for value in context.graph.outputs}
        for value, term in terms.items():
            place = scope, context.buffer(value), context.layouts.offset(value, index)
            steps = self._unrounded.get(term)
            if not (steps and store_quantised(self.body, *place, steps)):
                store(self.body, *place, term)

    def store_neighbours(self, scope: Scope, indices: Sequence[Index]) -> None:
        """As `store_outputs` at each of `indices`, for a CPU's map that overwrites no input."""
        context = self.context
        for value in context.graph.outputs:
            elements = [(context.layouts.offset(value, at), self.at(value, at)) for at in indices]
            store_interleaved(self.body, scope, context.buffer(value), elements)

    def epilogue(self, scope: Scope, index: Index, term: Term) -> None:
        """Given the anchor's element at `index`, computes and stores the outputs' elements."""
        graph = self.context.graph
        assert graph.anchor is not None
        self._given[graph.anchor.outputs[0]] = term
        for view in graph.path:
            after = into_view(view, index)
            self._behind[view, after], index = index, after
        self.store_outputs(scope, index)

    def _may_be_fast(self, value: Value, op: Op) -> bool:
        """Whether a GPU rounds the result to 16 bits, at once or at the end of a GEMM's epilogue.

        The second case is GELU in an fp16 or an int8 model, which is computed in fp32.
        """
        graph = self.context.graph
        is_epilogue = graph.anchor is not None and isinstance(graph.anchor.op, p.Contraction)
        short = BYTES if op is Op.DIV else (*BYTES, *SHORT_FLOATS)
        is_step = op in (Op.ERF, Op.TANH) or (op is Op.DIV and _has_ordinary_divisor(value))
        is_activation = is_epilogue and is_step and value.dtype == F32
        is_rounded_later = is_activation and all(x.storage in short for x in graph.outputs)
        return self.body.gpu and (value.storage in SHORT_FLOATS or is_rounded_later)

    def at(self, value: Value, index: Index, guard: Guard = True) -> Term:
        if value in self._given:
            return self._given[value]
        if guard is False or 0 in value.shape:
            return self.literal(0, value)
        key = (value, index, guard)
        if key not in self._known:
            if (scalar := scalar_weight(value)) is not None:
                self._known[key] = self.literal(scalar.item(), value)
            elif isinstance(value.op, Input):
                buffer, at = self.context.buffer(value), self.context.layouts.offset(value, index)
                self._known[key] = load(self.body, buffer, at, None if guard is True else guard)
            else:
                self._known[key] = self._compute(value, index, guard)
        return self._known[key]

    def literal(self, number: float, like: Value) -> Term:
        return self.body.fixed(scalars.literal(number, like.dtype), scalars.computed_as(like.dtype))

    def operation(self, op: Op, dtype: DType) -> str:
        return self._for_processor(op, scalars.computed_as(dtype)) or scalars.operation(op, dtype)

    def _for_processor(self, op: Op, ctype: str) -> str | None:
        return (scalars.ON_GPU if self.body.gpu else scalars.BY_MASK).get((op, ctype))

    def _coefficient(self, op: Op, value: Value) -> Term | None:
        """A learned scalar as an argument, so that layers differing only in it share a kernel."""
        is_shared = self.body.function.any_size or self.context.is_quantised
        weight = scalar_weight(value) if is_shared and op in _AFFINE else None
        if weight is None or weight.item() in (0, 1):
            return None
        is_passed = value.dtype == F32 or (value.dtype == I32 and op is not Op.DIV)
        return self.argument(value, weight.item(), value.dtype) if is_passed else None

    def argument(self, key: object, number: float, dtype: DType = F32) -> Term:
        """An fp32 or int32 number as an argument. The same `key` gives the same one."""
        if key not in self._arguments:
            body, function = self.body, self.body.function
            self._arguments[key] = (
                body.let("float", function.float_argument(number))
                if dtype == F32
                else body.let("i32", f"(i32){function.distinct(int(number))}")
            )
        return self._arguments[key]

    def _compute(self, value: Value, index: Index, guard: Guard) -> Term:
        body, op, inputs = self.body, value.op, value.inputs
        ctype = scalars.computed_as(value.dtype)
        match op:
            case p.Reshape() | p.Transpose() | p.Slice() | p.Broadcast():
                behind = self._behind.get((value, index))
                behind = through_view(value, index) if behind is None else behind
                return self.at(inputs[0], behind, guard)
            case p.Elementwise() if body.gpu and _divides_by_shared_root(value):
                x, root = (self.at(each, aligned(index, each), guard) for each in inputs)
                return body.let(ctype, "{} * {}", x, body.let(ctype, "1.0f / {}", root))
            case p.Elementwise():
                operands = [
                    self._coefficient(op.op, x) or self.at(x, aligned(index, x), guard)
                    for x in inputs
                ]
                fast = scalars.FAST_MATH.get(op.op) if self._may_be_fast(value, op.op) else None
                template = fast or self.operation(op.op, inputs[-1].dtype)
                return body.let(ctype, template, *operands)
            case p.Cast() if body.gpu and (quantiser := quantiser_of(value)):
                return self._quantised(quantiser, index, guard)
            case p.Cast() if body.gpu and (quantiser := undone_quantiser(value)):
                body.function.include(BYTES_HEADER)
                ends = value_range(quantiser.dtype)
                bounds = (self.argument((quantiser, end), end - quantiser.zero) for end in ends)
                steps = self.at(quantiser.steps, index, guard)
                return body.let("float", "round_within({}, {}, {})", steps, *bounds)
            case p.Cast() if inputs[0].dtype == F32 and held_as(body, op.dtype) != ctype:
                low, high = map(int, value_range(op.dtype))
                template = f"(((i32){{}} + {-low}) & {high - low}) - {-low}"
                return body.let("i32", template, self.at(inputs[0], index, guard))
            case p.Cast() | p.Bitcast():
                convert = scalars.cast if isinstance(op, p.Cast) else scalars.bitcast
                template = convert(inputs[0].dtype, op.dtype)
                return body.let(ctype, template, self.at(inputs[0], index, guard))
            case Copy():
                return self.at(inputs[0], index, guard)
            case p.Iota():
                return body.let(ctype, "{}", body.index(index[0]))
            case p.Sizes():
                return self._size(op, flatten(index, op.shape), ctype)
            case p.Pad():
                return self._padded(value, op, index, guard)
            case p.Concat():
                return self._joined(value, op.axis, index, guard)
            case p.UpdateSlice():
                return self._updated(value, op, index, guard)
            case p.Take():
                end = op.axis + inputs[1].rank
                at = self.position(value, inputs[1], index[op.axis : end], op.axis, guard)
                guard = body.both(guard, body.less(0, inputs[0].shape[op.axis]))
                return self.at(inputs[0], (*index[: op.axis], at, *index[end:]), guard)
            case p.BlockDecode():
                return self._decoded(value, op, index, guard)
            case p.Reduce() if self.reduce:
                self._given[value] = self.reduce(value)
                return self._given[value]
            case p.WindowReduce() | p.Conv() | p.MatMul():
                self._given[value] = WindowLoop(self, value).element(index)
                return self._given[value]
        raise Error(Category.UNSUPPORTED_OPERATOR, f"no kernel computes {type(op).__name__}")

    def _quantised(self, quantiser: Quantiser, index: Index, guard: Guard) -> Term:
        body, ctype = self.body, scalars.computed_as(quantiser.dtype)
        body.function.include(BYTES_HEADER)
        steps = self.at(quantiser.steps, index, guard)
        if quantiser.zero:
            zero = self.argument(quantiser, quantiser.zero)
            steps = body.let("float", "round_and_add({}, {})", steps, zero)
        result = body.let(ctype, f"quantise<{ctype}>({{}})", steps)
        self._unrounded[result] = steps
        return result

    def _decoded(self, value: Value, op: p.BlockDecode, index: Index, guard: Guard) -> Term:
        body, (k, column), (words, scales, *third) = self.body, index, value.inputs

        def of_column(x: Value, row: Dim) -> Term:
            return self.at(x, (column // PANEL, row, column % PANEL), guard)

        word, shift = of_column(words, k // op.codes_in_word), k % op.codes_in_word * op.bits
        code = body.let("i32", f"(i32)({{}} >> {{}} & {2**op.bits - 1})", word, body.index(shift))
        if op.has_codebook:
            entry = body.variable(body.let("ix", "(ix){}", code), 2**op.bits)
            steps = self.at(third[0], (entry,))
        else:
            zero = of_column(third[0], k // op.block) if third else self.literal(op.zero, value)
            steps = body.let("float", "(float){} - (float){}", code, zero)
        return body.let("float", "{} * {}", steps, of_column(scales, k // op.block))

    def _size(self, op: p.Sizes, at: Dim, ctype: str) -> Term:
        body = self.body
        listed = [body.fixed(f"({ctype}){body.function.argument(n)}", ctype) for n in op.values]
        if isinstance(at, int):
            return listed[min(max(at, 0), len(listed) - 1)]
        result = listed[0]
        for i, term in enumerate(listed[1:], 1):
            result = body.let(ctype, f"{{}} == {i} ? {{}} : {{}}", body.index(at), term, result)
        return result

    def choose(self, condition: Guard, chosen: Term, otherwise: Term) -> Term:
        if isinstance(condition, bool):
            return chosen if condition else otherwise
        template = self._for_processor(Op.SELECT, chosen.ctype) or "{} ? {} : {}"
        return self.body.let(chosen.ctype, template, condition, chosen, otherwise)

    def _padded(self, value: Value, op: p.Pad, index: Index, guard: Guard) -> Term:
        x, fill = value.inputs
        inner = tuple(at - before for at, before in zip(index, op.before, strict=True))
        padded = [i for i in range(x.rank) if (op.before[i], op.after[i]) != (0, 0)]
        inside = self.body.both(*(self.body.within(inner[i], x.shape[i]) for i in padded))
        element = self.at(x, inner, self.body.both(guard, inside))
        return self.choose(inside, element, self.at(fill, ()))

    def _joined(self, value: Value, axis: int, index: Index, guard: Guard) -> Term:
        """The index is compared once with each boundary between the parts."""
        body, at = self.body, index[axis]
        condition = guard if isinstance(guard, Term) else None
        if term := load_from_part(self.context, body, value, axis, index, condition):
            return term
        boundaries = running_totals(x.shape[axis] for x in value.inputs)
        result = None
        for x, (start, end) in zip(value.inputs, itertools.pairwise(boundaries), strict=True):
            inside = body.both(body.negation(body.less(at, start)), body.less(at, end))
            element = self.at(x, replaced(index, axis, at - start), body.both(guard, inside))
            result = self.choose(inside, element, result) if result else element
        assert result is not None
        return result

    def _updated(self, value: Value, op: p.UpdateSlice, index: Index, guard: Guard) -> Term:
        body, (data, updates, *bounds) = self.body, value.inputs
        start, count = (self.at(x, aligned(index, x), guard) for x in bounds)
        offset = body.let("i64", "(i64){} - {}", body.index(index[op.axis]), start)
        is_new, at = self._counted(offset, updates.shape[op.axis], (offset, count))
        is_old = body.let("i32", "{} < 0", offset) if op.clears_rest else body.negation(is_new)
        old = self.at(data, index, body.both(guard, is_old))
        new = self.at(updates, replaced(index, op.axis, at), body.both(guard, is_new))
        if op.clears_rest:
            old = self.choose(is_old, old, self.literal(0, value))
        return self.choose(is_new, new, old)

    def _store_update(self, scope: Scope, value: Value, op: p.UpdateInPlace, index: Index) -> None:
        """`index` is that of an element of the updates."""
        body, context, (_, updates, *bounds) = self.body, self.context, value.inputs
        start, count = (self.at(x, aligned(index, x)) for x in bounds)
        offset = body.index(index[op.axis])
        position = body.let("i64", "{} + {}", start, offset)
        is_kept, at = self._counted(position, value.shape[op.axis], (offset, count))
        place = body.offset(context.layouts.offset(value, replaced(index, op.axis, at)), value.size)
        name = body.function.buffer(context.buffer(value), written=True)
        statement = f"if ({{1}}) {name}[{{2}}] = {scalars.encode(value.storage)};"
        body.write(statement, self.at(updates, index), is_kept, place, scope=scope)

    def _counted(self, at: Term, size: Dim, counted: tuple[Term, Term]) -> tuple[Term, Dim]:
        """Whether `at` is in `range(size)` and an offset is under its count; then `at`, or 0."""
        body = self.body
        is_valid = body.let(
            "i32", "((u64){} < (u64){}) & ({} < {})", at, body.index(size), *counted
        )
        if size == 1:
            return is_valid, 0
        return is_valid, body.variable(body.let("ix", "{} ? (ix){} : 0", is_valid, at), size)

    def position(self, user: Value, indices: Value, index: Index, axis: int, guard: Guard) -> Dim:
        """An element of `indices` as a valid index into an axis of the user's first input."""
        body, size = self.body, user.inputs[0].shape[axis]
        given, limit = self.at(indices, index, guard), body.index(size)
        known = indices.op.index_limit if isinstance(indices.op, Weight) else None
        if known is not None and isinstance(size, int) and known <= size:
            return body.variable(body.let("ix", "(ix){}", given), size)
        wrapped = body.let("i64", "{0} < 0 ? (i64){0} + {1} : (i64){0}", given, limit)
        valid = body.let("i32", "(u64){} < (u64){}", wrapped, limit)
        wrong = body.both(guard, body.let("i32", "!{}", valid))
        if isinstance(wrong, Term):
            status = body.function.buffer(STATUS_REF, written=True)
            number = body.function.argument(self.context.fault_site(user))
            body.write(f"if ({{}}) *{status} = (i32){number};", wrong, scope=wrong.scope)
        return body.variable(body.let("ix", "{} ? (ix){} : 0", valid, wrapped), size)


def _divides_by_shared_root(value: Value) -> bool:
    """As a norm does. One reciprocal then serves a row, and a root's is never out of range."""
    if value.op != p.Elementwise(Op.DIV) or value.dtype != F32:
        return False
    divisor = value.inputs[1]
    return divisor.op == p.Elementwise(Op.SQRT) and divisor.shape != value.shape
