"""Index arithmetic: which element of its input a view shows, and where an element is stored."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.types import Shape

Index: TypeAlias = tuple[Dim, ...]
Order: TypeAlias = tuple[int, ...]
"""A tensor's axes as they lie in memory, outermost first."""


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for at, size in zip(index, shape, strict=True):
        flat = flat * size + at
    return flat


def unflatten(flat: Dim, shape: Sequence[Dim]) -> Index:
    """The inverse of `flatten`, for a `flat` that is in range."""
    index: list[Dim] = [0] * len(shape)
    real = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(real[1:]):
        outer = 0 if shape[axis] == 0 else flat // shape[axis]
        index[axis], flat = flat - outer * shape[axis], outer
    if real:
        index[real[0]] = flat
    return tuple(index)


def offset(index: Index, shape: Shape, order: Order) -> Dim:
    return flatten([index[axis] for axis in order], [shape[axis] for axis in order])


def reshape_groups(source: Shape, target: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest runs of axes that hold the same elements in both shapes; no axis of size 1."""
    old, new = ([i for i, n in enumerate(shape) if n != 1] for shape in (source, target))
    if len(old) == len(new) and _only_renames(source, target, old, new):
        yield from (([i], [j]) for i, j in zip(old, new, strict=True))
        return
    last = []
    while len(old) > 1 and len(new) > 1 and source[old[-1]] == target[new[-1]]:
        last.append(([old.pop()], [new.pop()]))
    while old or new:
        i, j = _first_run([source[axis] for axis in old], [target[axis] for axis in new])
        yield old[:i], new[:j]
        old, new = old[i:], new[j:]
    yield from reversed(last)


def _only_renames(source: Shape, target: Shape, old: list[int], new: list[int]) -> bool:
    """With all axes but one the same, that one is the same too, whatever it is called."""
    return sum(source[i] != target[j] for i, j in zip(old, new, strict=True)) <= 1


def _first_run(old: list[Dim], new: list[Dim]) -> tuple[int, int]:
    ends = {dims.product(new[:j]): j for j in range(len(new), 0, -1)}
    for i in range(1, len(old) + 1):
        if (j := ends.get(dims.product(old[:i]))) is not None:
            return i, j
    return len(old), len(new)


def reshaped(index: Index, source: Shape, target: Shape) -> Index:
    """The index in `target` of the element at `index` in `source`."""
    result: list[Dim] = [0] * len(target)
    for old, new in reshape_groups(source, target):
        flat = flatten([index[axis] for axis in old], [source[axis] for axis in old])
        for axis, at in zip(new, unflatten(flat, [target[axis] for axis in new]), strict=True):
            result[axis] = at
    return tuple(result)


def through_view(view: Value, index: Index) -> Index:
    """The index in the view's input of the view's element at `index`."""
    op, (x,) = view.op, view.inputs
    match op:
        case p.Reshape():
            return reshaped(index, view.shape, x.shape)
        case p.Transpose():
            return tuple(index[op.order.index(axis)] for axis in range(x.rank))
        case p.Slice():
            return tuple(s + i * n for s, i, n in zip(op.starts, index, op.steps, strict=True))
    sizes = zip(index, x.shape, view.shape, strict=True)
    return tuple(at if old == new else at * dims.if_less(1, old) for at, old, new in sizes)


def into_view(view: Value, index: Index) -> Index:
    """The inverse of `through_view`, for a reshape or a transpose."""
    if isinstance(view.op, p.Transpose):
        return tuple(index[axis] for axis in view.op.order)
    return reshaped(index, view.inputs[0].shape, view.shape)


def aligned(index: Index, operand: Value) -> Index:
    """The index in an operand of an elementwise operation."""
    return tuple(0 if size == 1 else at for at, size in zip(index, operand.shape, strict=False))
