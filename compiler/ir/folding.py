"""Computing a node while the graph is built: on constants, and on tensors of dimensions."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from compiler.files.memory_map import release_copied
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Bindings, Dim
from compiler.ir.evaluate import run
from compiler.ir.graph import Arrays, Primitive, Types, Value
from compiler.ir.primitives import Op
from compiler.ir.types import BF16, BOOL, F16, F32, I32, I64, Array, DType, is_integer, static

MAX_FOLDED_ELEMENTS = 1 << 16
"""A constant that would grow past this is not folded; kernels compute it instead."""

MAX_SIZES = 64
"""The most elements that a tensor of dimensions has."""

_PADDING_GROWTH = 64
_SIZE_TYPES = (I64, I32, BOOL)
_COPIED_ELEMENTS = 4096
_HELD_FLOATS = (F16, BF16)
_WIDE_TYPES = (I32, F32)


def array_of(value: Value) -> Array | None:
    """The contents of a constant. Those of a large one may have a narrower type than it."""
    return value.op.array if isinstance(value.op, p.Constant) else None


def is_held_narrow(value: Value) -> bool:
    """Whether it is a large constant whose array has a narrower type than its own. Folding
    arithmetic on it would make a wider copy."""
    return isinstance(value.op, p.Constant) and value.op.wider is not None


def scalar_of(value: Value) -> float | None:
    """The number that every element is, for a one-element constant or a view of one."""
    while isinstance(value.op, p.VIEWS):
        value = value.inputs[0]
    array = array_of(value)
    return array.item() if array is not None and array.size == 1 else None


def dims_of(value: Value) -> list[Dim] | None:
    """The elements of an integer or boolean tensor, where no run is needed to know them."""
    if isinstance(value.op, p.Sizes):
        return list(value.op.values)
    array = array_of(value)
    if array is not None and array.dtype.kind in "iub":
        return [int(element) for element in array.ravel().tolist()]
    return None


def source_of(values: Sequence[Dim], shape: tuple[int, ...], dtype: DType) -> Primitive:
    sizes = p.Sizes(tuple(values), shape, dtype)
    if static(values) is None:
        return sizes
    return p.Constant(run(sizes, [], sizes.infer([]), Bindings())[0])


def fold(op: Primitive, inputs: Sequence[Value], types: Types) -> list[Primitive] | None:
    """Sources that stand for the results, if they can be had now."""
    if not types or isinstance(op, p.Constant | p.Sizes | p.BlockDecode) or op.regions:
        return None
    if not all(isinstance(value.op, p.Constant | p.Sizes) for value in inputs):
        return None
    shapes = [static(each.shape) for each in types]
    if any(shape is None for shape in shapes):
        return None
    elements = sum(math.prod(shape or ()) for shape in shapes)
    arrays = [array for value in inputs if (array := array_of(value)) is not None]
    if len(arrays) == len(inputs) and not op.mentioned_symbols():
        given = sum(array.size for array in arrays)
        growth = _PADDING_GROWTH if isinstance(op, p.Pad | p.Concat) else 1
        if elements > max(given * growth, _limit(op)):
            return None
        if elements <= _COPIED_ELEMENTS:
            return _computed(op, arrays, inputs, types)
        held = _without_widening(op, arrays, types[0].dtype)
        sources: list[Primitive] = [held] if held else _computed(op, arrays, inputs, types)
        release_copied(arrays)
        return sources
    if elements > MAX_SIZES or types[0].dtype not in _SIZE_TYPES:
        return None
    folded = _fold_sizes(op, inputs)
    # Arithmetic that is not folded stays in the graph, and the host evaluates it node by node.
    if folded is None or any(map(dims.is_too_complex, folded.flat)):
        return None
    return [source_of(folded.ravel().tolist(), folded.shape, types[0].dtype)]


def _computed(
    op: Primitive, arrays: Arrays, inputs: Sequence[Value], types: Types
) -> list[Primitive]:
    arrays = [a.astype(x.dtype, copy=False) for a, x in zip(arrays, inputs, strict=True)]
    return [p.Constant(array) for array in run(op, arrays, types, Bindings())]


def _without_widening(op: Primitive, arrays: Arrays, dtype: DType) -> p.Constant | None:
    """Folds a cast or a view without widening the array, if the array's narrower type holds the
    result exactly."""
    held = arrays[0].dtype if arrays else dtype
    is_narrower = (is_integer(held) or held in _HELD_FLOATS) and held.itemsize < dtype.itemsize
    if not is_narrower or dtype not in _WIDE_TYPES or not np.can_cast(held, dtype):
        return None
    if isinstance(op, p.Cast):
        return p.Constant(arrays[0], dtype)
    if isinstance(op, (*p.VIEWS, p.Concat)) and all(each.dtype == held for each in arrays):
        return p.Constant(op.evaluate(arrays, Bindings())[0], dtype)
    return None


def folds_on_dims(op: Primitive, dtypes: Sequence[DType]) -> bool:
    """Whether `fold` takes it where its operands are small tensors of dimensions. `dtypes` are
    theirs and its result's."""
    if any(dtype not in _SIZE_TYPES for dtype in dtypes):
        return False
    if isinstance(op, p.Elementwise):
        return op.op in _ON_DIMS and (op.op not in _LOGICAL or dtypes[0] == BOOL)
    return isinstance(op, (*p.VIEWS, p.Concat, p.Cast, p.Reduce)) and not op.mentioned_symbols()


