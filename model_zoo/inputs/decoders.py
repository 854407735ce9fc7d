"""The inputs of a language model that must agree with each other, and with its key-value cache."""

import re
from dataclasses import dataclass

import numpy as np

from model_zoo.inputs.uses import Uses
from model_zoo.model import Array
from model_zoo.refs import Shape

_POSITIONS = re.compile(r"position")
_PAST_LENGTH = re.compile(r"past_seq\w*_len")
_HAS_CACHE = re.compile(r"use_cache")


@dataclass(frozen=True)
class DecoderCall:
    """One call of a decoder: `length` new tokens after `past` cached ones."""

    batch: int
    length: int
    past: int

    @property
    def padding(self) -> Array:
        """[batch, 1]: how much of each row's past is padding. It is on the left, as in batched
        generation, so the new tokens are never masked."""
        return np.arange(self.batch)[:, None] * self.past // (self.batch + 1)

    def value(self, name: str, shape: Shape, uses: Uses) -> Array | None:
        """The value of an input, or None if any will do."""
        total, lowered = self.past + self.length, name.lower()
        if "mask" in lowered and shape == (self.batch, total):
            return np.arange(total) >= self.padding
        if _POSITIONS.search(lowered) and shape[-1:] == (self.length,):
            skipped = self.padding if shape[-2:-1] == (self.batch,) else 0
            return np.broadcast_to(np.arange(self.past, total) - skipped, shape)
        if uses.is_operand(name, "GroupQueryAttention", 5):
            return np.full(shape, total - 1)
        if uses.is_operand(name, "GroupQueryAttention", 6):
            return np.full(shape, total)
        if _PAST_LENGTH.search(lowered):
            return np.full(shape, self.past)
        return np.full(shape, self.past > 0) if _HAS_CACHE.search(lowered) else None
