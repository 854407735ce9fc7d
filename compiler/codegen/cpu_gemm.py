"""Matmul and convolution on a CPU: the blocks and the epilogue for `cpu/product.c`."""

import math

import numpy as np

from compiler.codegen import scalars
from compiler.codegen.body import Body, Term
from compiler.codegen.context import Context, weight_of
from compiler.codegen.cpu_nests import vector_loop
from compiler.codegen.cpu_tiles import Tile, Work, block_columns, choose_tile, even_part, panels_of
from compiler.codegen.cpu_winograd import by_winograd
from compiler.codegen.elements import Elements
from compiler.codegen.function import NAME, Function
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.gemm import Gemm
from compiler.ir.indexing import reshape_groups
from compiler.ir.types import F16, Array, static
from compiler.plan import Launch
from compiler.schedule.fusion import Group
from compiler.schedule.strided import Axes, Strided

# As in `kernels/cpu/product.c`.
_METHOD = 0
_MOST_BLOCK_TILES = 40
_MOST_BLOCK_DEPTH = 512
_WIDENED_BYTES = 8 * (_MOST_BLOCK_DEPTH + 16) * 4

_SLAB_ELEMENTS = 1 << 16
"""The weights that a block uses at a time. With the next slab, they fit a core's second cache."""
_MOST_BLOCK_COLUMNS = 256
_TASK_PRODUCTS = 1 << 17
"""About a microsecond, which is what it costs to hand a task to another core."""
_WORKSPACE_STEP = 5 << 20
"""A workspace's size is part of its kernel's identity, so it had better not vary. Pages that no
kernel touches cost nothing."""


def generate_cpu_gemm(context: Context, group: Group) -> list[Launch]:
    assert group.anchor is not None
    gemm, function = Gemm(group.anchor), context.function(group, any_size=True)
    tile = choose_tile(context.architecture, gemm, gemm.has_weights)
    work = by_winograd(context, gemm, tile) or _directly(context, gemm, tile)
    operands = f"{function.buffer(work.left)}, {function.buffer(work.right)}"
    epilogue = _epilogue(context, group, function, tile)
    preamble = (
        f"{tile.instance()}static void {NAME}_finish(const i64* arguments, ix batch, ix top,"
        " ix count, ix left, ix width, const void* sums, ix stride)"
        f" {{\n{function.unpacked()}{epilogue}}}\n"
    )
    call = f"&{tile.name}, {NAME}_finish, arguments, {function.trailing(*work.words)}, {operands}"
    return [
        function.launch(
            "conv" if isinstance(group.anchor.op, p.Conv) else "matmul",
            f"  run_product(&(struct Call){{{call}}}, first, end, workspace);\n",
            work.tasks,
            shared_bytes=-(-work.workspace_bytes // _WORKSPACE_STEP) * _WORKSPACE_STEP,
            preamble=preamble,
            effort=3,
        )
    ]


def _directly(context: Context, gemm: Gemm, tile: Tile) -> Work:
    left, right = (context.layouts.strided(gemm, is_left) for is_left in (True, False))
    assert left is not None, "layouts give each operand strides"
    if gemm.has_weights:
        buffer, right = panels_of(_by_column(gemm), tile), None
    else:
        assert right is not None, "layouts give each operand strides"
        buffer = context.buffer(right.source)
    depth = gemm.k // tile.step
    typical = depth if isinstance(depth, int) else _MOST_BLOCK_DEPTH
    most = min(_SLAB_ELEMENTS // even_part(typical, _MOST_BLOCK_DEPTH), _MOST_BLOCK_COLUMNS)
    columns = block_columns(gemm.n, most, tile)
    across = dims.ceil_div(gemm.n, columns)
    pieces = gemm.batches * dims.ceil_div(gemm.m, tile.rows) * across
    # A single row waits for its weights, and the epilogue is worth some steps of the depth.
    pieces_in_task = max(_TASK_PRODUCTS // (max(tile.rows, 4) * columns * (typical + 16)), 1)
    sizes = (gemm.batches, gemm.m, gemm.n, depth, columns, pieces_in_task)
    lines = _MOST_BLOCK_TILES * tile.rows + _MOST_BLOCK_DEPTH + 1
    return Work(
        context.buffer(left.source),
        buffer,
        (_METHOD, *sizes, *_addresses(left, right, tile)),
        dims.ceil_div(pieces, pieces_in_task),
        _WIDENED_BYTES + lines * columns * tile.sums.itemsize,
    )


def _by_column(gemm: Gemm) -> Array:
    """The weights as [batch, column, *depth]."""
    weights = weight_of(gemm.node.inputs[1])
    shape = static((gemm.batches, gemm.n, *gemm.k_shape))
    assert weights is not None
    assert shape is not None
    if isinstance(gemm.node.op, p.Conv):
        return np.moveaxis(weights, 1, -1).reshape(shape)
    return np.swapaxes(weights, -1, -2).reshape(shape)


def _addresses(left: Strided, right: Strided | None, tile: Tile) -> list[Dim]:
    """The end of `struct Product`. A constant right operand is None."""
    stored = left.source.storage
    runs = left.depth
    run: Dim = 1
    if runs and runs[-1][1] == 1:
        runs, run = runs[:-1], runs[-1][0] // tile.step
    words = [left.start * stored.itemsize, stored.itemsize * tile.step, run, int(stored == F16)]
    axes = [n for each in (left.batches, left.rows, runs) for n in _listed(each, stored.itemsize)]
    if right is None:
        return [*words, 0, 0, 0, *axes, *_listed((), 0) * 2]
    size = right.source.storage.itemsize
    words += [right.start * size, sum(stride for _, stride in right.rows) * size, size]
    return [*words, *axes, *_listed(right.batches, size), *_listed(right.depth, size)]


def _listed(axes: Axes, itemsize: int) -> list[Dim]:
    """`struct Axes`."""
    axes = axes or ((1, 0),)
    return [len(axes), *(n for size, stride in reversed(axes) for n in (size, stride * itemsize))]


def _epilogue_lanes(group: Group, gemm: Gemm, most: int) -> int:
    """Fewer than a vector, if they then stay in one of the parts that a reshape cuts a row into."""
    if group.path and isinstance(group.path[0].op, p.Reshape):
        source, shape = gemm.node.outputs[0].shape, group.path[0].shape
        axis = 1 if isinstance(gemm.node.op, p.Conv) else len(source) - 1
        for old, new in reshape_groups(source, shape):
            if old == [axis] and len(new) > 1 and isinstance(size := shape[new[-1]], int):
                return math.gcd(size, most) if size % 4 == 0 else most
    return most


def _epilogue(context: Context, group: Group, function: Function, tile: Tile) -> str:
    assert group.anchor is not None
    gemm, body, ctype = Gemm(group.anchor), Body(function), scalars.stored_as(tile.sums)
    batch, columns = body.parameter("batch", gemm.batches), gemm.n
    with body.block(body.top, "for (ix row = top; row < top + count; row++)") as outer:
        line = f"(const {ctype}*)sums + (row - top) * stride"
        outer.items.append(f"const {ctype}* RESTRICT line = {line};")
        row = body.variable(Term("row", "ix", outer), gemm.m)
        lanes = _epilogue_lanes(group, gemm, tile.lanes)
        with vector_loop(body, outer, columns, lanes, ("left", "left + width")) as (scope, column):
            element = body.let(
                ctype, "{}[{} - left]", Term("line", f"const {ctype}*", scope), body.index(column)
            )
            elements = Elements(context, group, body)
            elements.finish(scope, gemm.index_in_result(batch, row, column), element)
    return body.text()
