"""Comparisons of dimensions. True and False are proved for all sizes, and None means unknown."""

from compiler.ir.dims.expr import Dim, Expr, Symbol, bounds, divide, nonnegative


def is_at_most(a: Dim, b: Dim) -> bool | None:
    if bounds(a)[1] <= bounds(b)[0]:
        return True
    room = b - a
    if nonnegative(room):
        return True
    return False if nonnegative(-1 - room) else None


def is_less(a: Dim, b: Dim) -> bool | None:
    return is_at_most(a + 1, b)


def is_equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    if isinstance(b, int) and not isinstance(a, Expr):
        return False
    if isinstance(b, int) and isinstance(a, Symbol) and a.extent is None:
        return None if bounds(a)[0] <= b <= bounds(a)[1] else False
    return False if nonnegative(a - b - 1) or nonnegative(b - a - 1) else None


def is_multiple(dim: Dim, factor: int) -> bool:
    """Whether `factor` is proved to divide `dim`."""
    return divide(dim, factor)[1] == 0
