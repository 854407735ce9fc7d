"""Solves a monotonic tail for the levels that would give an output, by Gauss-Newton iteration.

A tail mixes values only in small blocks, such as the four numbers of one box. So the equations fall
apart into one small system for each block, and one run of the tail gives a column of each Jacobian.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from farm.verdicts.tails import BoundTail, Source
from model_zoo import Array

SPAN = 256
"""No two 8-bit values are more levels apart than this."""

_LARGEST_BLOCK = 16
_MOST_ITERATIONS = 8
_LONGEST_MOVE = 32
_CONVERGED = 1e-3


@dataclass(frozen=True)
class Blocks:
    """Which values of one source each output depends on. Moves have the shape blocks by members."""

    tail: BoundTail
    source: Source
    members: Array
    """The flat index in the source of each member of each block."""

    outputs: Array
    """The flat indices of the outputs that depend on this source alone."""

    block_of: Array
    """The block of each of those outputs."""

    @classmethod
    def of(cls, tail: BoundTail, source: Source) -> Self | None:
        """None if the blocks are large.

        Setting values to NaN shows which outputs read them. Doing so for the indices that have a
        given bit spells out the index that each output reads, unless it reads several on that axis.
        """
        shape, exact = tail.values[source.name].shape, tail.run({}).ravel()

        def readers(which: Source, chosen: Array) -> Array:
            return np.asarray(tail.run({which: np.where(chosen, np.nan, 0)}).ravel() != exact)

        alone = readers(source, np.array(True)) & np.isfinite(exact)
        for other in set(tail.tail.sources) - {source}:
            alone &= ~readers(other, np.array(True))
        block_of, mixed_axes = np.zeros(exact.size, int), []
        for axis, indices in enumerate(np.ix_(*map(np.arange, shape))):
            index, is_mixed = np.zeros(exact.size, int), False
            for bit in (1 << place for place in range((shape[axis] - 1).bit_length())):
                reads_set, reads_clear = (readers(source, indices & bit == b) for b in (bit, 0))
                is_mixed |= bool((reads_set & reads_clear & alone).any())
                index += bit * reads_set
            if is_mixed:
                mixed_axes.append(axis)
            else:
                block_of = block_of * shape[axis] + index
        size = math.prod(shape[axis] for axis in mixed_axes)
        if size > _LARGEST_BLOCK or not alone.any():
            return None
        flat = np.arange(math.prod(shape)).reshape(shape)
        members = np.moveaxis(flat, mixed_axes, range(-len(mixed_axes), 0)).reshape(-1, size)
        return cls(tail, source, members, np.flatnonzero(alone), block_of[alone])

    def as_source(self, moves: Array) -> dict[Source, Array]:
        arranged = np.empty(self.members.size)
        arranged[self.members] = moves
        return {self.source: arranged.reshape(self.tail.values[self.source.name].shape)}

    @cached_property
    def most_affected(self) -> Array:
        """For each member of each block, the flat index of the output that it moves most."""
        elements = np.zeros(self.members.shape, int)
        for member, slopes in enumerate(self._slopes(np.zeros(self.members.shape))):
            order = np.abs(slopes).argsort()
            elements[self.block_of[order], member] = self.outputs[order]
        return elements

    def solve(self, actual: Array, slack: Callable[[Array], Array]) -> tuple[Array, Array]:
        """How many levels each value must move from the reference's, and how uncertain that is.

        `slack` gives the error that each output may have after some moves. A value that the outputs
        do not determine, such as one behind a saturated Sigmoid, is uncertain by many levels.
        """
        moves = np.zeros(self.members.shape)
        allowed = slack(moves)
        for _ in range(_MOST_ITERATIONS):
            update, _ = self._update(actual, moves, allowed)
            moves += np.clip(update, -_LONGEST_MOVE, _LONGEST_MOVE)
            if np.abs(update).max() < _CONVERGED:
                break
        update, uncertainty = self._update(actual, moves, slack(moves))
        return moves, uncertainty + np.abs(update)

    def _run(self, moves: Array) -> Array:
        return np.asarray(self.tail.run(self.as_source(moves)).ravel()[self.outputs])

    def _slopes(self, moves: Array) -> Array:
        """For each member of a block, how much each output changes over one level."""
        halves = np.eye(self.members.shape[1]) / 2
        return np.array([self._run(moves + half) - self._run(moves - half) for half in halves])

    def _update(self, actual: Array, moves: Array, allowed: Array) -> tuple[Array, Array]:
        """One step of weighted least squares, and how much the allowed errors can change it."""
        count, size = self.members.shape

        def by_block(values: Array) -> Array:
            return np.bincount(self.block_of, values, count)

        allowed = allowed.ravel()[self.outputs]
        residual = (actual.ravel()[self.outputs] - self._run(moves)) / allowed
        columns = self._slopes(moves) / allowed
        usable = np.isfinite(residual) & np.isfinite(columns).all(0)
        residual, columns = np.where(usable, residual, 0), np.where(usable, columns, 0)
        normal = np.array([[by_block(a * b) for a in columns] for b in columns]).transpose(2, 0, 1)
        # The ridge keeps the system regular where the outputs do not determine a value.
        covariance = np.linalg.inv(normal + np.eye(size) * (SPAN**-2 + 1e-12 * normal))
        gradient = np.array([by_block(column * residual) for column in columns])
        variance = np.diagonal(covariance, axis1=1, axis2=2)
        # By the Cauchy-Schwarz inequality, n errors add up to at most sqrt(n) standard deviations.
        equations = np.maximum(by_block(usable), 1)[:, None]
        return np.einsum("bij,jb->bi", covariance, gradient), np.sqrt(variance * equations)
