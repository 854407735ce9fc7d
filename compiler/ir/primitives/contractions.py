"""Sums of products. Integers wrap, and floats add in fp32 or wider.

Both inputs have one type, except that uint8 may be multiplied by int8.
"""

from dataclasses import dataclass

import numpy as np

from compiler.errors import Category
from compiler.ir.dims import Bindings
from compiler.ir.graph import Arrays, Primitive, Types, expect
from compiler.ir.primitives.elementwise import widened
from compiler.ir.primitives.reductions import Window
from compiler.ir.types import (
    F32,
    F64,
    I8,
    I64,
    U8,
    Array,
    DType,
    Shape,
    TensorType,
    is_float,
    is_integer,
)

_LONG_SUM = 4096
"""A longer fp32 sum is taken in float64, because BLAS adds its blocks one after another."""


def _check_types(inputs: Types) -> None:
    a, b = inputs
    is_alike = a.dtype == b.dtype or (a.dtype, b.dtype) == (U8, I8)
    if not is_alike or not (is_float(a.dtype) or is_integer(a.dtype)):
        expect(False, f"cannot multiply {a.dtype.name} by {b.dtype.name}", Category.INVALID_MODEL)


def _matmul(a: Array, b: Array) -> Array:
    if is_integer(a.dtype) and a.size and b.size:
        # NumPy has no fast integer product, and doubles are exact while the sums stay under 2**53.
        wide_a, wide_b = a.astype(F64), b.astype(F64)
        if np.abs(wide_a).max() * np.abs(wide_b).max() * a.shape[-1] < 2**53:
            return np.asarray(wide_a @ wide_b).astype(I64).astype(a.dtype)
    if a.dtype == F32 and a.shape[-1] > _LONG_SUM:
        return np.asarray(np.matmul(a, b, dtype=F64), F32)
    return np.asarray(a @ b)


@dataclass(frozen=True, kw_only=True)
class Contraction(Primitive):
    """The base of the primitives that matrix instructions compute."""

    operand_type: DType | None = None
    """The type in which the inputs are multiplied. Floats are rounded to it, and integers are known
    to fit it. None means the inputs' own type, until a pass chooses one. A choice is final.
    With uint8, the second input fits int8 instead."""

    accumulator_type: DType | None = None
    """The type of the sums, which is then the type of the result too. None means that the sums have
    the inputs' arithmetic type, and that the result is rounded to the inputs' type."""

    def multiplied_as(self, dtype: DType) -> DType:
        """The type in which inputs of `dtype` are multiplied."""
        return dtype if self.operand_type is None else self.operand_type

    def result_type(self, inputs: Types, shape: Shape) -> TensorType:
        dtype = inputs[0].dtype if self.accumulator_type is None else self.accumulator_type
        return TensorType(dtype, shape)

    def operands(self, inputs: Arrays) -> list[Array]:
        """The inputs with the values that are multiplied, in their arithmetic type."""
        if self.accumulator_type is not None and is_integer(self.accumulator_type):
            return [x.astype(self.accumulator_type) for x in inputs]
        return [
            widened(x.astype(self.multiplied_as(x.dtype), copy=False) if is_float(x.dtype) else x)
            for x in inputs
        ]


@dataclass(frozen=True)
class MatMul(Contraction):
    """[..., M, K] by [..., K, N] with the same leading axes, or by one [K, N] for all of them."""

    def infer(self, inputs: Types) -> Types:
        _check_types(inputs)
        a, b = inputs
        fits = min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-2]
        if not fits or b.shape[:-2] not in ((), a.shape[:-2]):
            expect(False, f"cannot multiply {a} by {b}")
        return [self.result_type(inputs, (*a.shape[:-1], b.shape[-1]))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [_matmul(*self.operands(inputs))]


@dataclass(frozen=True)
class Conv(Contraction):
    """[batch, channels, ...] with [filters, channels / groups, ...]; the padding is zeros."""

    window: Window
    groups: int

    def infer(self, inputs: Types) -> Types:
        _check_types(inputs)
        x, w = inputs
        fits = x.rank == w.rank >= 3 and w.shape[2:] == self.window.size
        fits = fits and x.shape[1] == w.shape[1] * self.groups and w.shape[0] % self.groups == 0
        if not fits:
            expect(False, f"cannot convolve {x} with {w} in {self.groups} groups")
        shape = (x.shape[0], w.shape[0], *self.window.positions(x.shape[2:]))
        return [self.result_type(inputs, shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        x, w = self.operands(inputs)
        spatial = sizes.each(self.window.positions(x.shape[2:]))
        batch, pixels = len(x), int(np.prod(spatial))
        filters, channels = len(w) // self.groups, w.shape[1]
        is_long = x.dtype == F32 and np.prod(w.shape[2:]) > 64
        result = np.zeros((batch, self.groups, filters, pixels), F64 if is_long else x.dtype)
        by_tap = np.moveaxis(w, (0, 1), (-2, -1))
        for tap, elements in self.window.taps(x, 0, sizes):
            weights = np.ascontiguousarray(by_tap[tap]).reshape(self.groups, filters, channels)
            columns = elements.reshape(batch, self.groups, channels, pixels)
            result += weights * columns if channels == 1 else _matmul(weights, columns)
        return [result.reshape(batch, len(w), *spatial)]
