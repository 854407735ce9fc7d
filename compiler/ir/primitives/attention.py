"""Fused attention: two matrix products with a softmax between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from compiler.ir.dims import Bindings
from compiler.ir.graph import Arrays, Types
from compiler.ir.primitives.contractions import Contraction, MatMul
from compiler.ir.primitives.elementwise import Op, numpy_function, widened

T = TypeVar("T")


@dataclass(frozen=True)
class ScoreStep:
    """An elementwise operation between the first product and the softmax."""

    op: Op
    position: int
    """Where the scores stand among the operands."""
    other_operands: int

    def arrange(self, scores: T, others: Sequence[T]) -> list[T]:
        """All of the operands, in order."""
        return [*others[: self.position], scores, *others[self.position :]]


@dataclass(frozen=True)
class Attention(Contraction):
    """`softmax(scale * steps(q @ k)) @ v`, from q [..., M, D], k [..., D, N] and v [..., N, E].

    The scores are fp32 throughout. After q, k and v, the inputs are the key ranges if there are
    any, and then the other operands of each step. All of those broadcast against the scores as
    the operands of `Elementwise` do.
    """

    scale: float
    """Positive and finite."""
    steps: tuple[ScoreStep, ...]
    has_key_ranges: bool
    """Whether two int32 inputs give, for each query, its first key and the one after its last.
    Their last axis is 1. The logits of the keys outside that range are minus infinity."""
    zero_if_masked: bool
    """Whether a row whose logits are all minus infinity gives zeros, and not NaNs."""
    optional_step: int | None = None
    """The number of a step that is a mask. A boolean input after the key ranges then says, for
    each query, whether to apply it. That spares reading a mask which only marks the range."""
    weight_steps: tuple[float, float] | None = None
    """Set if the model quantises the softmax. It is then multiplied by the first number, rounded to
    a whole one and limited to the second, before it multiplies v."""

    def key_ranges(self, inputs: Sequence[T]) -> Sequence[T]:
        """The inputs that have one element for each query: none, two or three."""
        return inputs[3 : 3 + 2 * self.has_key_ranges + (self.optional_step is not None)]

    def steps_with_operands(self, inputs: Sequence[T]) -> Iterator[tuple[ScoreStep, Sequence[T]]]:
        start = 3 + len(self.key_ranges(inputs))
        for step in self.steps:
            yield step, inputs[start : start + step.other_operands]
            start += step.other_operands

    def infer(self, inputs: Types) -> Types:
        q, k, v = inputs[:3]
        (scores,) = MatMul().infer([q, k])
        return [self.result_type(inputs, MatMul().infer([scores, v])[0].shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        q, k, v = self.operands(inputs[:3])
        scores = q @ k
        for number, (step, others) in enumerate(self.steps_with_operands(inputs)):
            changed = numpy_function(step.op)(*step.arrange(scores, [widened(x) for x in others]))
            scores = (
                np.where(inputs[5], changed, scores) if number == self.optional_step else changed
            )
        if self.has_key_ranges:
            first, end, key = inputs[3], inputs[4], np.arange(k.shape[-1])
            scores = np.where((first <= key) & (key < end), scores, -np.inf)
        largest = scores.max(-1, keepdims=True, initial=-np.inf)
        powers = np.exp((scores - largest) * self.scale)
        weights = powers / powers.sum(-1, keepdims=True)
        if self.weight_steps is not None:
            weights = np.minimum(np.rint(weights * self.weight_steps[0]), self.weight_steps[1])
        return [np.where((largest == -np.inf) & self.zero_if_masked, 0, weights) @ v]
