"""Loop nests on a GPU. A thread takes one unit, or several threads share a row."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from compiler.codegen.common.builder import THREADS, gpu_block_size, gpu_vector_width
from compiler.codegen.common.nests import IterationSpace, Nest
from compiler.codegen.expressions.accumulators import SERIAL_TERMS, Accumulator
from compiler.codegen.expressions.body import Scope, Term
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.function import Function
from compiler.codegen.family import Chooser, Family, Variant
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.indexing import Index, unflatten
from compiler.schedule.layouts import Copy
from compiler.schedule.spec import KernelSpec, Subgraph

_LARGEST_BLOCK = 512
_INTERLEAVED_ROWS = 4
_TURNED_SIDE = 16
_SLOW_OPS = (p.Op.SIGMOID, p.Op.TANH, p.Op.ERF, p.Op.EXP, p.Op.LOG, p.Op.POW)
_MANY_SLOW_OPS = 3
_BUSY_THREADS = 1 << 16
"""Enough threads to hide the latency of a card's loads."""
_LONG_ROW = 512
"""In vectors. A row of unknown length gets a warp up to this length, and a block beyond it."""


@dataclass(frozen=True)
class NestConfig:
    vector_width: int
    """The neighbouring elements that a thread loads at once."""
    threads_per_row: int = 1
    rows_per_block: int = 1
    """Over 1, neighbouring threads take neighbouring rows in turn. Where the reduced axis is not
    the innermost, that makes a warp's loads use whole cache lines."""


def candidates(spec: KernelSpec, architecture: Architecture) -> list[NestConfig]:
    space = IterationSpace.of(spec.graph)
    widest = gpu_vector_width(spec.graph, space.inner_size)
    splits = [(1, 1)]
    if space.row:
        splits += [(1 << n, 1) for n in range(1, _LARGEST_BLOCK.bit_length())]
    if space.row and not space.lanes_along_row:
        splits += [
            (threads, _INTERLEAVED_ROWS)
            for threads, _ in splits
            if architecture.warp_size <= threads <= _LARGEST_BLOCK // _INTERLEAVED_ROWS
        ]
    return [
        NestConfig(width, *each) for width in (8, 4, 2, 1) if width <= widest for each in splits
    ]


def cost(spec: KernelSpec, config: NestConfig, architecture: Architecture) -> float:
    """The distance, in doublings, from what the rules of thumb in `variants` give."""
    best = variants(spec, architecture)[0].config
    return (
        abs(math.log2(config.vector_width / best.vector_width))
        + abs(math.log2(config.threads_per_row / best.threads_per_row))
        + (config.rows_per_block != best.rows_per_block)
    )


