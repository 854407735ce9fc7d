"""Primitives on strings. The host runs them on every target."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.ir.dims import Bindings, Symbol
from compiler.ir.graph import Arrays, Primitive, Types
from compiler.ir.types import BOOL, I64, STRING, U32, Array, TensorType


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
class Tokenize(Primitive):
    """Each string's tokens along a new last axis, filled up with `padding`."""

    host_only = True

    separators: tuple[str, ...]
    """Regular expressions, which split the string one after the other."""
    pattern: str
    """If there are no separators, the tokens are the matches of this."""
    shortest: int
    is_marked: bool
    """Whether the tokens stand between the characters for start of text and end of text."""
    padding: str
    width: Symbol

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.width,)

    def infer(self, inputs: Types) -> Types:
        return [inputs[0].with_shape((*inputs[0].shape, self.width))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        rows = [self._tokens(text) for text in inputs[0].flat]
        if self.is_marked and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        width = max(map(len, rows), default=0)
        tokens = np.array([row + [self.padding] * (width - len(row)) for row in rows], STRING)
        return [tokens.reshape(*inputs[0].shape, width)]

    def _tokens(self, text: str) -> list[str]:
        tokens = [text]
        if not self.separators:
            tokens = [match[0] for match in re.finditer(self.pattern, text, re.ASCII)]
        for separator in (re.compile(each, re.ASCII) for each in self.separators):
            # `split` also returns what the groups of a separator match.
            tokens = [
                t for whole in tokens for t in separator.split(whole)[:: separator.groups + 1]
            ]
        return [token for token in tokens if len(token) >= self.shortest]


@dataclass(frozen=True)
class MurmurHash(Primitive):
    """MurmurHash3_x86_32 of each string in UTF-8, or of each number's bytes."""

    host_only = True

    seed: int

    def infer(self, inputs: Types) -> Types:
        return [TensorType(U32, inputs[0].shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        (x,) = inputs
        keys = (key.encode() if x.dtype == STRING else key.tobytes() for key in x.flat)
        return [np.fromiter(map(self._hash, keys), U32).reshape(x.shape)]

    def _hash(self, key: bytes) -> int:
        def rotated(word: int, bits: int) -> int:
            word %= 2**32
            return (word << bits | word >> 32 - bits) % 2**32

        state = self.seed
        for at in range(0, len(key), 4):
            word = int.from_bytes(key[at : at + 4], "little")
            state ^= rotated(word * 0xCC9E2D51, 15) * 0x1B873593
            if at + 4 <= len(key):
                state = rotated(state, 13) * 5 + 0xE6546B64
        state = (state ^ len(key)) % 2**32
        state = (state ^ state >> 16) * 0x85EBCA6B % 2**32
        state = (state ^ state >> 13) * 0xC2B2AE35 % 2**32
        return state ^ state >> 16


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
