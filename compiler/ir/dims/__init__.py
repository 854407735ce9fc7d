"""Symbolic integers: tensor dimensions, and the index arithmetic inside kernels.

A `Dim` is an `int` or an `Expr`. `+ - * // %` work on both and give the canonical form, so `==`
is structural: True proves equality, and False proves nothing. The `is_*` functions answer True,
False, or None for unknown.
"""

from compiler.ir.dims.algebra import (
    absolute,
    broadcast,
    ceil_div,
    clamp,
    exact_div,
    if_equal,
    if_less,
    maximum,
    minimum,
    product,
    select,
    substitute,
    total,
    truncated_div,
)
from compiler.ir.dims.bindings import Bindings
from compiler.ir.dims.expr import (
    MAX_SIZE,
    Atom,
    Compound,
    Dim,
    Expr,
    Function,
    Symbol,
    bounds,
    split_linear,
    symbols_of,
    terms_of,
)
from compiler.ir.dims.formulas import formulas
from compiler.ir.dims.growth import is_too_complex, nested_compounds, running_totals
from compiler.ir.dims.proofs import is_at_most, is_equal, is_less, is_multiple

__all__ = [
    "MAX_SIZE",
    "Atom",
    "Bindings",
    "Compound",
    "Dim",
    "Expr",
    "Function",
    "Symbol",
    "absolute",
    "bounds",
    "broadcast",
    "ceil_div",
    "clamp",
    "exact_div",
    "formulas",
    "if_equal",
    "if_less",
    "is_at_most",
    "is_equal",
    "is_less",
    "is_multiple",
    "is_too_complex",
    "maximum",
    "minimum",
    "nested_compounds",
    "product",
    "running_totals",
    "select",
    "split_linear",
    "substitute",
    "symbols_of",
    "terms_of",
    "total",
    "truncated_div",
]
