"""Writes the statements of one C function.

Each statement is made once, in the outermost scope that has its operands. So a row's mean, asked
for inside the loop over that row, is computed before the loop.

A scope may have lanes: a run of neighbouring indices that are handled together. What depends on
the lane goes into a `for l` loop, which a CPU's compiler vectorises and a GPU's unrolls.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from compiler.codegen.expressions.function import Function
from compiler.codegen.expressions.index_range import INT32_MAX, has_remainder
from compiler.ir import dims
from compiler.ir.dims import Atom, Compound, Dim, Symbol

MOST_LANES = 1024
_UNROLLED = 7


@dataclass(frozen=True)
class Lanes:
    symbol: Symbol
    count: str
    capacity: int | None
    """The most that `count` can be. Without one, nothing that varies may outlive its loop."""


@dataclass(eq=False)
class LaneLoop:
    lanes: Lanes
    before: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    clauses: list[str] = field(default_factory=list)
    """OpenMP's, for the variables that the lanes reduce into."""
    independent: bool = True


@dataclass(eq=False)
class Scope:
    header: str = ""
    depth: int = 0
    lanes: Lanes | None = None
    items: list[str | LaneLoop | Scope] = field(default_factory=list)
    open: LaneLoop | None = None
    """It follows `items`, so what does not vary can still go in front of it."""

    def lane_loop(self) -> LaneLoop:
        assert self.lanes is not None
        self.open = self.open or LaneLoop(self.lanes)
        return self.open

    def close_lane_loop(self) -> None:
        if self.open:
            self.items.append(self.open)
            self.open = None

    def return_lane_loops_as(self, lambda_head: str) -> None:
        """Moves all from the first lane loop on into a lambda, which the finished scope returns."""
        first = next(i for i, item in enumerate(self.items) if not isinstance(item, str))
        self.items[first:] = [Scope(f"return {lambda_head}", items=self.items[first:]), ";"]


@dataclass(eq=False)
class Term:
    """A C expression without effects, and where it may be used."""

    text: str
    ctype: str
    scope: Scope
    varies: bool = False
    local_to: LaneLoop | None = None
    """The loop whose local variable it is."""
    spilled: bool = False
    assumed: bool = False
    """For a condition: the rest of its scope is skipped where it is false."""
    in_memory: tuple[str, Dim] | None = None
    """For a plain load of neighbouring elements: the pointer, and the first lane's offset."""


@dataclass(frozen=True)
class Strips:
    """Asks for a loop to be strip-mined: run `length` iterations at a time."""

    length: int
    after: Callable[[Scope], None]
    """Writes the code that follows each strip."""


Guard: TypeAlias = Term | bool
"""Where it is false the index may be out of range, and the element is not used."""


