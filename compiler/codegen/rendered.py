"""A rendered kernel, whose arguments still refer to its spec rather than to a program's buffers."""

from collections.abc import Callable
from dataclasses import dataclass

from compiler.ir.dims import Dim
from compiler.ir.types import Array, DType, Shape
from compiler.plan import STATUS, Kernel, TensorMap, WideVariant


@dataclass(frozen=True, eq=False)
class BufferRef:
    """Stands for a buffer. Lowering binds it anew for each call of the kernel."""

    dtype: DType
    shape: Shape


@dataclass(frozen=True, eq=False)
class Scratch(BufferRef):
    """Working memory, which the launches of one call share."""


@dataclass(frozen=True, eq=False)
class TensorRef(BufferRef):
    """An input or an output."""

    node: int
    is_weight: bool


@dataclass(frozen=True, eq=False)
class PackedWeight(BufferRef):
    """A weight in a layout of the kernel's own, which `pack` makes from its contents."""

    node: int
    pack: Callable[[Array], Array]


STATUS_REF = BufferRef(STATUS.dtype, STATUS.shape)


@dataclass(frozen=True, eq=False)
class FaultSite:
    """A check of an index. As an argument, it becomes the number of an entry in `Plan.faults`."""

    node: int


@dataclass(frozen=True)
class RenderedLaunch:
    """A `plan.Launch` before it is bound."""

    kernel: Kernel
    buffers: tuple[BufferRef, ...]
    written: tuple[BufferRef, ...]
    sizes: tuple[Dim | FaultSite, ...]
    blocks: Dim
    wide: WideVariant | None
    limited: tuple[Dim, ...]
    """Sizes that the kernel can hold only in 32 bits. See `LaunchSequence.limited`."""
    tensor_maps: tuple[TensorMap, ...] = ()
