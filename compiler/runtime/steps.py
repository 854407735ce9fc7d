"""The steps of a plan, prepared to run. What does not depend on a run is done once, here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Protocol

import numpy as np

from compiler.errors import Category, Error
from compiler.ir import primitives as p
from compiler.ir.dims import Bindings, Symbol, bounds, formulas, symbols_of
from compiler.ir.evaluate import bind_shape, evaluate
from compiler.ir.graph import Graph
from compiler.ir.types import STRING, Array
from compiler.plan import (
    Block,
    Branch,
    Buffer,
    Host,
    HostLoop,
    Launch,
    LaunchSequence,
    Reservation,
    Step,
)
from compiler.runtime.binding import Binder, Layout
from compiler.runtime.caches import CacheBuffers, require_apart
from compiler.runtime.checks import Checks
from compiler.runtime.device import Device, Launcher, Routine, Tensor
from compiler.runtime.forecast import Forecast
from compiler.runtime.memory import Memory
from compiler.runtime.unrolling import UnrolledLoop, can_unroll

# A launch sequence remembers as many sets of sizes as hold this many launches, within two limits.
_REMEMBERED_LAUNCHES = 4096
_FEWEST_REMEMBERED = 16
_MOST_REMEMBERED = 256
_REMEMBERED_OUTPUT_BYTES = 16 << 10
# A loop that cannot end early gets its whole stack at once, up to this size.
_EAGER_STACK_BYTES = 256 << 20


@dataclass(frozen=True)
class Context:
    """What the steps of one program share."""

    device: Device
    memory: Memory
    addresses: Mapping[Buffer, int]
    """Of the weights and the status word."""


@dataclass(slots=True)
class Frame:
    """The state of one run."""

    tensors: dict[Buffer, Tensor]
    sizes: Bindings
    times: list[tuple[Launch, float]] | None = None
    """If it is a list, launches are timed into it."""
    host_reads: int = field(default=0, init=False)
    reserved: Sequence[Tensor] = field(default=(), init=False)
    """The buffers of the caches so far. One whose length depends on data is reserved late."""


def fetch(device: Device, tensors: Sequence[Tensor]) -> bool:
    """Gives each tensor its array. Returns whether that meant waiting for the device."""
    absent = [tensor for tensor in tensors if tensor.array is None]
    if absent:
        for tensor, array in zip(absent, device.read(absent), strict=True):
            tensor.array = array
    return bool(absent)


def arrays_of(tensors: Sequence[Tensor]) -> list[Array]:
    return [tensor.array for tensor in tensors if tensor.array is not None]


class _Runner(Protocol):
    reads: Sequence[Buffer]
    creates: Sequence[Buffer]

    def run(self, frame: Frame) -> None: ...


class BlockRunner:
    def __init__(self, block: Block, context: Context) -> None:
        self._params, self._results = block.params, block.results
        runners = list(_runners(block.steps, context))
        last_use = {each: runner for runner in runners for each in (*runner.creates, *runner.reads)}
        own = dict.fromkeys([*block.params, *(b for runner in runners for b in runner.creates)])
        results = set(block.results)
        dead: dict[_Runner | None, list[Buffer]] = {}
        for buffer in own:
            dead.setdefault(None if buffer in results else last_use.get(buffer), []).append(buffer)
        self._steps = [(runner.run, dead.get(runner, ())) for runner in runners]
        self._dead_at_end = dead.get(None, ())

    def run(self, frame: Frame, arguments: Sequence[Tensor]) -> list[Tensor]:
        tensors = frame.tensors
        tensors.update(zip(self._params, arguments, strict=True))
        for run, dead in self._steps:
            run(frame)
            for buffer in dead:
                del tensors[buffer]
        results = [tensors[buffer] for buffer in self._results]
        for buffer in self._dead_at_end:
            del tensors[buffer]
        return results


def _runners(steps: Sequence[Step], context: Context) -> Iterator[_Runner]:
    """Launches need only the addresses of caches, so their shapes are set once a GPU is at work."""
    waiting: list[_Runner] = []
    for step in steps:
        if not isinstance(step, LaunchSequence):
            yield from waiting
            waiting.clear()
        yield (runner := _runner(step, context))
        if isinstance(runner, _ReservationRunner):
            waiting.append(_PresentsRunner(runner))
    yield from waiting


def _runner(step: Step, context: Context) -> _Runner:
    if isinstance(step, LaunchSequence):
        return _SequenceRunner(step, context)
    if isinstance(step, Host):
        is_small = all(bounds(b.bytes)[1] <= _REMEMBERED_OUTPUT_BYTES for b in step.outputs)
        return _HostRunner(step, context) if step.inputs or not is_small else _SizesRunner(step)
    if isinstance(step, Reservation):
        return _ReservationRunner(step, context)
    return _BranchRunner(step, context) if isinstance(step, Branch) else _LoopRunner(step, context)


class _SequenceRunner:
    def __init__(self, sequence: LaunchSequence, context: Context) -> None:
        sequence = context.device.prepare(sequence)
        self._launches = sequence.launches
        self._memory = context.memory
        self._binder = Binder(sequence, context.addresses, context.device.max_blocks)
        # The second is for sizes that need 64-bit indices.
        self._routines = [context.device.routine(sequence.launches)]
        if any(launch.wide for launch in sequence.launches):
            self._routines.append(context.device.routine(list(map(_widened, sequence.launches))))
        self.reads: Sequence[Buffer] = self._binder.reads
        self.creates: Sequence[Buffer] = sequence.creates
        share = _REMEMBERED_LAUNCHES // max(len(sequence.launches), 1)
        remember = lru_cache(min(max(share, _FEWEST_REMEMBERED), _MOST_REMEMBERED))
        self._layout = remember(self._binder.lay_out)
        # No method of self: a cycle would keep device memory until the garbage collector ran.
        self._bound = remember(partial(_bind, self._binder, self._routines))
        self._forecast = Forecast()

    def run(self, frame: Frame) -> None:
        tensors, memory = frame.tensors, self._memory
        sizes = list(map(frame.sizes.values.__getitem__, self._binder.symbols))
        layout = self._layout(*sizes)
        addresses = [memory.arena(layout.arena_bytes)]
        for buffer in self.reads:
            tensor = tensors[buffer]
            addresses.append(tensor.address or memory.address_of(tensor))
        blocks = memory.take(layout.size_classes)
        addresses += [block.allocation.address for block in blocks]
        if frame.times is None:
            launcher = self._bound(layout, *addresses)
            launcher.start()
            if sizes and launcher.prepare and self._forecast.observe(sizes, addresses):
                self._prepare_next()
        else:
            times = self._routines[layout.is_wide].time(self._binder.pack(layout, *addresses))
            timed = zip(self._launches, times, strict=True)
            frame.times += [(each, ms) for each, ms in timed if frame.sizes(each.blocks) > 0]
        # A GPU is at work by now, so this takes none of the call's time.
        for buffer, block, (dtype, shape, _) in zip(
            self.creates, blocks, layout.creates, strict=True
        ):
            tensors[buffer] = memory.lend(block, dtype, shape)

    def _prepare_next(self) -> None:
        """Does the host's work for the next run's sizes while the device computes this one."""
        with suppress(Error):  # If those sizes do come, their own run reports it.
            layout = self._layout(*self._forecast.sizes)
            if prepare := self._bound(layout, *self._forecast.addresses).prepare:
                prepare()


def _widened(launch: Launch) -> Launch:
    return replace(launch, kernel=launch.wide.kernel) if launch.wide else launch


def _bind(binder: Binder, routines: Sequence[Routine], layout: Layout, *addresses: int) -> Launcher:
    return routines[layout.is_wide].bind(binder.pack(layout, *addresses))


class _HostRunner:
    def __init__(self, step: Host, context: Context) -> None:
        self._graph = step.graph
        self._device = context.device
        self.reads: Sequence[Buffer] = step.inputs
        self.creates: Sequence[Buffer] = step.outputs

    def run(self, frame: Frame) -> None:
        inputs = [frame.tensors[buffer] for buffer in self.reads]
        frame.host_reads += fetch(self._device, inputs)
        results = evaluate(self._graph, arrays_of(inputs), frame.sizes)
        frame.tensors.update(zip(self.creates, map(Tensor.on_host, results), strict=True))


class _SizesRunner:
    """A host step without inputs depends on sizes alone, so its outcome is remembered, and with
    it the device's copy of its outputs."""

    def __init__(self, step: Host) -> None:
        self.reads: Sequence[Buffer] = ()
        self.creates: Sequence[Buffer] = step.outputs
        nodes = list(step.graph.walk())
        inner = {symbol for node in nodes for symbol in node.op.defines}
        inner |= {node.op.iteration for node in nodes if isinstance(node.op, p.Loop)}
        self._symbols = tuple({symbol for node in nodes for symbol in node.symbols()} - inner)
        checks = Checks(step.graph, self._symbols) if Checks.cover(step.graph) else None
        outcome = partial(_outcome, step.graph, checks, self._symbols)
        self._outcome = lru_cache(_MOST_REMEMBERED)(outcome)

    def run(self, frame: Frame) -> None:
        tensors, defined = self._outcome(*map(frame.sizes.values.__getitem__, self._symbols))
        if tensors:
            frame.tensors.update(zip(self.creates, tensors, strict=True))
        for symbol, value in defined:
            frame.sizes.bind(symbol, value)


