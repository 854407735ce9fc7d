"""Kernels in the making, for generators that are mostly a template from `kernels/`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from compiler.codegen.body import Body, Scope, Term
from compiler.codegen.context import Context
from compiler.codegen.elements import Elements
from compiler.codegen.nests import gpu_width
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.indexing import Index, Order, unflatten
from compiler.ir.types import Shape
from compiler.plan import Buffer, Launch
from compiler.schedule.fusion import Group

_THREADS = 128
_TASK_ELEMENTS = 1 << 14
_CPU_WIDTHS = (64, 32, 16, 8, 4, 1)


def lane_width(context: Context, group: Group, size: Dim) -> int:
    """Lanes that divide an axis of `size`."""
    if context.architecture.is_gpu:
        return gpu_width(group, size)
    return next(width for width in _CPU_WIDTHS if dims.is_multiple(size, width))


class Flat:
    """A kernel with a thread, or an iteration, for each of `units`.

    On a CPU, `work` is the elements that a unit handles, and with None one task does all in order.
    """

    def __init__(self, context: Context, group: Group, units: Dim, work: Dim | None = 1) -> None:
        self.function = context.function(group)
        self.body = Body(self.function)
        self.elements = Elements(context, group, self.body)
        self._units = units
        each = units if work is None else _TASK_ELEMENTS // dims.maximum(work, 1)
        self._each = _THREADS if self.body.gpu else dims.maximum(each, 1)

    @contextmanager
    def unit(self) -> Iterator[tuple[Scope, Dim]]:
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
    def run(self, shape: Shape, order: Order, width: int) -> Iterator[tuple[Scope, Index]]:
        """For units that are runs of `width` elements, of a tensor that lies in `order`."""
        with self.unit() as (scope, unit):
            flat = unit * width + self.body.add_lanes(scope, width)
            index = unflatten(flat, [shape[axis] for axis in order])
            yield scope, tuple(index[order.index(axis)] for axis in range(len(shape)))

    def launch(self, kind: str, *headers: str, enabled: Dim = 1) -> Launch:
        blocks = dims.ceil_div(self._units, self._each) * enabled
        threads = _THREADS if self.body.gpu else 1
        headers = ("gpu/gpu.h", *headers) if self.body.gpu else headers
        return self.function.launch(
            kind, self.body.text(), blocks, threads=threads, headers=headers
        )


@dataclass
class Hook:
    """A lambda through which a GPU template reads or writes elements."""

    elements: Elements
    index: Index
    """Its parameters."""
    result: str = ""

    @property
    def body(self) -> Body:
        return self.elements.body


class Call:
    """A GPU kernel that defines hooks and passes them to one template."""

    def __init__(self, context: Context, group: Group) -> None:
        self._context, self._group = context, group
        self.function = context.function(group)
        self._text = ""

    @contextmanager
    def hook(self, name: str, *extents: Dim, more: str = "") -> Iterator[Hook]:
        """It takes an index below each of `extents`, and then the parameters in `more`."""
        body = Body(self.function)
        index = tuple(body.parameter(f"p{i}", extent) for i, extent in enumerate(extents))
        hook = Hook(Elements(self._context, self._group, body), index)
        yield hook
        parameters = ", ".join(f"ix p{i}" for i in range(len(extents))) + more
        self.define(name, f"[=]({parameters}) {{\n{body.text()}  return {hook.result};\n  }}")

    def define(self, name: str, expression: str) -> None:
        self._text += f"  auto {name} = {expression};\n"

    def sizes(self, *sizes: Dim) -> str:
        """As arguments, so that one kernel serves all calls whose hooks are the same."""
        self.function.limit(*sizes)
        return ", ".join(f"(i32){self.function.argument(size)}" for size in sizes)

    def memory(self, buffer: Buffer, element: str) -> str:
        """Scratch memory, or the result. Scratch counts as written by all that use it, so it has a
        place in the arena whichever of them are left out."""
        return f"({element}*){self.function.buffer(buffer, written=True)}"

    def launch(
        self, kind: str, header: str, call: str, blocks: Dim, threads: int, shared_bytes: int = 0
    ) -> Launch:
        text = f"{self._text}  {call};\n"
        self.function.limit_buffers()
        return self.function.launch(
            kind,
            text,
            blocks,
            threads=threads,
            shared_bytes=shared_bytes,
            headers=[header],
            is_template=True,
        )
