"""Runs all the iterations of a counted loop as one launch sequence, without the host between them.

On a GPU the whole loop becomes one graph, and on a CPU one native call. Nothing is copied between
iterations: a scan output is written straight into its row of the stack, where the next iteration
may read it, and any other carried value alternates between two buffers.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from compiler.ir import dims
from compiler.ir.dims import Bindings, Dim, Symbol
from compiler.ir.types import I64, STRING
from compiler.plan import Buffer, HostLoop, LaunchSequence
from compiler.runtime.binding import Binder, Layout
from compiler.runtime.device import INPUT_ALIGNMENT, Device, Routine, Tensor
from compiler.runtime.memory import Memory

_MOST_LAUNCHES = 1 << 15
"""A longer loop stays on the host, since its graph would take too much memory."""
_LARGEST_ARGUMENT = 2**62
_REMEMBERED = 16


def can_unroll(loop: HostLoop) -> bool:
    """Whether the body only launches kernels, and is the same in all but some linear arguments."""
    body, iteration = loop.body, loop.iteration
    if len(body.steps) != 1 or not isinstance(sequence := body.steps[0], LaunchSequence):
        return False
    if loop.proceed != 1 or loop.fresh or any(each.dtype == STRING for each in body.params):
        return False
    stacked = body.results[loop.carried :]
    if not set(body.results) <= set(sequence.creates) or len(set(stacked)) < len(stacked):
        return False
    buffers = (*sequence.creates, *(each for slot in sequence.slots for each in slot))
    steady = [dim for each in buffers for dim in each.shape]
    steady += [launch.blocks for launch in sequence.launches]
    arguments = [dim for launch in sequence.launches for dim in launch.sizes]
    is_linear = all(_is_linear(dim, iteration) for dim in arguments)
    return is_linear and iteration not in dims.symbols_of(*steady)


def _is_linear(dim: Dim, symbol: Symbol) -> bool:
    return symbol not in dims.symbols_of(*dims.split_linear(dim, symbol))


class UnrolledLoop:
    def __init__(
        self, loop: HostLoop, device: Device, memory: Memory, addresses: Mapping[Buffer, int]
    ) -> None:
        (sequence,) = loop.body.steps
        assert isinstance(sequence, LaunchSequence)
        sequence = device.prepare(sequence)
        self._loop, self._sequence, self._memory = loop, sequence, memory
        self._binder = Binder(sequence, addresses, device.max_blocks)
        self._layout = lru_cache(3 * _REMEMBERED)(self._binder.lay_out)
        routine = device.routine(sequence.launches)
        self._bound = lru_cache(_REMEMBERED)(partial(_bind, loop, self._binder, routine))

    def run(self, sizes: Bindings, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """The loop's outputs; or None, if at these sizes the host has to run it."""
        loop, memory = self._loop, self._memory
        trips = sizes(loop.trips)
        if trips < 2 or trips * len(self._sequence.launches) > _MOST_LAUNCHES:
            return None
        first, second, last = (self._layout_at(sizes, each) for each in (0, 1, trips - 1))
        described = dict(zip(self._sequence.creates, first.creates, strict=True))
        stacked = loop.body.results[loop.carried :]
        is_aligned = all(described[each][2] % INPUT_ALIGNMENT == 0 for each in stacked)
        is_small = max(map(abs, (*first.numbers, *last.numbers))) < _LARGEST_ARGUMENT
        if first.is_wide or last.is_wide or not is_aligned or not is_small:
            return None

        # Each buffer that the body creates gets a tensor with a row for each iteration, or two.
        holders, places = {}, []
        for buffer, (dtype, shape, size) in described.items():
            if buffer in stacked:
                pair = [memory.tensor(dtype, (trips, *shape), trips * size)] * 2
                places.append((memory.address_of(pair[0]), size, False))
            else:
                pair = [memory.tensor(dtype, shape, size) for _ in range(2)]
                even, odd = map(memory.address_of, pair)
                places.append((even, odd - even, True))
            holders[buffer] = pair
        given = tuple(map(memory.address_of, inputs))
        self._bound(first, second, trips, memory.arena(first.arena_bytes), given, tuple(places))()

        def final(buffer: Buffer) -> Tensor:
            holder = holders[buffer][(trips - 1) % 2]
            if buffer not in stacked:
                return holder
            dtype, shape, size = described[buffer]
            row = memory.address_of(holder) + (trips - 1) * size
            return memory.duplicate(Tensor(dtype, shape, row))

        carried = map(final, loop.body.results[: loop.carried])
        return [*carried, *(holders[each][0] for each in stacked)]

    def _layout_at(self, sizes: Bindings, iteration: int) -> Layout:
        sizes.bind(self._loop.iteration, iteration)
        return self._layout(*map(sizes.values.__getitem__, self._binder.symbols))


def _bind(
    loop: HostLoop,
    binder: Binder,
    routine: Routine,
    first: Layout,
    second: Layout,
    trips: int,
    arena: int,
    inputs: Sequence[int],
    places: Sequence[tuple[int, int, bool]],
) -> Callable[[], object]:
    """A place is a created buffer's first address, its stride, and whether it alternates."""
    iterations = np.arange(trips, dtype=I64)
    at = {
        buffer: start + stride * (iterations % 2 if alternates else iterations)
        for buffer, (start, stride, alternates) in zip(binder.creates, places, strict=True)
    }
    for slot, (param, address) in enumerate(zip(loop.body.params, inputs, strict=True)):
        at[param] = np.full(trips, address, I64)
        if slot < loop.carried:
            at[param][1:] = at[loop.body.results[slot]][:-1]
    addresses = np.stack([at[each] for each in (*binder.reads, *binder.creates)], axis=1)
    return routine.bind(binder.pack_iterations(first, second, arena, addresses)).start
