"""Operators that make a tensor from attributes, sizes or scalars."""

from collections.abc import Callable

import numpy as np

from compiler.errors import Category
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import read_one, read_shape, scalar, widen
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value, expect
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import F32, F64, I64, STRING, DType, is_float

_LITERALS: dict[str, tuple[Callable[[Node, str], object], DType]] = {
    "value_int": (Node.integer, I64),
    "value_ints": (Node.integers, I64),
    "value_float": (Node.number, F32),
    "value_floats": (Node.numbers, F32),
    "value_string": (Node.text, STRING),
    "value_strings": (Node.texts, STRING),
}


@operator("Constant")
def constant(b: Builder, node: Node) -> Value:
    if len(node.attributes) != 1:
        raise invalid(f"needs exactly one value attribute, but has {list(node.attributes)}")
    (name,) = node.attributes
    if name not in _LITERALS:
        return b.constant(node.array(name))
    getter, dtype = _LITERALS[name]
    return b.constant(getter(node, name), dtype)


@operator("ConstantOfShape")
def constant_of_shape(b: Builder, node: Node) -> Value:
    fill = node.array("value") if node.has("value") else np.zeros((), F32)
    return b.broadcast(scalar(b, b.constant(fill)), read_shape(b, node, node.input(0)))


@operator("Shape")
def shape(b: Builder, node: Node) -> Value:
    x = node.input(0)
    return b.sizes(x.shape[node.integer("start", 0) : node.integer("end", x.rank)])


@operator("Size")
def size(b: Builder, node: Node) -> Value:
    return b.scalar(node.input(0).size, I64)


@operator("Range")
def arange(b: Builder, node: Node) -> Value:
    start, limit, delta = (widen(b, scalar(b, x)) for x in node.inputs(3))
    count = (_real_count if is_float(start.dtype) else _integer_count)(b, start, limit, delta)
    too_long = isinstance(count, int) and count > dims.MAX_SIZE
    expect(not too_long, f"a range of {count} elements is too long", Category.LIMIT)
    steps = b.mul(b.cast(b.iota(count), start.dtype), delta)
    return b.cast(b.add(steps, start), node.input(0).dtype)


def _integer_count(b: Builder, *operands: Value) -> Dim:
    start, limit, delta = (read_one(b, x) for x in operands)
    b.require(1, Relation.AT_MOST, dims.absolute(delta), "delta must not be zero")
    distance = dims.select(dims.if_less(delta, 0), start - limit, limit - start)
    count = dims.maximum(dims.ceil_div(distance, dims.absolute(delta)), 0)
    if not isinstance(count, int):
        b.require(count, Relation.AT_MOST, dims.MAX_SIZE, "the range is too long")
    return count


def _real_count(b: Builder, *operands: Value) -> Dim:
    start, limit, delta = operands
    count = b.apply(Op.CEIL, b.div(b.cast(b.sub(limit, start), F64), b.cast(delta, F64)))
    # A delta of zero gives an infinity or NaN, which is refused like any other excess.
    bounded = b.where(b.less(count, 2.0**62), b.maximum(count, 0), 2.0**62)
    return read_one(b, b.cast(bounded, I64), 0, dims.MAX_SIZE)
