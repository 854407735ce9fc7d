"""The branches that are open at one point of the translation.

A graph is translated along a tree of paths, most often a single one. An If, or any node whose
rank depends on a run, forks its path. Two paths join again into an `If` primitive as soon as the
values that are still needed agree in rank; until then, each node is imported on both.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from compiler.errors import Category, Error
from compiler.frontend import packing
from compiler.frontend.containers import Item, Maybe
from compiler.frontend.node import attributed
from compiler.ir import dims, regions
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.folding import MAX_SIZES, dims_of, source_of
from compiler.ir.graph import Origin, Value
from compiler.ir.types import static


@dataclass(eq=False)
class Path:
    builder: Builder
    scope: ChainMap[str, Item | None] = field(default_factory=ChainMap)
    """Its first map has the names that were defined on this path alone."""
    facts: dict[Dim, bool] = field(default_factory=dict)
    """The conditions of the forks that lead here."""
    imported: dict[object, tuple[Item, ...]] = field(default_factory=dict)
    """The results of nodes, by operation and inputs. Exporters repeat their shape arithmetic in
    every layer."""

    def nested(self, builder: Builder | None = None) -> Path:
        """For a subgraph, in line or in a region of its own."""
        facts = dict(self.facts) if builder else self.facts
        return Path(builder or self.builder, self.scope.new_child(), facts)

    def fork(self, condition: Dim) -> Fork:
        then, otherwise = (self.nested(self.builder.region()) for _ in range(2))
        then.facts[condition], otherwise.facts[condition] = True, False
        return Fork(self, condition, then, otherwise, self.builder.origin)

    def lookup(self, names: Sequence[str]) -> list[Item | None]:
        return [self.scope[name] if name else None for name in names]


@dataclass(eq=False)
class Fork:
    base: Path
    condition: Dim
    then: Tree
    otherwise: Tree
    origin: Origin | None


Tree: TypeAlias = Path | Fork


def root(tree: Tree) -> Path:
    return tree.base if isinstance(tree, Fork) else tree


def leaves(tree: Tree) -> Iterator[Path]:
    if isinstance(tree, Fork):
        yield from leaves(tree.then)
        yield from leaves(tree.otherwise)
    else:
        yield tree


def without_branch(fork: Fork, taken: bool, error: Error) -> Tree:
    """Replaces a fork that has one ill-typed branch by the other branch, and a run-time check that
    the ill-typed one is not taken."""
    b = fork.base.builder
    b.origin = fork.origin
    message = f"the run takes a branch that cannot work ({error})"
    b.emit_all(p.Require(fork.condition, p.Relation.EQUAL, int(not taken), message, error.category))
    return only_branch(fork, fork.otherwise if taken else fork.then)


def with_ranks(tree: Tree, ranks: Mapping[str, int]) -> Tree:
    """`tree`, in which it is an error to take a branch that gives a name another rank."""

    def fits(arm: Tree) -> bool:
        return any(
            all(not isinstance(x := path.scope[n], Value) or x.rank == r for n, r in ranks.items())
            for path in leaves(arm)
        )

    if isinstance(tree, Path):
        return tree
    tree.then, tree.otherwise = with_ranks(tree.then, ranks), with_ranks(tree.otherwise, ranks)
    if fits(tree.then) == fits(tree.otherwise):
        return tree
    error = Error(Category.SHAPE, "a result of a loop's body would not have its declared rank")
    return without_branch(tree, not fits(tree.then), error)


def only_branch(fork: Fork, kept: Tree) -> Tree:
    base, start = fork.base, root(kept)
    base.builder.absorb(start.builder)
    base.scope.update(start.scope.maps[0])
    base.facts.update(start.facts)
    if isinstance(kept, Fork):
        return Fork(base, kept.condition, kept.then, kept.otherwise, kept.origin)
    return base


def returned(tree: Tree, caller: Path, inner: Sequence[str], outer: Sequence[str]) -> Tree:
    """A subgraph's tree as its caller's: only the outputs are kept, under the caller's names."""
    if isinstance(tree, Path):
        caller.scope.update(zip(outer, tree.lookup(inner), strict=True))
        return caller
    then, otherwise = (
        returned(
            arm, Path(root(arm).builder, caller.scope.new_child(), root(arm).facts), inner, outer
        )
        for arm in (tree.then, tree.otherwise)
    )
    return Fork(caller, tree.condition, then, otherwise, tree.origin)


