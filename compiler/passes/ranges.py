"""What is known of integers: proved bounds on quantised values, and guesses at open sizes.

`range_analysis` has the estimates for floats.
"""

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.folding import array_of
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import I32, is_integer, value_range
from compiler.passes.rewriting import is_op

_DEEPEST = 12
_WHOLE_IN_F16 = 2**11


def integer_range(value: Value, depth: int = _DEEPEST) -> tuple[int, int]:
    """Bounds on the elements, from at most `depth` nodes back."""
    if (array := array_of(value)) is not None and array.size:
        return int(array.min()), int(array.max())
    least, most = map(int, value_range(value.dtype))
    widens = isinstance(value.op, p.Cast) and is_integer(value.inputs[0].dtype)
    chooses = widens or isinstance(value.op, (*p.VIEWS, p.Pad))
    if not depth or value.dtype != I32 or not (chooses or is_op(value.op, Op.ADD, Op.SUB)):
        return least, most
    lows, highs = zip(*(integer_range(x, depth - 1) for x in value.inputs), strict=True)
    if chooses:
        low, high = min(lows), max(highs)
    elif is_op(value.op, Op.ADD):
        low, high = sum(lows), sum(highs)
    else:
        low, high = lows[0] - highs[1], highs[0] - lows[1]
    may_wrap = low < least or high > most
    return (least, most) if may_wrap else (low, high)


def largest_integer(value: Value) -> int:
    """A bound on the magnitude."""
    return max(map(abs, integer_range(value)))


def are_whole_in_fp16(*values: Value) -> bool:
    return all(largest_integer(value) <= _WHOLE_IN_F16 for value in values)


def guess_size(dim: Dim, size: int = 256) -> int:
    """The value of `dim` if each of its symbols were `size`."""
    sizes = dims.Bindings()
    for symbol in dims.symbols_of(dim):
        sizes.bind(symbol, size)
    return sizes(dim)
