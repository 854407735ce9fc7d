"""Builds a kernel that repeats one piece of code over many independent units of work."""

from collections.abc import Iterator
from contextlib import contextmanager

from compiler.codegen.expressions.body import Body, Scope, Term
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.elements import Elements
from compiler.codegen.expressions.function import Function
from compiler.codegen.rendered import RenderedLaunch
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.indexing import Index, Order, unflatten
from compiler.ir.types import Shape
from compiler.schedule.spec import Subgraph

THREADS = 128
"""The threads in a GPU block, where nothing asks for another number."""
TASK_ELEMENTS = 1 << 14
"""About how many elements a CPU task should handle, to be worth handing to another core."""

_CPU_WIDTHS = (64, 32, 16, 8, 4, 1)
_LARGE_BLOCK = 512
_MANY_UNITS = 1 << 20


def gpu_block_size(units: Dim) -> int:
    """For threads that each do little. An H200 starts a block only every 1.2 ns, which in small
    blocks of such threads is longer than their loads and stores take."""
    return _LARGE_BLOCK if dims.is_at_most(_MANY_UNITS, units) else THREADS


def gpu_vector_width(graph: Subgraph, size: Dim) -> int:
    """As many lanes as fill 16 bytes of the narrowest tensor, or fewer so as to divide `size`."""
    large = [v for v in (*graph.outputs, *graph.inputs) if v.size != 1] or [graph.root]
    widest = 8 if any(value.storage.itemsize <= 2 for value in large) else 4
    return next(n for n in (8, 4, 2, 1) if n <= widest and dims.is_multiple(size, n))


def vector_width(context: KernelContext, size: Dim) -> int:
    """A number of lanes that divides an axis of `size`."""
    if context.architecture.is_gpu:
        return gpu_vector_width(context.graph, size)
    return next(width for width in _CPU_WIDTHS if dims.is_multiple(size, width))


class KernelBuilder:
    """A kernel with a GPU thread, or an iteration of a CPU's loop, for each of `units`.

    On a CPU, `work` is the number of elements that a unit handles, from which the size of a task
    follows. With None, one task does all the units in order. `threads` is a GPU's block size.
    """

    def __init__(
        self, context: KernelContext, units: Dim, work: Dim | None = 1, threads: int = THREADS
    ) -> None:
        self.function = Function(context.architecture)
        self.body = Body(self.function)
        self.elements = Elements(context, self.body)
        self._units = units
        each = units if work is None else TASK_ELEMENTS // dims.maximum(work, 1)
        self._threads = threads if self.body.gpu else 1
        self._each = threads if self.body.gpu else dims.maximum(each, 1)

    @contextmanager
    def unit(self) -> Iterator[tuple[Scope, Dim]]:
        """The scope for one unit's code, and the unit's number."""
        count, each = self.body.index(self._units).text, self.body.index(self._each).text
        header = f"for (ix unit = first * {each}; unit < end * {each} && unit < {count}; unit++)"
        if self.body.gpu:
            self.body.expect_index(self._units + self._each)
            self.body.top.items.append(f"ix unit = (ix)block_index() * {each} + thread_index();")
            header = f"if (unit < {count})"
        with self.body.block(self.body.top, header) as scope:
            self.elements.scope = scope
            yield scope, self.body.variable(Term("unit", "ix", scope), self._units)

    @contextmanager
    def vector(self, shape: Shape, order: Order, width: int) -> Iterator[tuple[Scope, Index]]:
        """For units that are `width` neighbouring elements of a tensor that lies in `order`."""
        with self.unit() as (scope, unit):
            flat = unit * width + self.body.add_lanes(scope, width)
            index = unflatten(flat, [shape[axis] for axis in order])
            yield scope, tuple(index[order.index(axis)] for axis in range(len(shape)))

    def launch(self, kind: str, *headers: str, enabled: Dim = 1) -> RenderedLaunch:
        blocks = dims.ceil_div(self._units, self._each) * enabled
        headers = ("gpu/gpu.h", *headers) if self.body.gpu else headers
        return self.function.launch(
            kind, self.body.text(), blocks, threads=self._threads, headers=headers
        )