def variants(spec: KernelSpec, architecture: Architecture) -> list[Variant[NestConfig]]:
    graph, warp_size = spec.graph, architecture.warp_size
    space = IterationSpace.of(graph)
    width = gpu_vector_width(graph, space.inner_size)
    # A window's loads wait for one another, so a small tensor needs threads more than wide loads.
    # So does one whose elements each take several slow functions, as in a recurrent cell.
    narrowest = 2 if graph.anchor else 1 if _is_slow_map(graph) else width
    while width > narrowest and dims.is_less(graph.root.size, width * _BUSY_THREADS):
        width //= 2

    def config(threads: int) -> NestConfig:
        if not space.lanes_along_row and threads >= warp_size:
            rows = dims.product(space.sizes(space.outer)) // width
            if dims.is_at_most(architecture.multiprocessors * _INTERLEAVED_ROWS, rows):
                threads = min(threads, _LARGEST_BLOCK // _INTERLEAVED_ROWS)
                return NestConfig(width, threads, _INTERLEAVED_ROWS)
        return NestConfig(width, threads)

    vectors = space.row_length // width if space.lanes_along_row else space.row_length
    if isinstance(vectors, int):
        return [Variant(config(_threads_per_row(space, vectors, warp_size)))]
    is_long = dims.if_less(_LONG_ROW, vectors)
    return [Variant(config(warp_size), 1 - is_long), Variant(config(_LARGEST_BLOCK), is_long)]


def _is_slow_map(graph: Subgraph) -> bool:
    ops = (node.op.op for node in graph.nodes if isinstance(node.op, p.Elementwise))
    return not graph.reduced and sum(op in _SLOW_OPS for op in ops) >= _MANY_SLOW_OPS


def _threads_per_row(space: IterationSpace, vectors: int, warp_size: int) -> int:
    """As many threads as leave each a few loads to have in flight at once."""
    loads = 2 if space.lanes_along_row else 8
    if vectors <= (1 if space.lanes_along_row else 16):
        return 1
    if space.lanes_along_row and warp_size <= vectors <= 4 * warp_size:
        return warp_size
    return min(1 << (math.ceil(vectors / loads) - 1).bit_length(), _LARGEST_BLOCK)


def render(
    spec: KernelSpec, config: NestConfig, architecture: Architecture
) -> list[RenderedLaunch]:
    return [_GpuNest(KernelContext(spec, architecture), config, _block_size(spec, config)).launch()]


def _block_size(spec: KernelSpec, config: NestConfig) -> int:
    """Unless a row is shared by more threads than a warp has."""
    is_map = spec.anchor is None and spec.reduced is None
    return gpu_block_size(spec.graph.root.size // config.vector_width) if is_map else THREADS


def _turned_axis(graph: Subgraph) -> int | None:
    """For a map that stores a long axis of its input further out, that axis."""
    root = graph.root
    if graph.anchor or graph.reduced or not isinstance(root.op, Copy):
        return None
    read, written = map(graph.layouts.innermost, (root.inputs[0], root))
    if read is None or written is None or read == written:
        return None
    is_long = all(dims.is_at_most(_TURNED_SIDE, root.shape[axis]) for axis in (read, written))
    return read if is_long else None


def render_side_by_side(
    specs: Sequence[KernelSpec], choose: Chooser, architecture: Architecture
) -> RenderedLaunch:
    """One launch of independent elementwise kernels, each of which has a range of its blocks."""
    function, text, first_node = Function(architecture), "  u32 block = block_index();\n", 0
    counts: list[Dim] = []
    chosen = [choose(FAMILY, spec, architecture) for spec in specs]
    threads = max(_block_size(x, each[0].config) for x, each in zip(specs, chosen, strict=True))
    for spec, spec_variants in zip(specs, chosen, strict=True):
        context = KernelContext(spec, architecture, first_node)
        first_node += len(spec.nodes)
        for config, enabled in spec_variants:
            nest = _GpuNest(context, config, threads, function)
            counts.append(nest.write_units("block") * enabled)
            count = f"(u32){function.size(counts[-1])}"
            body = textwrap.indent(nest.body.text(), "  ")
            text += f"  if (block < {count}) {{\n{body}    return;\n  }}\n  block -= {count};\n"
    return function.launch("map", text, dims.total(counts), threads=threads, effort=len(counts))


def row_of_block(context: KernelContext, function: Function, threads: int) -> str:
    """The statements with which all `threads` of a block compute a spec that has only one row."""
    width = gpu_vector_width(context.graph, IterationSpace.of(context.graph).inner_size)
    nest = _GpuNest(context, NestConfig(width, threads), threads, function)
    nest.write_units("0")
    return f"  {{\n{textwrap.indent(nest.body.text(), '  ')}  }}\n"


FAMILY = Family("loop nest", candidates, cost, render, variants)


class _GpuNest(Nest):
    def __init__(
        self,
        context: KernelContext,
        config: NestConfig,
        threads: int,
        function: Function | None = None,
    ) -> None:
        super().__init__(context, IterationSpace.of(context.graph), function)
        self._config = config
        sharing = config.threads_per_row * config.rows_per_block
        self._spans_warps = sharing > context.architecture.warp_size
        self._threads = sharing if self._spans_warps else threads

    def launch(self) -> RenderedLaunch:
        blocks = self.write_units("block_index()")
        warps = self._threads // self.function.architecture.warp_size
        return self.function.launch(
            self.kind,
            self.body.text(),
            blocks,
            threads=self._threads,
            shared_bytes=8 * self._config.rows_per_block * warps if self._spans_warps else 0,
        )

    def write_units(self, block: str) -> Dim:
        """Writes the body, in which `block` is the block's number. Returns how many it needs."""
        body, space, threads = self.body, self.space, self._threads
        sharing, rows = self._config.threads_per_row, self._config.rows_per_block
        width = 1 if space.lanes_along_row else self._config.vector_width
        units = dims.product(space.sizes(space.outer)) // width
        count, thread = body.index(units).text, "(u32)thread_index()"
        in_block = f"{thread} % {rows}" if rows > 1 else f"{thread} / {sharing}"
        body.expect_index(units + threads)
        body.top.items += [
            f"ix unit = (ix){block} * {threads // sharing} + {in_block};",
            f"ix thread_in_row = {thread} / {rows} % {sharing};",
            # Every thread must reach the shuffles of a shared row, so spare ones repeat the last.
            f"if (unit >= {count}) " + ("return;" if sharing == 1 else f"unit = {count} - 1;"),
        ]
        with body.block(body.top) as scope:
            unit, lane = body.parameter("unit", units), body.add_lanes(scope, width)
            self.unit(scope, self._outer_index(unit, lane, width))
        return dims.ceil_div(units, threads // sharing)

    def _outer_index(self, unit: Dim, lane: Dim, width: int) -> Index:
        """Units follow the order of the output, unless the kernel transposes.

        There a warp's loads would each touch 32 sectors of memory. So two neighbouring threads fill
        a sector of the output, and such pairs lie along the axis that is innermost in the input.
        """
        space = self.space
        sizes, across = space.sizes(space.outer), _turned_axis(self.graph)
        if across is None:
            return unflatten(unit * width + lane, sizes)
        place, vectors = space.outer.index(across), sizes[-1] // width
        pair = 2 if dims.is_multiple(vectors, 2) else 1
        others = [*sizes[:place], *sizes[place + 1 : -1]]
        *index, part, at, in_pair = unflatten(unit, [*others, vectors // pair, sizes[place], pair])
        return (*index[:place], at, *index[place:], (part * pair + in_pair) * width + lane)

    @contextmanager
    def along_row(
        self, scope: Scope, accumulator: Accumulator | None = None
    ) -> Iterator[tuple[Scope, Dim]]:
        width = self._config.vector_width if self.space.lanes_along_row else 1
        vectors, threads = self.space.row_length // width, self._config.threads_per_row
        steps = dims.ceil_div(vectors, threads)
        strips = accumulator.strips(steps, SERIAL_TERMS // width) if accumulator else None
        with self.body.shared_loop(scope, vectors, threads, strips) as (inner, vector):
            yield inner, vector * width + self.body.add_lanes(inner, width)

    def once_for_row(self, scope: Scope) -> AbstractContextManager[Scope]:
        if self._config.threads_per_row == 1:
            return nullcontext(scope)
        return self.body.block(scope, "if (thread_in_row == 0)")

    def row_total(self, accumulator: Accumulator) -> Term:
        return accumulator.result(self._config.threads_per_row, self._config.rows_per_block)
