"""Plans a launch sequence's memory by lifetimes. The plan holds for every shape."""

import math
from collections.abc import Collection, Sequence

from compiler.ir import dims
from compiler.ir.dims import Bindings
from compiler.plan import STATUS, Buffer, Launch, LaunchSequence

_TYPICAL_SIZE = 64
"""Stands for every symbol when buffers are compared. A wrong guess costs only memory."""


def plan_sequence(launches: Sequence[Launch], kept: Sequence[Buffer]) -> LaunchSequence:
    """`kept` are the buffers that this sequence makes and later steps use."""
    last_use = {buffer: i for i, launch in enumerate(launches) for buffer in launch.buffers}
    slots = _share(launches, last_use, {*kept, STATUS})
    limited = tuple({size: None for launch in launches for size in launch.limited})
    return LaunchSequence(tuple(launches), slots, tuple(kept), limited)


def _share(
    launches: Sequence[Launch], last_use: dict[Buffer, int], outside: Collection[Buffer]
) -> tuple[tuple[Buffer, ...], ...]:
    """Each buffer takes the free slot that is nearest to it in size, or a new one."""
    slots: list[list[Buffer]] = []
    capacity: list[int] = []
    free: list[int] = []
    slot_of: dict[Buffer, int] = {}
    for i, launch in enumerate(launches):
        for buffer in launch.written:
            if buffer in slot_of or buffer in outside:
                continue
            size = _typical_bytes(buffer)
            if free:
                slot = min(free, key=lambda each: abs(math.log(capacity[each] / size)))
                free.remove(slot)
            else:
                slot = len(slots)
                slots.append([])
                capacity.append(0)
            slots[slot].append(buffer)
            slot_of[buffer], capacity[slot] = slot, max(capacity[slot], size)
        free.extend(slot_of[b] for b in launch.buffers if b in slot_of and last_use[b] == i)
    return tuple(map(tuple, slots))


def _typical_bytes(buffer: Buffer) -> int:
    sizes = Bindings()
    for symbol in dims.symbols_of(*buffer.shape):
        sizes.bind(symbol, _TYPICAL_SIZE)
    return max(sizes(buffer.bytes), 1)
