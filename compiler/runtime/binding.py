"""Turns a launch sequence's dimensions and buffers into the words that its kernels are given."""

import itertools
import math
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from compiler.errors import Category, Error
from compiler.ir.dims import MAX_SIZE, Dim, formulas, symbols_of
from compiler.ir.types import I64, Array, DType
from compiler.plan import Buffer, LaunchSequence
from compiler.runtime.device import Words, aligned
from compiler.runtime.memory import size_class

_LARGEST_ROUNDED_SLOT = 1 << 20


def slot_offsets(sizes: Iterable[int]) -> list[int]:
    """Where each slot starts in the arena, and last, where they end."""
    return [0, *itertools.accumulate(aligned(max(size, 1)) for size in sizes)]


def _rounded(size: int) -> int:
    """A small slot that grew with every token would move the later ones, and so change the
    arguments of most launches. So it grows by doubling."""
    return 1 << (size - 1).bit_length() if 0 < size < _LARGEST_ROUNDED_SLOT else size


@dataclass(frozen=True, eq=False, slots=True)
class Layout:
    """All that follows from one set of sizes."""

    numbers: list[int]
    """The value of each of the sequence's dimensions."""
    offsets: list[int]
    arena_bytes: int
    is_wide: bool
    """Whether the launches need their variants with 64-bit indices."""
    creates: list[tuple[DType, tuple[int, ...], int]]
    """The type, shape and bytes of each buffer that it creates."""
    size_classes: list[int]
    """Of the same buffers."""


class Binder:
    """Every word is an entry of one table: the distinct dimensions, then the addresses of the
    slots, of `reads` and of the created buffers. A weight's address counts as a dimension."""

    def __init__(
        self, sequence: LaunchSequence, fixed: Mapping[Buffer, int], max_blocks: int
    ) -> None:
        self._sequence = sequence
        self._max_blocks = max_blocks
        index: dict[Dim, int] = {}

        def number(dim: Dim) -> int:
            return index.setdefault(dim, len(index))

        self._slots = [list({number(each.bytes) for each in slot}) for slot in sequence.slots]
        self._shapes = [[number(dim) for dim in each.shape] for each in sequence.creates]
        self._limited = list({number(dim) for dim in sequence.limited})
        self._bounds = list({number(each.wide.bound) for each in sequence.launches if each.wide})
        self._blocks = list({number(launch.blocks) for launch in sequence.launches})
        words: list[int | Buffer] = []
        for launch in sequence.launches:
            words.append(number(launch.blocks))
            words += [number(fixed[each]) if each in fixed else each for each in launch.buffers]
            words += map(number, launch.sizes)
        self.symbols = tuple(symbols_of(*index))
        self._numbers = formulas(list(index), self.symbols)

        place = {each: len(index) + at for at, slot in enumerate(sequence.slots) for each in slot}
        local = {*place, *sequence.creates}
        self.reads = tuple({w: None for w in words if isinstance(w, Buffer) and w not in local})
        """The buffers from earlier steps."""
        self.creates = sequence.creates
        first = len(index) + len(sequence.slots)
        place.update(zip((*self.reads, *sequence.creates), itertools.count(first)))
        self._entries = np.array([place[w] if isinstance(w, Buffer) else w for w in words], I64)

    def lay_out(self, *values: int) -> Layout:
        """`values` are those of `symbols`."""
        numbers = self._numbers(*values)
        value = numbers.__getitem__
        self._check(max(map(value, self._limited), default=0), MAX_SIZE, "elements")
        self._check(max(map(value, self._blocks), default=0), self._max_blocks, "blocks")
        slots = [max(map(value, slot)) for slot in self._slots]
        *offsets, arena_bytes = slot_offsets(map(_rounded, slots) if self.symbols else slots)
        creates = []
        for buffer, entries in zip(self._sequence.creates, self._shapes, strict=True):
            shape = tuple(map(value, entries))
            if shape and min(shape) < 0:
                raise Error(Category.SHAPE, f"a tensor would have the shape {list(shape)}")
            creates.append((buffer.dtype, shape, math.prod(shape) * buffer.dtype.itemsize))
        classes = [size_class(size) for *_, size in creates]
        is_wide = max(map(value, self._bounds), default=0) > MAX_SIZE
        return Layout(numbers, offsets, arena_bytes, is_wide, creates, classes)

    def pack(self, layout: Layout, arena: int, *addresses: int) -> Words:
        table = [*layout.numbers, *[arena + offset for offset in layout.offsets], *addresses]
        try:
            numbers = array("q", table)
        except OverflowError:
            numbers = array("q", [(number + 2**63) % 2**64 - 2**63 for number in table])
        return array("q", np.frombuffer(numbers, I64)[self._entries].tobytes())

    def pack_iterations(self, first: Layout, second: Layout, arena: int, addresses: Array) -> Words:
        """The words of every iteration of a loop whose sizes grow linearly with the iteration.

        The layouts are those of the first two iterations, and `addresses` has a row for each.
        """
        start, step = np.array(first.numbers), np.subtract(second.numbers, first.numbers)
        numbers = start + step * np.arange(len(addresses))[:, None]
        slots = np.tile(np.array(first.offsets, I64) + arena, (len(addresses), 1))
        return array("q", np.hstack([numbers, slots, addresses])[:, self._entries].tobytes())

    @staticmethod
    def _check(count: int, limit: int, what: str) -> None:
        if count > limit:
            message = f"these inputs need a kernel over {count} {what}, and the limit is {limit}"
            raise Error(Category.LIMIT, message)
