"""The host program: what is left of a graph once its nodes have become kernels.

A plan is data. It holds no address and no size, only dimensions, so one plan serves every shape.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from compiler.ir.dims import Dim, Symbol, product
from compiler.ir.graph import Graph, Origin
from compiler.ir.primitives import Reserve
from compiler.ir.types import I32, Array, DType, Shape

ALIGNMENT = 256
"""Every buffer that the runtime allocates starts at a multiple of this, and may be read up to the
next one. Memory that belongs to the caller must be aligned to 16 bytes on a GPU."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Dense row-major memory. One that crosses a region's or the program's edge has the type and
    the shape of its tensor. Strings stay on the host, as object arrays."""

    dtype: DType
    shape: Shape
    contents: Array | None = None
    """For a weight: an array of this shape, perhaps a strided view or of a wider type. It is
    converted and uploaded once."""

    @property
    def bytes(self) -> Dim:
        return product(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Kernel:
    """Every argument is 8 bytes: the buffers' addresses, then the sizes as int64.

    On a GPU these are the parameters of `extern "C" void name(...)`. On a CPU the function is
    `void name(const int64_t *arguments, int64_t first, int64_t end, void *workspace)`; it does
    the tasks from `first` to `end`, and any threads may share the tasks in any way.
    """

    name: str
    """Derived from the source, so equal names are equal kernels."""
    kind: str
    source: str
    """Several sources may be joined into one unit. Includes are relative to `kernels/`."""
    threads: int = 1
    """In a block, along x."""
    shared_bytes: int = 0
    """Dynamic shared memory for a block; on a CPU, the 64-byte aligned workspace of a thread."""
    effort: int = 1
    """Roughly how long it takes to build, in elementwise kernels."""
    spreading: tuple[tuple[int, int], ...] = ()
    """Pairs of a number of blocks and the shared memory to ask for in a grid of at most that many.

    Blocks that start while the previous kernel is ending go to whichever multiprocessor has room
    first. Asking for more memory than they use keeps a few long blocks from crowding together.
    """
    stages_weights: bool = False
    """Whether it holds its weights in shared memory while several earlier kernels still run."""

    def launched_shared_bytes(self, blocks: int) -> int:
        return next((size for most, size in self.spreading if blocks <= most), self.shared_bytes)


@dataclass(frozen=True)
class WideVariant:
    """A GPU kernel with 64-bit indices, for the sizes at which its 32-bit twin might overflow."""

    kernel: Kernel
    bound: Dim
    """No integer in the kernel is larger than this, so under 2**31 the twin is safe."""


@dataclass(frozen=True)
class Im2col:
    """The windows of a convolution, on each spatial axis from the innermost."""

    lower_corner: tuple[int, ...]
    """Where the first window starts."""
    upper_corner: tuple[int, ...]
    """The last place where a window may start, counted from the last element."""
    strides: tuple[int, ...]


@dataclass(frozen=True)
class TensorMap:
    """A view of a buffer of 2-byte elements, from which TMA copies boxes to shared memory.

    Axes start with the innermost, which is dense. A box is 32, 64 or 128 bytes along it, and is
    written with the swizzle of that width. Elements outside the view read as zero.
    """

    buffer: int
    """Its place among the buffers of the launch."""
    offset: Dim
    """In bytes, as the strides are."""
    sizes: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    """Of each axis but the innermost."""
    box: tuple[int, ...]
    """Its size on each axis; with `im2col`, its channels and its windows."""
    im2col: Im2col | None = None

    @property
    def open(self) -> tuple[Dim, ...]:
        """Its dimensions that are not integers. Its launch must have them among its sizes."""
        every = (self.offset, *self.sizes, *self.strides)
        return tuple(dim for dim in every if not isinstance(dim, int))


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    buffers: tuple[Buffer, ...]
    written: tuple[Buffer, ...]
    """Those of `buffers` that it writes."""
    sizes: tuple[Dim, ...]
    blocks: Dim
    """Along x; on a CPU, tasks. With none, the launch is skipped."""
    origins: tuple[Origin, ...]
    wide: WideVariant | None = None
    tensor_maps: tuple[TensorMap, ...] = ()
    """The kernel's first parameters, 128 bytes each. The runtime encodes them for each binding."""


STATUS = Buffer(I32, (1,))
"""One word for the whole program, zero when a run starts. A kernel that meets an index out of
range uses a valid one instead, and stores here the number of its entry in `Plan.faults`, from 1."""


@dataclass(frozen=True)
class LaunchSequence:
    """Launches between which the host has nothing to do, so that they can replay as one graph."""

    launches: tuple[Launch, ...]
    slots: tuple[tuple[Buffer, ...], ...]
    """The buffers that live only here. Those in one slot are never live together and share its
    place in the arena, which is as large as the largest of them."""
    creates: tuple[Buffer, ...]
    """The buffers written here that later steps use."""
    limited: tuple[Dim, ...] = ()
    """Sizes that some kernel holds in 32 bits. If one reaches 2**31, the run is refused."""


@dataclass(frozen=True)
class Host:
    """A graph that NumPy evaluates: checks, shape arithmetic, reads of sizes, and strings.

    It binds the symbols that the graph defines. Without inputs it does not wait for the device.
    """

    graph: Graph
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


@dataclass(frozen=True)
class Reservation:
    """A `primitives.Reserve` for each input. Each input is a parameter of the program that nothing
    else reads, and each output is one of its results."""

    reserves: tuple[Reserve, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


@dataclass(frozen=True)
class Branch:
    """`primitives.If`. The outputs alias the results of the block that ran."""

    condition: Dim
    then: Block
    otherwise: Block
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    fresh: tuple[Symbol, ...]


@dataclass(frozen=True)
class HostLoop:
    """`primitives.Loop`, but the body's results are only the carried and the stacked values."""

    trips: Dim
    iteration: Symbol
    body: Block
    proceed: Dim
    """Evaluated after each iteration; zero ends the loop."""
    carried: int
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    fresh: tuple[Symbol, ...]


Step: TypeAlias = LaunchSequence | Host | Reservation | Branch | HostLoop


@dataclass(frozen=True)
class Block:
    """A result may be a parameter or a weight, and may be listed twice. A buffer is written only
    in the sequence that creates it, unless a kernel's output aliases it."""

    params: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    results: tuple[Buffer, ...]

    def walk(self) -> Iterator[Step]:
        """Every step, those in nested blocks included."""
        for step in self.steps:
            yield step
            if isinstance(step, Branch):
                yield from step.then.walk()
                yield from step.otherwise.walk()
            elif isinstance(step, HostLoop):
                yield from step.body.walk()

    def launches(self) -> Iterator[Launch]:
        for step in self.walk():
            if isinstance(step, LaunchSequence):
                yield from step.launches


@dataclass(frozen=True)
class Plan:
    main: Block
    """On each axis of a parameter is an integer or a symbol, which the argument binds."""
    faults: tuple[Origin | None, ...]
    """See `STATUS`. A launch that can fault has its number among its sizes."""
