"""The tiles of `kernels/cpu/tile.h`, and the weights that they read."""

import math
from dataclasses import dataclass

import numpy as np

from compiler.codegen import scalars
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.gemm import Gemm
from compiler.ir.types import I16, Array, DType, arithmetic_type
from compiler.plan import Buffer


@dataclass(frozen=True)
class Tile:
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


def choose_tile(architecture: Architecture, gemm: Gemm, constant: bool) -> Tile:
    sums = arithmetic_type(gemm.node.inputs[0].dtype)
    lanes = architecture.vector_bytes // sums.itemsize
    many = architecture.vector_registers >= 32
    shapes = [(6, 4), (8, 3), (8, 2), (8, 1)] if many else [(6, 2), (8, 1)]
    if isinstance(columns := gemm.n, int):
        # A narrower tile does more loads for each product, so it must save some padding.
        shapes.sort(key=lambda shape: -(-columns // (shape[1] * lanes)) * (shape[1] + 0.25))
    rows, vectors = shapes[0]
    weights = gemm.dtype if constant else sums
    rows = 1 if dims.is_at_most(gemm.m, 2) else rows
    return Tile(sums, weights, architecture.vector_bytes, rows, vectors)


@dataclass(frozen=True)
class Work:
    """A product as one of the methods in `kernels/cpu/product.c` takes it."""

    left: Buffer
    right: Buffer
    words: tuple[Dim, ...]
    """The method's number, and then its structure."""
    tasks: Dim
    workspace_bytes: int


def even_part(total: int, most: int) -> int:
    """The size of equal parts of `total` that are no larger than `most`."""
    return math.ceil(total / math.ceil(total / most)) if total else 1


def block_columns(columns: Dim, most: int, tile: Tile) -> int:
    """Whole panels, about `most` columns or fewer."""
    panels = max(most // tile.width, 1)
    if isinstance(columns, int):
        panels = even_part(-(-columns // tile.width), panels)
        # The epilogue's last vector overlaps the one before it, which must be in the same block.
        while columns > tile.lanes and 0 < columns % (panels * tile.width) < tile.lanes:
            panels += 1
    return panels * tile.width


def panels_of(weights: Array, tile: Tile) -> Buffer:
    """[batch, column, *depth] as [batch, panel, *depth, column, step].

    It is a view where no column has to be added.
    """
    if extra := -weights.shape[1] % tile.width:
        weights = np.pad(weights, [(0, 0), (0, extra), *[(0, 0)] * (weights.ndim - 2)])
    batches, columns, *depth = weights.shape
    shape = (batches, columns // tile.width, tile.width, *depth[:-1], -1, tile.step)
    panels = np.moveaxis(weights.reshape(shape), 2, -2)
    return Buffer(tile.weights, panels.shape, panels)
