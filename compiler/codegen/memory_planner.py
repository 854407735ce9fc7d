"""Plans a launch sequence's memory by lifetimes. The plan holds for every shape."""

import math
from collections.abc import Collection, Sequence

from compiler.ir import dims
from compiler.ir.dims import Bindings
from compiler.plan import Buffer, Launch

_TYPICAL_SIZE = 64
"""Stands for every symbol when buffers are compared. A wrong guess costs only memory."""


def share_slots(
    launches: Sequence[Launch], outside: Collection[Buffer]
) -> tuple[tuple[Buffer, ...], ...]:
    """Groups the buffers that the launches write into slots of the arena.

    A buffer lives from its first write to its last use, however often it is updated in place
    between them. It takes the free slot that is nearest to it in size, or a new one. Buffers in
    `outside` exist before the sequence or after it, and so get no slot.
    """
    last_use = {buffer: i for i, launch in enumerate(launches) for buffer in launch.buffers}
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
        free.extend(
            slot_of[b] for b in dict.fromkeys(launch.buffers) if b in slot_of and last_use[b] == i
        )
    return tuple(map(tuple, slots))


def _typical_bytes(buffer: Buffer) -> int:
    sizes = Bindings()
    for symbol in dims.symbols_of(*buffer.shape):
        sizes.bind(symbol, _TYPICAL_SIZE)
    return max(sizes(buffer.bytes), 1)
