"""Chooses between int8 and uint8 for each quantised activation on a GPU.

The two types differ only by 128 in the zero point. A zero point of 0 is worth having: a GEMM's sums
then need no correction, and a convolution's padding is the zeros that its tile loader supplies.
ONNX Runtime gives the result of a ReLU the type int8 and the zero point -128: that is uint8 and 0.
"""

from collections.abc import Sequence
from functools import partial

from compiler.ir import primitives as p
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import BYTES, F32, I8, I32, U8, DType, value_range
from compiler.passes.byte_products import byte_types
from compiler.passes.requantisation import keeps_quantised_order, unsaturated, without
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite

_OTHER = {I8: U8, U8: I8}
_SHIFT = {I8: -128, U8: 128}
"""What is added to a value of the other type to bring it into this one."""


def choose_byte_signs(graph: Graph, context: PassContext) -> Graph:
    """No precondition: it is exact.

    A quantiser is replaced by one of the other type and a conversion back. That conversion then
    moves on through the users, and ends in the zero points that they subtract.
    """
    if not context.gpu or not (types := byte_types(context)) or not _has_bytes(graph):
        return graph
    return rewrite(
        graph, partial(_quantise_in_other_type, types=types), _convert_later, _join_zeros
    )


def _has_bytes(graph: Graph) -> bool:
    return any(isinstance(node.op, p.Cast) and node.op.dtype in BYTES for node in graph.walk())


def _quantise_in_other_type(
    b: Rewriter, op: Primitive, inputs: Sequence[Value], types: Sequence[DType]
) -> Value | None:
    if not isinstance(op, p.Cast) or op.dtype not in BYTES or inputs[0].dtype != F32:
        return None
    other, whole = _OTHER[op.dtype], unsaturated(inputs[0], op.dtype)
    if whole is None or whole.size == 1 or other not in types:
        return None
    rounded, zero = whole.inputs if is_op(whole.op, Op.ADD) else (whole, b.scalar(0, F32))
    is_better = op.dtype not in types or scalar_of(zero) == -_SHIFT[other]
    if not is_better or not is_op(rounded.op, Op.ROUND) or not _is_whole(zero):
        return None
    low, high = value_range(other)
    shifted = b.add(rounded, b.add(zero, _SHIFT[other]))
    return _converted(b, b.cast(b.minimum(b.maximum(shifted, low), high), other))


def _is_whole(zero: Value) -> bool:
    number = scalar_of(zero)
    if number is not None:
        return float(number).is_integer()
    return isinstance(zero.op, p.Cast) and zero.inputs[0].dtype in BYTES


def _converted(b: Rewriter, q: Value) -> Value:
    """The same steps in the other 8-bit type."""
    return b.cast(b.sub(b.cast(q, I32), _SHIFT[q.dtype]), _OTHER[q.dtype])


def _before_conversion(x: Value) -> Value | None:
    """The `q` of which `x` is `_converted(q)`, if there is one."""
    if not isinstance(x.op, p.Cast) or x.dtype not in BYTES:
        return None
    wide, shift = without(x.inputs[0], Op.SUB)
    is_other = wide.op == p.Cast(I32) and wide.inputs[0].dtype == _OTHER[x.dtype]
    return wide.inputs[0] if is_other and shift == -_SHIFT[x.dtype] else None


def _convert_later(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    if inputs[0].dtype not in BYTES:
        return None
    sources = [q for x in inputs if (q := _before_conversion(x))]
    if len(sources) < len(inputs):
        return None
    if op == p.Cast(I32):
        return inputs[0].inputs[0]
    if keeps_quantised_order(op) or isinstance(op, p.Concat):
        return _converted(b, b.emit(op, *sources))
    return None


def _join_zeros(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """`(q - shift) - zero` is `q - (shift + zero)`."""
    if not is_op(op, Op.SUB) or inputs[0].dtype != I32 or inputs[1].size != 1:
        return None
    q, shift = without(inputs[0], Op.SUB)
    return None if shift is None else b.sub(q, b.add(inputs[1], shift))