def _outcome(
    graph: Graph, checks: Checks | None, symbols: Sequence[Symbol], *values: int
) -> tuple[list[Tensor], list[tuple[Symbol, int]]]:
    if checks and (defined := checks.passed(*values)) is not None:
        return [], defined
    sizes = Bindings()
    sizes.values.update(zip(symbols, values, strict=True))
    tensors = [Tensor.on_host(array) for array in evaluate(graph, [], sizes)]
    return tensors, list(sizes.values.items())[len(symbols) :]


class _ReservationRunner:
    def __init__(self, step: Reservation, context: Context) -> None:
        self.reads: Sequence[Buffer] = step.inputs
        self.creates: Sequence[Buffer] = step.outputs
        axes = [each.axis for each in step.reserves]
        self.buffers = CacheBuffers(context.device, context.memory, axes)
        self._capacities = [each.capacity for each in step.reserves]
        lengths = [each.length for each in step.reserves]
        self._symbols = tuple(symbols_of(*lengths))
        self._lengths = formulas(lengths, self._symbols)

    def lengths(self, frame: Frame) -> list[int]:
        return self._lengths(*map(frame.sizes.values.__getitem__, self._symbols))

    def run(self, frame: Frame) -> None:
        pasts = [frame.tensors[buffer] for buffer in self.reads]
        buffers = self.buffers.reserve(pasts, self.lengths(frame))
        is_first, frame.reserved = not frame.reserved, [*frame.reserved, *buffers]
        if not is_first:
            require_apart(frame.reserved)
        frame.tensors.update(zip(self.creates, buffers, strict=True))
        frame.sizes.values.update(zip(self._capacities, self.buffers.capacities, strict=True))


