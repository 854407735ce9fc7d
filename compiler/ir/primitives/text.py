"""Primitives on strings. The host runs them on every target."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.ir.dims import Bindings, Symbol
from compiler.ir.graph import Arrays, Primitive, Types
from compiler.ir.types import BOOL, I64, STRING, Array, TensorType


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), STRING)


@dataclass(frozen=True)
class Join(Primitive):
    """Each string of the first input, followed by that of the second. The shapes are equal."""

    host_only = True

    def infer(self, inputs: Types) -> Types:
        return inputs[:1]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [_each(str.__add__, *inputs)]


@dataclass(frozen=True)
class ChangeCase(Primitive):
    host_only = True

    upper: bool

    def infer(self, inputs: Types) -> Types:
        return inputs

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [_each(str.upper if self.upper else str.lower, inputs[0])]


@dataclass(frozen=True)
class FullMatch(Primitive):
    """Whether each whole string matches. As in RE2, classes such as `\\w` are ASCII."""

    host_only = True

    pattern: str

    def infer(self, inputs: Types) -> Types:
        return [TensorType(BOOL, inputs[0].shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        expression = re.compile(self.pattern, re.ASCII)
        return [_each(lambda text: bool(expression.fullmatch(text)), inputs[0])]


@dataclass(frozen=True)
class Split(Primitive):
    """Each string's pieces along a new last axis, filled up with empty ones, and their number."""

    host_only = True

    delimiter: str
    """If empty, any run of white space."""
    most_splits: int
    """Negative for no limit."""
    width: Symbol

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.width,)

    def infer(self, inputs: Types) -> Types:
        (x,) = inputs
        return [x.with_shape((*x.shape, self.width)), TensorType(I64, x.shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        (x,) = inputs
        rows = [text.split(self.delimiter or None, self.most_splits) for text in x.flat]
        counts = np.array([len(row) for row in rows], I64)
        width = int(counts.max(initial=0))
        pieces = np.array([row + [""] * (width - len(row)) for row in rows], STRING)
        return [pieces.reshape(*x.shape, width), counts.reshape(x.shape)]


@dataclass(frozen=True)
class Rank(Primitive):
    """Integers that compare as the strings do."""

    host_only = True

    def infer(self, inputs: Types) -> Types:
        return [TensorType(I64, inputs[0].shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [np.unique(inputs[0], return_inverse=True)[1].reshape(inputs[0].shape)]


@dataclass(frozen=True)
class Find(Primitive):
    """Where each string or number last occurs in a vector of keys, or -1. NaN finds NaN."""

    host_only = True

    def infer(self, inputs: Types) -> Types:
        return [TensorType(I64, inputs[0].shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        x, keys = inputs
        places = {key if key == key else None: place for place, key in enumerate(keys.tolist())}
        return [_each(lambda key: places.get(key if key == key else None, -1), x)]
