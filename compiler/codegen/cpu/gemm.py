"""Matmul and convolution on a CPU: the blocks and the epilogue for `kernels/cpu/gemm.c`."""

import math
from dataclasses import dataclass

import numpy as np

from compiler.codegen.cpu.block_weights import BlockOperand
from compiler.codegen.cpu.microkernels import (
    Microkernel,
    Work,
    block_columns,
    even_part,
    format_of,
    microkernels_for,
    packs_weights,
    panels_of,
)
from compiler.codegen.cpu.nests import vector_loop
from compiler.codegen.cpu.winograd import suits_winograd, winograd_work
from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.body import Body, Term
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.elements import Elements
from compiler.codegen.expressions.function import NAME, Function
from compiler.codegen.family import Family
from compiler.codegen.rendered import PackedWeight, RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.indexing import reshape_groups
from compiler.ir.primitives.block_weights import PANEL
from compiler.ir.types import (
    F32,
    Array,
    static,
)
from compiler.schedule.addressing import Axes, Strided
from compiler.schedule.spec import KernelSpec, Subgraph

_METHODS = {"DIRECT": 0, "BLOCK_WEIGHTS": 2}
_FEW_ROWS = 32
_MOST_BLOCK_TILES = 40
_MOST_BLOCK_K = 512
_MOST_TILE_ROWS = 8
_WIDENED_LINE = _MOST_BLOCK_K + 16

_SLAB_ELEMENTS = 1 << 16
"""The weights that a block uses at a time. With the next slab, they fit a core's second cache."""
_MOST_BLOCK_COLUMNS = 256
_TASK_PRODUCTS = 1 << 17
"""About a microsecond, which is what it costs to hand a task to another core."""
_WORKSPACE_STEP = 5 << 20
"""A workspace's size is part of its kernel's identity, so it had better not vary. Pages that no
kernel touches cost nothing."""


@dataclass(frozen=True)
class CpuGemmConfig:
    microkernel: Microkernel
    winograd: bool


def candidates(spec: KernelSpec, architecture: Architecture) -> list[CpuGemmConfig]:
    methods = (True, False) if suits_winograd(spec.graph) else (False,)
    microkernels = microkernels_for(spec.graph.gemm, architecture)
    return [CpuGemmConfig(each, winograd) for winograd in methods for each in microkernels]


