"""Matmul and convolution on a CPU: the tile, the blocks and the epilogue for `cpu/product.c`."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from compiler.architectures import Architecture
from compiler.codegen import scalars
from compiler.codegen.body import Body, Term
from compiler.codegen.context import Context, weight_of
from compiler.codegen.cpu_nests import vector_loop
from compiler.codegen.elements import Elements
from compiler.codegen.function import NAME, Function
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.types import F16, I16, Array, DType, arithmetic_type
from compiler.plan import Buffer, Launch
from compiler.schedule.contractions import Product
from compiler.schedule.fusion import Group
from compiler.schedule.indexing import reshape_groups
from compiler.schedule.layouts import storage_type
from compiler.schedule.strided import Axes, Strided

# As in `kernels/cpu/product.c`.
_MOST_BLOCK_TILES = 40
_MOST_BLOCK_DEPTH = 512
_WIDENED_BYTES = 8 * (_MOST_BLOCK_DEPTH + 16) * 4

_SLAB_ELEMENTS = 1 << 16
"""The weights that a block uses at a time. With the next slab, they fit a core's second cache."""
_MOST_BLOCK_COLUMNS = 256
_TASK_PRODUCTS = 1 << 17
"""About a microsecond, which is what it costs to hand a task to another core."""
_WORKSPACE_BYTES = 1 << 20
"""Nearly always enough. The size is part of a kernel's identity, so it had better not vary."""


@dataclass(frozen=True)
class _Tile:
    sums: DType
    weights: DType
    vector_bytes: int
    rows: int
    vectors: int

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.sums.itemsize

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def step(self) -> int:
        """How many elements of the depth one instruction multiplies."""
        return 2 if self.weights == I16 else 1

    @property
    def name(self) -> str:
        return f"tile_{self.weights.name}_{self.rows}x{self.width}"

    def instance(self) -> str:
        settings = {
            "NAME": self.name,
            "SUM": scalars.stored_as(self.sums),
            "WEIGHT": "Pair" if self.step == 2 else scalars.stored_as(self.weights),
            "ROWS": self.rows,
            "VECTORS": self.vectors,
        }
        defines = "".join(f"#define TILE_{key} {value}\n" for key, value in settings.items())
        guard = f"HAVE_{self.name}"
        return f'#ifndef {guard}\n#define {guard}\n{defines}#include "cpu/tile.h"\n#endif\n'