class Body:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.gpu = function.architecture.is_gpu
        self.top = Scope()
        self.second_stage: Scope | None = None
        """On a GPU, a scope that runs long after the rest, when the loads have arrived. Nothing
        outside it touches a loaded word, since that would wait for the load."""
        self.loads_in_second_stage = False
        """Whether a load has to be there, because its address depends on a lane or on a load."""
        self._numbers = itertools.count()
        self._atoms: dict[Atom, Term] = {}
        self._variables: set[Symbol] = set()
        self._indices: dict[Dim, Term] = {}
        self._comparisons: dict[tuple[Dim, Dim], Term | bool] = {}
        self._known: dict[tuple[str, str, tuple[Term, ...]], Term] = {}

    def name(self, stem: str = "t") -> str:
        return f"{stem}{next(self._numbers)}"

    def fixed(self, text: str, ctype: str) -> Term:
        """Something that is the same throughout the function."""
        return self._known.setdefault((text, ctype, ()), Term(text, ctype, self.top))

    # Statements.

    def let(self, ctype: str, template: str, *operands: Term) -> Term:
        key = (template, ctype, operands)
        if key not in self._known:
            scope, name = self.scope_of(*operands), self.name()
            loop = self.write(f"{ctype} {name} = {template};", *operands, scope=scope)
            self._known[key] = Term(name, ctype, scope, loop is not None, loop)
        return self._known[key]

    def write(
        self, template: str, *operands: Term, scope: Scope, each_lane: bool = False
    ) -> LaneLoop | None:
        """Add a statement to `scope`. Returns the loop that it went into, if it varies."""
        varies = each_lane or any(term.varies for term in operands)
        loop = scope.lane_loop() if varies else None
        line = template.format(*(self._use(term, loop) for term in operands))
        (loop.lines if loop else scope.items).append(line)
        return loop

    def scope_of(self, *terms: Term) -> Scope:
        return max((term.scope for term in terms), key=lambda s: s.depth, default=self.top)

    def _use(self, term: Term, loop: LaneLoop | None) -> str:
        home = term.local_to
        if home is None or home is loop:
            return term.text
        if not term.spilled:
            assert home.lanes.capacity is not None
            term.spilled = True
            home.before.append(f"{term.ctype} {term.text}s[{home.lanes.capacity}];")
            home.lines.append(f"{term.text}s[l] = {term.text};")
        return f"{term.text}s[l]"

    # Scopes and their variables.

    @contextmanager
    def block(self, parent: Scope, header: str = "") -> Iterator[Scope]:
        """A nested scope. It is placed when it ends, after all that was hoisted out of it."""
        scope = Scope(header, parent.depth + 1, parent.lanes)
        yield scope
        scope.close_lane_loop()
        parent.close_lane_loop()
        parent.items.append(scope)

    @contextmanager
    def loop(
        self, parent: Scope, extent: Dim, strips: Strips | None = None
    ) -> Iterator[tuple[Scope, Symbol]]:
        name, pragma = self.name("n"), ""
        if self.gpu:
            pragma = "UNROLL " if dims.is_at_most(extent, _UNROLLED) else '_Pragma("unroll 4") '
        with self._strip(parent, extent, strips) as (strip, first, end):
            header = f"{pragma}for (ix {name} = {first}; {name} < {end}; {name}++)"
            with self.block(strip, header) as scope:
                yield scope, self.variable(Term(name, "ix", scope), extent)

    @contextmanager
    def lane_loop(
        self, parent: Scope, extent: Dim, strips: Strips | None = None
    ) -> Iterator[tuple[Scope, Dim]]:
        """A loop whose iterations are lanes."""
        with self._strip(parent, extent, strips) as (strip, first, end), self.block(strip) as scope:
            if strips is None:
                yield scope, self.add_lanes(scope, extent)
                return
            count = None if dims.is_multiple(extent, strips.length) else f"{end} - {first}"
            start = self.variable(Term(first, "ix", strip), extent)
            yield scope, start + self.add_lanes(scope, strips.length, count)

    @contextmanager
    def _strip(
        self, parent: Scope, extent: Dim, strips: Strips | None
    ) -> Iterator[tuple[Scope, str, str]]:
        """The scope of one strip of `range(extent)`, and the strip's start and end."""
        if strips is None:
            yield parent, "0", self.index(extent).text
            return
        self.expect_index(extent + strips.length)
        first, end, size = self.name("strip"), self.name("strip"), self.index(extent).text
        header = f"for (ix {first} = 0; {first} < {size}; {first} += {strips.length})"
        with self.block(parent, "ROLLED " * self.gpu + header) as scope:
            full = f"{first} + {strips.length}"
            scope.items.append(f"ix {end} = {full} < {size} ? {full} : {size};")
            yield scope, first, end
            strips.after(scope)

    @contextmanager
    def shared_loop(
        self, parent: Scope, extent: Dim, threads: int, strips: Strips | None = None
    ) -> Iterator[tuple[Scope, Symbol]]:
        """A loop whose iterations are dealt out to `threads` threads, by their `thread_in_row`."""
        self.expect_index(extent + threads)
        with self.loop(parent, dims.ceil_div(extent, threads), strips) as (scope, step):
            name = self.name("n")
            scope.items.append(f"ix {name} = {step} * {threads} + thread_in_row;")
            if not dims.is_multiple(extent, threads):
                scope.items.append(f"if ({name} >= {self.index(extent).text}) continue;")
            yield scope, self.variable(Term(name, "ix", scope), extent)

    def variable(self, term: Term, extent: Dim) -> Symbol:
        """A symbol for `term`, which is in `range(extent)`."""
        self.expect_index(extent)
        symbol = Symbol.below(term.text, extent)
        self._atoms[symbol] = term
        self._variables.add(symbol)
        return symbol

    def parameter(self, name: str, extent: Dim) -> Dim:
        return 0 if extent == 1 else self.variable(Term(name, "ix", self.top), extent)

    def add_lanes(self, scope: Scope, most: Dim, count: str | None = None) -> Dim:
        """Give `scope` up to `most` lanes, and return the lane."""
        if most == 1:
            return 0
        lane = self.variable(Term("l", "ix", scope, varies=True), most)
        capacity = most if isinstance(most, int) and most <= MOST_LANES else None
        scope.lanes = Lanes(lane, count or self._known_size(most).text, capacity)
        return lane

    # Index arithmetic.

    def index(self, dim: Dim) -> Term:
        """The value of `dim`. The kernel's index type is made wide enough for all its terms."""
        if dim not in self._indices:
            wraps = self._may_overflow(dim) and _is_proved_to_fit(dim)
            if not wraps:
                self.expect_index(dim)
            self._indices[dim] = self._index(dim, wraps)
        return self._indices[dim]

    def offset(self, dim: Dim, elements: Dim) -> Term:
        """The value of `dim`, which is used only where it is in `range(elements)`.

        Arithmetic modulo 2**32 gives that value however large the terms are, so the index type
        has only to hold `elements`.
        """
        if dim in self._indices or not self._may_overflow(dim):
            return self.index(dim)
        self.expect_index(elements)
        return self._index(dim, wraps=True)

    def expect_index(self, dim: Dim) -> None:
        """Makes the kernel's index type wide enough for `dim` and for each of its terms."""
        if self.gpu:
            self.function.indices.include(self.magnitude(dim))

    def magnitude(self, dim: Dim) -> Dim:
        return self.function.indices.magnitude(dim, self.is_fixed)

    def _may_overflow(self, dim: Dim) -> bool:
        """Whether `dim` has terms that cancel, and that 32 bits may not hold."""
        if not self.gpu or self.is_fixed(dim) or not has_remainder(dim):
            return False
        return dims.bounds(self.magnitude(dim))[1] > INT32_MAX

    def _known_size(self, dim: Dim) -> Term:
        """A literal if it can be, even in a function for any size."""
        is_literal = isinstance(dim, int) and 0 <= dim < 2**31
        return self.fixed(str(dim), "ix") if is_literal else self.index(dim)

    def split(self, dim: Dim, scope: Scope) -> tuple[Dim, Dim]:
        """`dim` as the sum of what is known in `scope` and what is known only further in."""
        terms = (n * dims.product(monomial) for monomial, n in dims.terms_of(dim))
        outer = sum(term for term in terms if self.index_scope(term).depth <= scope.depth)
        return outer, dim - outer

    def is_fixed(self, dim: Dim) -> bool:
        """Whether the host can compute it."""
        return self._variables.isdisjoint(dims.symbols_of(dim))

    def index_scope(self, dim: Dim) -> Scope:
        return self.scope_of(*(self._atoms[s] for s in dims.symbols_of(dim) & self._variables))

    def varies(self, dim: Dim) -> bool:
        return any(s in self._variables and self._atoms[s].varies for s in dims.symbols_of(dim))

    def _index(self, dim: Dim, wraps: bool) -> Term:
        if self.is_fixed(dim):
            return self.fixed(self.function.size(dim), "ix")
        if isinstance(dim, Atom):
            return self._compound(dim) if isinstance(dim, Compound) else self._atoms[dim]
        scales: dict[tuple[Atom, ...], Dim] = {}
        for monomial, coefficient in dims.terms_of(dim):
            moving = tuple(atom for atom in monomial if not self.is_fixed(atom))
            scale = coefficient * dims.product(atom for atom in monomial if atom not in moving)
            scales[moving] = scales.get(moving, 0) + scale
        products = [
            [*map(self.index, moving), self._index(scale, wraps)]
            if scale != 1 or not moving
            else [*map(self.index, moving)]
            for moving, scale in scales.items()
        ]
        steady = [factors for factors in products if not any(term.varies for term in factors)]
        if len(steady) not in (0, len(products)):
            others = (each for each in products if each not in steady)
            products = [[self._sum(steady, wraps)], *others]
        return self._sum(products, wraps)

    def _sum(self, products: list[list[Term]], wraps: bool) -> Term:
        operands = [term for factors in products for term in factors]
        if len(operands) == 1:
            return operands[0]
        factor = "(ux){}" if wraps else "{}"
        template = " + ".join(" * ".join([factor] * len(factors)) for factors in products)
        return self.let("ix", f"(ix)({template})" if wraps else template, *operands)

    def _compound(self, atom: Compound) -> Term:
        if atom.function is dims.Function.FLOOR_DIV:
            a, b = atom.operands
            if dims.is_at_most(0, a) and self.is_fixed(b) and dims.bounds(b)[0] >= 0:
                # A divisor is zero only for an empty tensor, whose loads are switched off.
                template = "(ix)((ux){} / (ux){})"
                divisor = self._known_size if self.varies(a) else self.index
                return self.let("ix", template, self.index(a), divisor(dims.maximum(b, 1)))
            return self.let("ix", "floor_div((ix){}, (ix){})", self.index(a), self.index(b))
        test = {"min": "{0} < {1}", "max": "{0} > {1}", "broadcast": "{0} != 1"}[
            atom.function.value
        ]
        result, *others = map(self.index, atom.operands)
        for other in others:
            result = self.let("ix", f"{test} ? {{0}} : {{1}}", result, other)
        return result

    def less(self, a: Dim, b: Dim) -> Term | bool:
        # Overlapping windows ask the same again and again, and a proof that fails is slow.
        if (a, b) not in self._comparisons:
            self._comparisons[a, b] = self._less(a, b)
        return self._comparisons[a, b]

    def _less(self, a: Dim, b: Dim) -> Term | bool:
        if (known := dims.is_less(a, b)) is not None:
            return known
        for symbol in dims.symbols_of(a - b) & self._variables:
            # Where a boundary falls between two runs of lanes, all of a run's lanes agree.
            if self._atoms[symbol].text == "l" and isinstance(lanes := symbol.extent, int):
                # A bound in whole runs stays on its side, so that several bounds share `runs`.
                bound = b // lanes if isinstance(b, int) and b % lanes == 0 else 0
                runs = (a - (b - bound * lanes)) // lanes
                if not self.varies(runs):
                    a, b = runs, bound
        return self.let("i32", "{} < {}", self.index(a), self.index(b))

    def both(self, *conditions: Term | bool) -> Term | bool:
        if False in conditions:
            return False
        result: Term | bool = True
        for term in conditions:
            if isinstance(term, Term):
                result = (
                    self.let("i32", "{} & {}", result, term) if isinstance(result, Term) else term
                )
        return result

    def negation(self, condition: Term | bool) -> Term | bool:
        return self.let("i32", "!{}", condition) if isinstance(condition, Term) else not condition

    def within(self, at: Dim, size: Dim) -> Term | bool:
        return self.both(self.less(-1 - at, 0), self.less(at, size))

    # The text.

    def text(self) -> str:
        self.top.close_lane_loop()
        return "".join(f"  {line}\n" for line in self._lines(self.top))

    def _lines(self, scope: Scope) -> Iterator[str]:
        for item in scope.items:
            if isinstance(item, str):
                yield item
            elif isinstance(item, Scope):
                yield f"{item.header} {{".lstrip()
                yield from (f"  {line}" for line in self._lines(item))
                yield "}"
            else:
                yield from item.before
                yield f"{self._pragma(item)}for (ix l = 0; l < {item.lanes.count}; l++) {{"
                yield from (f"  {line}" for line in item.lines)
                yield "}"
                yield from item.after

    def _pragma(self, loop: LaneLoop) -> str:
        if self.gpu:
            return "UNROLL "
        if not loop.independent:
            return ""
        return f'_Pragma("omp simd {" ".join(loop.clauses)}") ' if loop.clauses else "SIMD "


def _is_proved_to_fit(dim: Dim) -> bool:
    return bool(dims.is_at_most(dim, INT32_MAX) and dims.is_at_most(-INT32_MAX, dim))
