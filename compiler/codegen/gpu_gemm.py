"""Matmul and convolution on a GPU: the operands and the epilogue for `kernels/gpu/gemm.h`."""

import dataclasses

from compiler.codegen import scalars
from compiler.codegen.body import Body, Term
from compiler.codegen.context import Context
from compiler.codegen.elements import Elements
from compiler.codegen.function import Function
from compiler.codegen.nests import gpu_width
from compiler.codegen.tilings import choose_tilings, uses_matrix_cores
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.types import arithmetic_type
from compiler.plan import Launch
from compiler.schedule.contractions import CHUNK_BYTES, Product
from compiler.schedule.fusion import Group
from compiler.schedule.indexing import unflatten


def generate_gpu_gemm(context: Context, group: Group) -> list[Launch]:
    assert group.anchor is not None
    architecture, product, function = (
        context.architecture,
        Product(group.anchor),
        context.function(group),
    )
    lanes = gpu_width(group, product.columns)
    chunks = product.depth * product.dtype.itemsize // CHUNK_BYTES
    hooks = "".join(_operand(context, function, product, side) for side in (0, 1))
    hooks += _epilogue(context, group, function, lanes)
    sizes = ", ".join(map(function.size, (product.rows, product.columns, chunks)))
    sums = "MatrixSums" if uses_matrix_cores(architecture, product) else "PlainSums"
    launches = []
    for tiling, enabled in choose_tilings(architecture, product):
        shape = f"Tiling<{sums}, {', '.join(map(str, dataclasses.astuple(tiling)))}>"
        down = dims.ceil_div(product.rows, tiling.rows)
        across = dims.ceil_div(product.columns, tiling.columns)
        launches.append(
            function.launch(
                "conv" if isinstance(group.anchor.op, p.Conv) else "matmul",
                f"{hooks}  gemm<{shape}, {lanes}>(left, right, {sizes}, finish);\n",
                product.batches * down * across * enabled,
                threads=tiling.waves * architecture.wave,
                shared_bytes=tiling.shared_bytes(arithmetic_type(product.dtype).itemsize),
                headers=["gpu/gemm.h"],
            )
        )
    return launches


def _operand(context: Context, function: Function, product: Product, side: int) -> str:
    """Splits an element's address into what its row gives and what its depth gives."""
    value, chunk = product.node.inputs[side], CHUNK_BYTES // product.dtype.itemsize
    axes = [] if side else product.padded_axes
    by_row, by_depth = Body(function), Body(function)
    batch = by_row.parameter("batch", product.batches)
    row = by_row.parameter("row", product.columns if side else product.rows)
    depths = unflatten(
        by_depth.parameter("chunk", product.depth // chunk) * chunk, product.depth_shape
    )
    index = (product.right if side else product.left)(batch, row, depths)
    source, offset = context.layouts.address(value, index)
    row_parts, depth_parts = [], []
    for whole in (offset, *(index[axis] for axis in axes)):
        terms = [c * dims.product(monomial) for monomial, c in dims.terms_of(whole)]
        depth_parts.append(sum(term for term in terms if not by_depth.is_fixed(term)))
        row_parts.append(whole - depth_parts[-1])
        assert by_row.is_fixed(depth_parts[-1]), "the layout left a row and a depth entangled"
    place = f"Place<{len(axes)}>"
    limits = ", ".join(function.size(value.shape[axis]) for axis in axes)
    return (
        f"  auto {'right' if side else 'left'} = operand({function.buffer(context.buffer(source))},\n"
        f"  [=](ix batch, ix row) {{\n{_returning(by_row, place, row_parts)}  }},\n"
        f"  [=](ix chunk) {{\n{_returning(by_depth, place, depth_parts)}  }},\n"
        f"  {place}{{0, {{{limits}}}}});\n"
    )


def _returning(body: Body, place: str, parts: list[Dim]) -> str:
    offset, *at = (body.index(part).text for part in parts)
    return f"{body.text()}  return {place}{{{offset}, {{{', '.join(at)}}}}};\n"


def _epilogue(context: Context, group: Group, function: Function, lanes: int) -> str:
    assert group.anchor is not None
    product, body = Product(group.anchor), Body(function)
    batch, row = body.parameter("batch", product.batches), body.parameter("row", product.rows)
    ctype = scalars.computed_as(product.dtype)
    with body.block(body.top) as scope:
        column = body.parameter("run", product.columns // lanes) * lanes + body.add_lanes(
            scope, lanes
        )
        total = Term("sums.v[l]" if lanes > 1 else "sums.v[0]", ctype, scope, varies=lanes > 1)
        Elements(context, group, body).finish(scope, product.result(batch, row, column), total)
    parameters = f"ix batch, ix row, ix run, const Pack<{ctype}, {lanes}>& sums"
    return f"  auto finish = [=]({parameters}) {{\n{body.text()}  }};\n"
