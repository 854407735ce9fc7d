"""Matmul and convolution on a CPU: the hooks and the blocking for `kernels/cpu/gemm.h`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from compiler.architectures import Architecture
from compiler.codegen import scalars
from compiler.codegen.body import Body, Scope, Term
from compiler.codegen.context import Context, weight_of
from compiler.codegen.elements import Elements
from compiler.codegen.function import NAME, Function
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.types import F16, Array, DType, arithmetic_type
from compiler.plan import Buffer, Launch
from compiler.schedule.contractions import Product
from compiler.schedule.fusion import Group
from compiler.schedule.indexing import unflatten

_BLOCK_ROWS = 96
_BLOCK_COLUMNS = 256
_BLOCK_DEPTH = 256
_FEWEST_TASKS = 8


@dataclass(frozen=True)
class _Tile:
    dtype: DType
    half_panels: bool
    vector_bytes: int
    rows: int
    vectors: int

    @property
    def width(self) -> int:
        return self.vectors * self.vector_bytes // self.dtype.itemsize

    @property
    def name(self) -> str:
        return f"gemm_{self.dtype.name}{'_half' * self.half_panels}_{self.rows}x{self.width}"

    def instance(self) -> str:
        settings = {
            "NAME": self.name,
            "T": scalars.stored_as(self.dtype),
            "HALF": int(self.half_panels),
            "BYTES": self.vector_bytes,
            "ROWS": self.rows,
            "VECTORS": self.vectors,
        }
        defines = "".join(f"#define GEMM_{key} {value}\n" for key, value in settings.items())
        guard = f"HAVE_{self.name}"
        return f'#ifndef {guard}\n#define {guard}\n{defines}#include "cpu/gemm.h"\n#endif\n'


def _choose_tile(architecture: Architecture, product: Product, constant: bool) -> _Tile:
    dtype = arithmetic_type(product.dtype)
    lanes = architecture.vector_bytes // dtype.itemsize
    options = (
        [(6, 4), (12, 2), (12, 1)] if architecture.vector_registers >= 32 else [(6, 2), (8, 1)]
    )
    if isinstance(columns := product.columns, int):
        # A narrower tile does more loads for each product, so it must save a good deal of padding.
        options.sort(key=lambda o: -(-columns // (o[1] * lanes)) * (o[1] + 0.3))
    rows, vectors = options[0]
    half = constant and product.dtype == F16
    return _Tile(dtype, half, architecture.vector_bytes, 1 if product.rows == 1 else rows, vectors)


def _blocks(product: Product, tile: _Tile) -> tuple[int, int]:
    """Rows and columns of a task: as many as stay in the cache and leave work for each thread."""
    rows, columns = _BLOCK_ROWS, _BLOCK_COLUMNS
    if isinstance(product.rows, int) and product.rows:
        even = -(-product.rows // -(-product.rows // rows))
        rows = -(-even // tile.rows) * tile.rows
    if isinstance(product.columns, int) and product.columns:
        columns = min(columns, -(-product.columns // tile.width) * tile.width)
    while columns > max(tile.width, 64) and columns % (2 * tile.width) == 0:
        if not dims.is_less(_tasks(product, rows, columns), _FEWEST_TASKS):
            break
        columns //= 2
    return rows, columns


def _tasks(product: Product, rows: int, columns: int) -> Dim:
    down, across = dims.ceil_div(product.rows, rows), dims.ceil_div(product.columns, columns)
    return product.batches * down * across


def _panels(product: Product, weights: Array, width: int) -> Array:
    """[batch, panel, *depth, column], as a view where no column has to be added."""
    if isinstance(product.node.op, p.Conv):
        by_column = np.moveaxis(weights, 1, -1)
    else:
        by_column = np.swapaxes(weights, -1, -2)
    by_column = by_column.reshape(product.batches, product.columns, *product.depth_shape)  # type: ignore[arg-type]
    if extra := -by_column.shape[1] % width:
        by_column = np.pad(by_column, [(0, 0), (0, extra), *[(0, 0)] * (by_column.ndim - 2)])
    batches, columns, *depth = by_column.shape
    return np.moveaxis(by_column.reshape(batches, columns // width, width, *depth), 2, -1)


def generate_cpu_gemm(context: Context, group: Group) -> list[Launch]:
    assert group.anchor is not None
    product, function = Product(group.anchor), context.function(group)
    weights = weight_of(group.anchor.inputs[1])
    weights = weights if weights is not None and weights.size else None
    tile = _choose_tile(context.architecture, product, weights is not None)
    rows, columns = _blocks(product, tile)
    hooks = _Hooks(context, group, function, tile)
    bodies = {"pack_left": hooks.pack_left(), "finish": hooks.finish()}
    fields = {
        "rows": function.size(product.rows),
        "columns": function.size(product.columns),
        "taps": function.size(dims.product(product.depth_shape[:-1])),
        "channels": function.size(product.depth_shape[-1]),
        "block_rows": rows,
        "block_columns": columns,
        "block_depth": _BLOCK_DEPTH,
    }
    if weights is None:
        bodies["pack_right"] = hooks.pack_right()
    else:
        panels = _panels(product, weights, tile.width)
        buffer = Buffer(F16 if tile.half_panels else tile.dtype, panels.shape, panels)
        fields["panels"] = function.buffer(buffer)
    fields |= {name: f"{NAME}_{name}" for name in bodies}
    preamble = tile.instance() + "".join(
        f"static void {NAME}_{name}(const i64* arguments, ix batch, {_PARAMETERS[name]}, ix stride)"
        f" {{\n{function.unpacked()}{text}}}\n"
        for name, text in bodies.items()
    )
    listed = ", ".join(f".{name} = {value}" for name, value in fields.items())
    body = f"  struct Product product = {{{listed}}};\n"
    body += f"  {tile.name}(&product, arguments, first, end, workspace);\n"
    elements = rows * (columns + _BLOCK_DEPTH + 16) + _BLOCK_DEPTH * tile.width
    return [
        function.launch(
            "conv" if isinstance(group.anchor.op, p.Conv) else "matmul",
            body,
            _tasks(product, rows, columns),
            shared_bytes=elements * tile.dtype.itemsize,
            preamble=preamble,
        )
    ]


_PARAMETERS = {
    "pack_left": "ix top, ix count, ix tap, ix left, ix width, void* matrix",
    "pack_right": "ix top, ix count, ix left, ix width, void* matrix",
    "finish": "ix top, ix count, ix left, ix width, const void* matrix",
}


class _Hooks:
    """Each walks over a part of a matrix, of which `matrix` is a dense copy."""

    def __init__(self, context: Context, group: Group, function: Function, tile: _Tile) -> None:
        assert group.anchor is not None
        self.context, self.group, self.function = context, group, function
        self.product = Product(group.anchor)
        self.ctype = scalars.stored_as(tile.dtype)

    def pack_left(self) -> str:
        product, x = self.product, self.product.node.inputs[0]
        channels = product.depth_shape[-1]
        with self._walk(product.rows, channels, _BLOCK_DEPTH) as (elements, scope, batch, row, at):
            body = elements.body
            tap = body.parameter("tap", dims.product(product.depth_shape[:-1]))
            index = product.left(batch, row, (*unflatten(tap, product.depth_shape[:-1]), at))
            inside = body.both(*(body.within(index[i], x.shape[i]) for i in product.padded_axes))
            element = elements.choose(inside, elements.at(x, index, inside), elements.literal(0, x))
            body.write("line[l] = {};", element, scope=scope, each_lane=True)
        return body.text()

    def pack_right(self) -> str:
        product, w = self.product, self.product.node.inputs[1]
        with self._walk(product.depth, product.columns, 64) as (elements, scope, batch, k, column):
            element = elements.at(
                w, product.right(batch, column, unflatten(k, product.depth_shape))
            )
            elements.body.write("line[l] = {};", element, scope=scope, each_lane=True)
        return elements.body.text()

    def finish(self) -> str:
        product = self.product
        with self._walk(product.rows, product.columns, _BLOCK_COLUMNS) as walk:
            elements, scope, batch, row, column = walk
            total = Term("line[l]", self.ctype, scope, varies=True)
            elements.finish(scope, product.result(batch, row, column), total)
        return elements.body.text()

    @contextmanager
    def _walk(
        self, rows: Dim, columns: Dim, widest: int
    ) -> Iterator[tuple[Elements, Scope, Dim, Dim, Dim]]:
        body = Body(self.function)
        batch = body.parameter("batch", self.product.batches)
        with body.block(body.top, "for (ix row = top; row < top + count; row++)") as scope:
            line = f"({self.ctype}*)matrix + (row - top) * stride"
            scope.items.append(f"{self.ctype}* RESTRICT line = {line};")
            row = body.variable(Term("row", "ix", scope), rows)
            column = body.parameter("left", columns) + body.add_lanes(scope, widest, "width")
            yield Elements(self.context, self.group, body), scope, batch, row, column