def _limit(op: Primitive) -> int:
    # A kernel computes a broadcast or an iota for free, but would have to load it if it were
    # folded.
    return MAX_SIZES * 16 if isinstance(op, p.Broadcast | p.Iota) else MAX_FOLDED_ELEMENTS


def _fold_sizes(op: Primitive, inputs: Sequence[Value]) -> Array | None:
    operands = []
    for value in inputs:
        shape = static(value.shape)
        if value.dtype not in _SIZE_TYPES or shape is None or math.prod(shape) > MAX_SIZES:
            return None
        operands.append(np.array(dims_of(value), object).reshape(shape))
    match op:
        case p.Elementwise() if op.op in _ON_DIMS and (
            op.op not in _LOGICAL or inputs[0].dtype == BOOL
        ):
            return _each(_ON_DIMS[op.op], operands)
        case p.Cast():
            return _each(lambda a: 1 - dims.if_equal(a, 0) if op.dtype == BOOL else a, operands)
        case p.Reduce() if operands[0].size:
            combine = np.frompyfunc(_ON_DIMS[op.op], 2, 1)
            along = functools.partial(combine.reduce, keepdims=True)
            return np.asarray(functools.reduce(along, op.axes, operands[0]), object)
        case p.Take() if (indices := array_of(inputs[1])) is not None:
            return np.asarray(op.evaluate([operands[0], indices], Bindings())[0], object)
    if isinstance(op, (*p.VIEWS, p.Concat, p.Pad)) and not op.mentioned_symbols():
        return np.asarray(op.evaluate(operands, Bindings())[0], object)
    return None


def _each(function: Callable[..., Dim], operands: list[Array]) -> Array:
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), object)


_LOGICAL = (Op.NOT, Op.AND, Op.OR, Op.XOR)
_ON_DIMS: dict[Op, Callable[..., Dim]] = {
    Op.NEG: lambda a: -a,
    Op.ABS: dims.absolute,
    Op.NOT: lambda a: 1 - a,
    Op.ADD: lambda a, b: a + b,
    Op.SUB: lambda a, b: a - b,
    Op.MUL: lambda a, b: a * b,
    Op.DIV: dims.truncated_div,
    Op.REM: lambda a, b: (a - b * dims.truncated_div(a, b)) * (1 - dims.if_equal(b, 0)),
    Op.MIN: dims.minimum,
    Op.MAX: dims.maximum,
    Op.AND: dims.minimum,
    Op.OR: dims.maximum,
    Op.XOR: lambda a, b: dims.absolute(a - b),
    Op.EQ: dims.if_equal,
    Op.LT: dims.if_less,
    Op.LE: lambda a, b: dims.if_less(a, b + 1),
    Op.SELECT: dims.select,
}