def cost(spec: KernelSpec, config: CpuGemmConfig, architecture: Architecture) -> float:
    """The work for one row of A and one element of K, in vector multiply-adds.

    Each panel also loads the element of A. So a narrower microkernel pays only if it saves padding,
    of the columns or of a few rows.
    """
    m, n, microkernel = spec.graph.gemm.m, spec.graph.gemm.n, config.microkernel
    panels = -(-n // microkernel.width) if isinstance(n, int) else 1 / microkernel.width
    padding = (m + -m % microkernel.rows) / m if isinstance(m, int) and 0 < m <= _FEW_ROWS else 1
    return padding * panels * (microkernel.vectors + 0.25) * (16 / 36 if config.winograd else 1)


def render(
    spec: KernelSpec, config: CpuGemmConfig, architecture: Architecture
) -> list[RenderedLaunch]:
    context, microkernel = KernelContext(spec, architecture), config.microkernel
    function = Function(architecture, any_size=True)
    work = (winograd_work if config.winograd else _direct_work)(context, microkernel)
    for assumption in work.assumptions():
        function.require(assumption)
    operands = f"{function.buffer(work.a)}, {function.buffer(work.b)}"
    blocks = spec.graph.gemm.block_weights
    decoder = blocks and BlockOperand.of(context, function, blocks)
    epilogue = _epilogue(context, function, microkernel)
    preamble = (
        f"{microkernel.instance()}"
        f"static void {NAME}_epilogue(const i64* arguments, ix batch, ix top, ix count, ix left,"
        " ix width, const void* accumulators, ix stride)"
        f" {{\n{function.unpacked()}{epilogue}}}\n"
    )
    description = function.trailing(*work.fields.values(), *work.tail)
    fields = f"{{&{microkernel.name}, {NAME}_epilogue, arguments, {description}, {operands}}}"
    call = f"&(struct Call){fields}"
    if decoder:
        preamble += decoder.definitions
        call = f"&(struct BlockCall){{{fields}, {decoder.fields}}}.call"
    return [
        function.launch(
            "conv" if isinstance(spec.graph.gemm.node.op, p.Conv) else "matmul",
            f"  run_product({call}, first, end, workspace);\n",
            work.tasks,
            shared_bytes=-(-work.workspace_bytes // _WORKSPACE_STEP) * _WORKSPACE_STEP,
            preamble=preamble,
            effort=3,
        )
    ]


FAMILY = Family("gemm", candidates, cost, render)


def _direct_work(context: KernelContext, microkernel: Microkernel) -> Work:
    gemm, rows = context.graph.gemm, microkernel.rows
    a = context.layouts.strided(gemm, is_a=True)
    blocks = gemm.block_weights
    b = None if blocks or packs_weights(gemm) else context.layouts.strided(gemm, is_a=False)
    assert a is not None, "the schedule gives each operand strides"
    k = gemm.k // microkernel.k_step
    typical_k = k if isinstance(k, int) else _MOST_BLOCK_K
    most = min(_SLAB_ELEMENTS // even_part(typical_k, _MOST_BLOCK_K), _MOST_BLOCK_COLUMNS)
    columns = PANEL if blocks else block_columns(gemm.n, most, microkernel)
    pieces = gemm.batches * dims.ceil_div(gemm.m, rows) * dims.ceil_div(gemm.n, columns)
    # A single row waits for its weights, and the epilogue costs as much as some steps of K.
    pieces_in_task = max(_TASK_PRODUCTS // (max(rows, 4) * columns * (typical_k + 16)), 1)
    sizes = {"batches": gemm.batches, "m": gemm.m, "n": gemm.n, "k": k}
    tiling = {"block_columns": columns, "pieces_in_task": pieces_in_task}
    (a_fields, a_axes), (b_fields, b_axes) = _describe_a(a, microkernel), _describe_b(b)
    widened_bytes = _MOST_TILE_ROWS * _WIDENED_LINE * F32.itemsize
    lines = 2 * _MOST_BLOCK_TILES * rows + _MOST_BLOCK_K + 1
    method = "BLOCK_WEIGHTS" if blocks else "DIRECT"
    source = blocks.inputs[0] if blocks else b and b.source
    return Work(
        a=context.buffer(a.source),
        b=context.buffer(source) if source else _packed_weights(context.graph, microkernel),
        struct="DirectGemm",
        fields={
            "method": _METHODS[method],
            **sizes,
            **tiling,
            **a_fields,
            **b_fields,
        },
        tail=(*a_axes, *b_axes),
        constants={
            **_METHODS,
            "MOST_TILE_ROWS": _MOST_TILE_ROWS,
            "MOST_BLOCK_TILES": _MOST_BLOCK_TILES,
            "MOST_BLOCK_K": _MOST_BLOCK_K,
            "WIDENED_LINE": _WIDENED_LINE,
        },
        tasks=dims.ceil_div(pieces, pieces_in_task),
        workspace_bytes=widened_bytes + lines * columns * microkernel.accumulator.itemsize,
    )


def _packed_weights(graph: Subgraph, microkernel: Microkernel) -> PackedWeight:
    gemm = graph.gemm
    w, is_conv = gemm.node.inputs[1], isinstance(gemm.node.op, p.Conv)
    shape = static((gemm.batches, gemm.n, *gemm.k_shape))
    assert shape is not None

    def pack(weights: Array) -> Array:
        by_column = np.moveaxis(weights, 1, -1) if is_conv else np.swapaxes(weights, -1, -2)
        return panels_of(by_column.reshape(shape), microkernel)

    return PackedWeight(microkernel.weights, w.shape, graph.numbers[w], pack)


def _describe_a(a: Strided, microkernel: Microkernel) -> tuple[dict[str, Dim], list[Dim]]:
    """A's fields of `struct DirectGemm`, and the axes that follow the structure."""
    size, runs = a.source.storage.itemsize, a.k
    run: Dim = 1
    if runs and runs[-1][1] == 1:
        runs, run = runs[:-1], runs[-1][0] // microkernel.k_step
    fields = {
        "left_start": a.start * size,
        "left_step": size * microkernel.k_step,
        "run": run,
        "left_format": format_of(a.source.storage),
    }
    return fields, [word for axes in (a.batches, a.rows, runs) for word in _listed(axes, size)]


def _describe_b(b: Strided | None) -> tuple[dict[str, Dim], list[Dim]]:
    """The same for B, which is None where it is packed."""
    if b is None:
        names = ("right_start", "right_column", "right_bytes", "right_format")
        return dict.fromkeys(names, 0), _listed((), 0) * 2
    size = b.source.storage.itemsize
    column = sum(stride for _, stride in b.rows) * size
    fields = {"right_start": b.start * size, "right_column": column, "right_bytes": size}
    fields["right_format"] = format_of(b.source.storage)
    return fields, [*_listed(b.batches, size), *_listed(b.k, size)]


def _listed(axes: Axes, itemsize: int) -> list[Dim]:
    """The words of a `struct Axes`."""
    axes = axes or ((1, 0),)
    return [len(axes), *(n for size, stride in reversed(axes) for n in (size, stride * itemsize))]


def _epilogue_lanes(graph: Subgraph, most: int) -> int:
    """Fewer than a vector, if they then stay in one of the parts that a reshape cuts a row into."""
    gemm = graph.gemm
    if graph.path and isinstance(graph.path[0].op, p.Reshape):
        source, shape = gemm.node.outputs[0].shape, graph.path[0].shape
        axis = 1 if isinstance(gemm.node.op, p.Conv) else len(source) - 1
        for old, new in reshape_groups(source, shape):
            if old == [axis] and len(new) > 1 and isinstance(size := shape[new[-1]], int):
                return math.gcd(size, most) if size % 4 == 0 else most
    return most


def _epilogue(context: KernelContext, function: Function, microkernel: Microkernel) -> str:
    gemm, body = context.graph.gemm, Body(function)
    ctype = scalars.stored_as(microkernel.accumulator)
    batch, columns = body.parameter("batch", gemm.batches), gemm.n
    with body.block(body.top, "for (ix row = top; row < top + count; row++)") as outer:
        line = f"(const {ctype}*)accumulators + (row - top) * stride"
        outer.items.append(f"const {ctype}* RESTRICT line = {line};")
        row = body.variable(Term("row", "ix", outer), gemm.m)
        lanes = _epilogue_lanes(context.graph, microkernel.lanes)
        # The last vector overlaps the one before it, which must be in the same block of columns.
        while gemm.block_weights and dims.is_less((columns - 1) % PANEL + 1, lanes):
            lanes //= 2
        with vector_loop(body, outer, columns, lanes, ("left", "left + width")) as (scope, column):
            element = body.let(
                ctype, "{}[{} - left]", Term("line", f"const {ctype}*", scope), body.index(column)
            )
            elements = Elements(context, body)
            elements.epilogue(scope, gemm.index_in_result(batch, row, column), element)
    return body.text()