def _choose_tile(architecture: Architecture, product: Product, constant: bool) -> _Tile:
    sums = arithmetic_type(product.node.inputs[0].dtype)
    lanes = architecture.vector_bytes // sums.itemsize
    many = architecture.vector_registers >= 32
    shapes = [(6, 4), (8, 3), (8, 2), (8, 1)] if many else [(6, 2), (8, 1)]
    if isinstance(columns := product.columns, int):
        # A narrower tile does more loads for each product, so it must save some padding.
        shapes.sort(key=lambda shape: -(-columns // (shape[1] * lanes)) * (shape[1] + 0.25))
    rows, vectors = shapes[0]
    weights = product.dtype if constant else sums
    rows = 1 if dims.is_at_most(product.rows, 2) else rows
    return _Tile(sums, weights, architecture.vector_bytes, rows, vectors)


@dataclass(frozen=True)
class _Blocks:
    """How a product is cut up. `struct Product` says what a piece is."""

    columns: int
    pieces_in_task: int
    tasks: Dim
    workspace_bytes: int

    @classmethod
    def of(cls, product: Product, tile: _Tile) -> Self:
        depth = product.depth // tile.step
        depth = depth if isinstance(depth, int) else _MOST_BLOCK_DEPTH
        columns = _block_columns(product.columns, depth, tile)
        across = dims.ceil_div(product.columns, columns)
        pieces = product.batches * dims.ceil_div(product.rows, tile.rows) * across
        # A single row waits for its weights, and the epilogue is worth some steps of the depth.
        each = max(_TASK_PRODUCTS // (max(tile.rows, 4) * columns * (depth + 16)), 1)
        lines = _MOST_BLOCK_TILES * tile.rows + _MOST_BLOCK_DEPTH + 1
        workspace = _WIDENED_BYTES + lines * columns * tile.sums.itemsize
        return cls(columns, each, dims.ceil_div(pieces, each), max(workspace, _WORKSPACE_BYTES))


def _even_part(total: int, most: int) -> int:
    """The size of equal parts of `total` that are no larger than `most`."""
    return math.ceil(total / math.ceil(total / most)) if total else 1


def _block_columns(columns: Dim, depth: int, tile: _Tile) -> int:
    most = (
        min(_SLAB_ELEMENTS // _even_part(depth, _MOST_BLOCK_DEPTH), _MOST_BLOCK_COLUMNS)
        // tile.width
    )
    if not isinstance(columns, int):
        return most * tile.width
    panels = _even_part(-(-columns // tile.width), most)
    # The epilogue's last vector overlaps the one before it, which must be in the same block.
    while columns > tile.lanes and 0 < columns % (panels * tile.width) < tile.lanes:
        panels += 1
    return panels * tile.width


def _panels(product: Product, weights: Array, tile: _Tile) -> Array:
    """[batch, panel, *depth, column, step], as a view where no column has to be added."""
    if isinstance(product.node.op, p.Conv):
        by_column = np.moveaxis(weights, 1, -1)
    else:
        by_column = np.swapaxes(weights, -1, -2)
    by_column = by_column.reshape(product.batches, product.columns, *product.depth_shape)  # type: ignore[arg-type]
    if extra := -by_column.shape[1] % tile.width:
        by_column = np.pad(by_column, [(0, 0), (0, extra), *[(0, 0)] * (by_column.ndim - 2)])
    batches, columns, *depth = by_column.shape
    shape = (batches, columns // tile.width, tile.width, *depth[:-1], -1, tile.step)
    return np.moveaxis(by_column.reshape(shape), 2, -2)


def generate_cpu_gemm(context: Context, group: Group) -> list[Launch]:
    assert group.anchor is not None
    product, function = Product(group.anchor), context.function(group, any_size=True)
    weights = weight_of(group.anchor.inputs[1]) if product.has_weights else None
    tile = _choose_tile(context.architecture, product, weights is not None)
    left, right = (context.layouts.strided(product, each) for each in product.operands())
    assert left is not None, "layouts give each operand strides"
    if weights is None:
        assert right is not None, "layouts give each operand strides"
        buffer = context.buffer(right.source)
    else:
        panels = _panels(product, weights, tile)
        buffer, right = Buffer(tile.weights, panels.shape, panels), None
    operands = f"{function.buffer(context.buffer(left.source))}, {function.buffer(buffer)}"
    epilogue = _epilogue(context, group, function, tile)

    blocks = _Blocks.of(product, tile)
    description = function.trailing(
        *(product.batches, product.rows, product.columns, product.depth // tile.step),
        *(blocks.columns, blocks.pieces_in_task),
        *_addresses(left, right, tile),
    )
    preamble = (
        f"{tile.instance()}static void {NAME}_finish(const i64* arguments, ix batch, ix top,"
        " ix count, ix left, ix width, const void* sums, ix stride)"
        f" {{\n{function.unpacked()}{epilogue}}}\n"
    )
    call = f"&{tile.name}, {NAME}_finish, arguments, {description}, {operands}"
    return [
        function.launch(
            "conv" if isinstance(group.anchor.op, p.Conv) else "matmul",
            f"  run_product(&(struct Call){{{call}}}, first, end, workspace);\n",
            blocks.tasks,
            shared_bytes=blocks.workspace_bytes,
            preamble=preamble,
        )
    ]


def _addresses(left: Strided, right: Strided | None, tile: _Tile) -> list[Dim]:
    """The end of `struct Product`. A constant right operand is None."""
    stored = storage_type(left.source)
    runs = left.depth
    run: Dim = 1
    if runs and runs[-1][1] == 1:
        runs, run = runs[:-1], runs[-1][0] // tile.step
    words = [left.start * stored.itemsize, stored.itemsize * tile.step, run, int(stored == F16)]
    axes = [n for each in (left.batches, left.rows, runs) for n in _listed(each, stored.itemsize)]
    if right is None:
        return [*words, 0, 0, 0, *axes, *_listed((), 0) * 2]
    size = storage_type(right.source).itemsize
    words += [right.start * size, sum(stride for _, stride in right.rows) * size, size]
    return [*words, *axes, *_listed(right.batches, size), *_listed(right.depth, size)]


def _listed(axes: Axes, itemsize: int) -> list[Dim]:
    """`struct Axes`."""
    axes = axes or ((1, 0),)
    return [len(axes), *(n for size, stride in reversed(axes) for n in (size, stride * itemsize))]


def _epilogue_lanes(group: Group, product: Product, most: int) -> int:
    """Fewer than a vector, if they then stay in one of the parts that a reshape cuts a row into."""
    if group.path and isinstance(group.path[0].op, p.Reshape):
        source, shape = product.node.outputs[0].shape, group.path[0].shape
        axis = 1 if isinstance(product.node.op, p.Conv) else len(source) - 1
        for old, new in reshape_groups(source, shape):
            if old == [axis] and len(new) > 1 and isinstance(size := shape[new[-1]], int):
                return math.gcd(size, most) if size % 4 == 0 else most
    return most


def _epilogue(context: Context, group: Group, function: Function, tile: _Tile) -> str:
    assert group.anchor is not None
    product, body, ctype = Product(group.anchor), Body(function), scalars.stored_as(tile.sums)
    batch, columns = body.parameter("batch", product.batches), product.columns
    with body.block(body.top, "for (ix row = top; row < top + count; row++)") as outer:
        line = f"(const {ctype}*)sums + (row - top) * stride"
        outer.items.append(f"const {ctype}* RESTRICT line = {line};")
        row = body.variable(Term("row", "ix", outer), product.rows)
        lanes = _epilogue_lanes(group, product, tile.lanes)
        with vector_loop(body, outer, columns, lanes, ("left", "left + width")) as (scope, column):
            element = body.let(
                ctype, "{}[{} - left]", Term("line", f"const {ctype}*", scope), body.index(column)
            )
            elements = Elements(context, group, body)
            elements.finish(scope, product.result(batch, row, column), element)
    return body.text()