def joined(tree: Tree, is_needed: Callable[[str], bool], *, force: bool = False) -> Tree:
    """`tree` with every fork closed that can be. With `force`, one that cannot is an error."""
    if isinstance(tree, Path):
        return tree
    then = tree.then = joined(tree.then, is_needed, force=force)
    otherwise = tree.otherwise = joined(tree.otherwise, is_needed, force=force)
    if isinstance(then, Fork) or isinstance(otherwise, Fork):
        return tree
    names = dict.fromkeys([*then.scope.maps[0], *otherwise.scope.maps[0]])
    for name in [name for name in names if not is_needed(name)]:
        for holder in (names, then.scope.maps[0], otherwise.scope.maps[0]):
            holder.pop(name, None)
    if not force and not all(_agree(then.scope[name], otherwise.scope[name]) for name in names):
        return tree
    try:
        _join(tree, then, otherwise, list(names))
    except Error as error:
        attributed(error, tree.origin)
        raise
    return tree.base


def _agree(x: Item | None, y: Item | None) -> bool:
    if isinstance(x, Maybe) and isinstance(y, Maybe):
        return 0 in (x.present, y.present) or _agree(x.content, y.content)
    if not isinstance(x, Value) or not isinstance(y, Value):
        return True
    # The value may be a shape, whose length will decide the rank of a later tensor.
    return x.shape == y.shape if _is_shape(x) and _is_shape(y) else x.rank == y.rank


def _is_shape(x: Value) -> bool:
    return isinstance(x.size, int) and x.size <= MAX_SIZES and dims_of(x) is not None


def _join(fork: Fork, then: Path, otherwise: Path, names: Sequence[str]) -> None:
    b, left, right = fork.base.builder, then.builder, otherwise.builder
    b.origin = left.origin = right.origin = fork.origin
    forms: dict[str, Item] = {}
    pairs: list[tuple[Value, Value]] = []
    for name in names:
        x, y = then.scope[name], otherwise.scope[name]
        if x is None or y is None or x is y:
            fork.base.scope[name] = x
            continue
        forms[name], y = packing.align(left, x, right, y)
        pairs += zip(
            packing.tensors_of(left, forms[name]), packing.tensors_of(right, y), strict=True
        )
    selected = [_selected(b, fork.condition, x, y, (left, right)) for x, y in pairs]
    rest = [pair for pair, value in zip(pairs, selected, strict=True) if value is None]
    arms = (left, [x for x, _ in rest]), (right, [y for _, y in rest])
    computed = iter(regions.branch(b, fork.condition, *arms))
    tensors = iter([value or next(computed) for value in selected])
    for name, form in forms.items():
        fork.base.scope[name] = packing.rebuild(b, form, tensors)


def _selected(
    b: Builder, condition: Dim, x: Value, y: Value, arms: Sequence[Builder]
) -> Value | None:
    """Selects between two tensors of dimensions symbolically, unless they use sizes that are
    defined inside a branch."""
    if x.type != y.type or not _is_shape(x) or not _is_shape(y):
        return None
    values = [
        dims.select(condition, *pair)
        for pair in zip(dims_of(x) or (), dims_of(y) or (), strict=True)
    ]
    if any(arm.defines_any(dims.symbols_of(*values)) for arm in arms):
        return None
    return b.emit(source_of(values, static(x.shape) or (), x.dtype))