class _PresentsRunner:
    """The second half of a reservation, which cuts each buffer to its new length."""

    def __init__(self, reservation: _ReservationRunner) -> None:
        self._reservation = reservation
        self.reads = reservation.creates
        self.creates: Sequence[Buffer] = ()

    def run(self, frame: Frame) -> None:
        buffers = [frame.tensors[buffer] for buffer in self.reads]
        presents = self._reservation.buffers.presents(buffers, self._reservation.lengths(frame))
        frame.tensors.update(zip(self.reads, presents, strict=True))


def _bind_shapes(
    fresh: Sequence[Symbol], declared: Sequence[Buffer], tensors: Sequence[Tensor], frame: Frame
) -> None:
    if fresh:
        for buffer, tensor in zip(declared, tensors, strict=False):
            bind_shape(fresh, buffer.shape, tensor.shape, frame.sizes)


class _BranchRunner:
    def __init__(self, step: Branch, context: Context) -> None:
        self._step = step
        self._then = BlockRunner(step.then, context)
        self._otherwise = BlockRunner(step.otherwise, context)
        self.reads: Sequence[Buffer] = step.inputs
        self.creates: Sequence[Buffer] = step.outputs

    def run(self, frame: Frame) -> None:
        block = self._then if frame.sizes(self._step.condition) else self._otherwise
        results = block.run(frame, [frame.tensors[buffer] for buffer in self.reads])
        _bind_shapes(self._step.fresh, self.creates, results, frame)
        frame.tensors.update(zip(self.creates, results, strict=True))


class _LoopRunner:
    def __init__(self, step: HostLoop, context: Context) -> None:
        self._step = step
        self._context = context
        self._body = BlockRunner(step.body, context)
        self._unrolled = None
        if can_unroll(step):
            self._unrolled = UnrolledLoop(step, context.device, context.memory, context.addresses)
        self.reads: Sequence[Buffer] = step.inputs
        self.creates: Sequence[Buffer] = step.outputs

    def run(self, frame: Frame) -> None:
        step, sizes, carried = self._step, frame.sizes, self._step.carried
        values = [frame.tensors[buffer] for buffer in self.reads]
        unrolled = self._unrolled if frame.times is None else None
        if unrolled and (outputs := unrolled.run(sizes, values)):
            frame.tensors.update(zip(self.creates, outputs, strict=True))
            return
        trips = sizes(step.trips)
        expected = trips if isinstance(step.proceed, int) and step.proceed else 1
        stacks = [_Stack(self._context, expected) for _ in step.outputs[carried:]]
        for iteration in range(trips):
            sizes.bind(step.iteration, iteration)
            _bind_shapes(step.fresh, step.outputs, values[:carried], frame)
            results = self._body.run(frame, values)
            values[:carried] = results[:carried]
            for stack, tensor in zip(stacks, results[carried:], strict=True):
                stack.append(tensor)
            if not sizes(step.proceed):
                break
        results = values[:carried]
        for stack, buffer in zip(stacks, step.outputs[carried:], strict=True):
            if stack.count:
                results.append(stack.tensor())
            else:
                shape = [0 if dim in step.fresh else max(sizes(dim), 0) for dim in buffer.shape]
                results.append(Tensor.on_host(np.empty(shape, buffer.dtype)))
        _bind_shapes(step.fresh, step.outputs, results, frame)
        frame.tensors.update(zip(self.creates, results, strict=True))


class _Stack:
    """A scan output. Rows are copied in as they come, so that the body reuses its addresses."""

    def __init__(self, context: Context, expected: int) -> None:
        self.count = 0
        self._context = context
        self._expected = expected
        self._capacity = 0
        self._strings: list[Array] = []

    def append(self, row: Tensor) -> None:
        if not self.count:
            self._dtype, self._shape, self._row_bytes = row.dtype, row.shape, row.bytes
        elif row.shape != self._shape:
            raise Error(Category.SHAPE, "a scan output changes shape")
        if row.dtype == STRING:
            self._strings += arrays_of([row])
        else:
            if self.count == self._capacity:
                self._grow()
            end = self._address + self.count * self._row_bytes
            self._context.device.copy(end, self._context.memory.address_of(row), self._row_bytes)
        self.count += 1

    def _grow(self) -> None:
        eager = min(self._expected, _EAGER_STACK_BYTES // max(self._row_bytes, 1))
        self._capacity = max(2 * self._capacity, eager, 1)
        memory = self._context.memory
        larger = memory.tensor(self._dtype, (), self._capacity * self._row_bytes)
        address = memory.address_of(larger)
        if self.count:
            self._context.device.copy(address, self._address, self.count * self._row_bytes)
        self._address: int = address
        self._owner = larger.owner

    def tensor(self) -> Tensor:
        if self._strings:
            return Tensor.on_host(np.stack(self._strings))
        return Tensor(self._dtype, (self.count, *self._shape), self._address, self._owner, True)
