"""The microkernels of `kernels/cpu/microkernel.h`, and the packed weights that they read."""

import math
from dataclasses import dataclass

import numpy as np

from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.context import is_weight
from compiler.codegen.rendered import BufferRef
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.gemm import Gemm, cpu_k_step
from compiler.ir.primitives.block_weights import PANEL
from compiler.ir.types import (
    BF16,
    F16,
    I8,
    U8,
    Array,
    DType,
    arithmetic_type,
)


@dataclass(frozen=True)
class Microkernel:
    """A tile of `rows` by `vectors` registers of accumulators."""

    accumulator: DType
    weights: DType
    vector_bytes: int
    rows: int
    vectors: int

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.accumulator.itemsize

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def k_step(self) -> int:
        """How many elements of K one instruction multiplies."""
        return cpu_k_step(self.weights)

    @property
    def name(self) -> str:
        return f"tile_{self.weights.name}_{self.rows}x{self.width}"

    def instance(self) -> str:
        """The source that defines it, once however many kernels of a unit use it."""
        settings = {
            "NAME": self.name,
            "ACCUMULATOR": scalars.stored_as(self.accumulator),
            "WEIGHT": {2: "Pair", 4: "Quad"}.get(self.k_step) or scalars.stored_as(self.weights),
            "ROWS": self.rows,
            "VECTORS": self.vectors,
        }
        defines = "".join(f"#define TILE_{key} {value}\n" for key, value in settings.items())
        guard = f"HAVE_{self.name}"
        return f'#ifndef {guard}\n#define {guard}\n{defines}#include "cpu/microkernel.h"\n#endif\n'


def packs_weights(gemm: Gemm) -> bool:
    """Whether B is a constant, which is packed into panels when the model compiles."""
    w = gemm.node.inputs[1]
    return is_weight(w) and w.size != 0


def microkernels_for(gemm: Gemm, architecture: Architecture) -> list[Microkernel]:
    """Those that fit the registers. One or two rows of A are quicker one at a time."""
    accumulator = arithmetic_type(gemm.node.inputs[0].dtype)
    weights = gemm.dtype if packs_weights(gemm) else accumulator
    weights = I8 if weights == U8 else weights
    many = architecture.vector_registers >= 32
    shapes = [(6, 4), (8, 3), (8, 2), (8, 1)] if many else [(6, 2), (8, 1)]
    if gemm.block_weights:
        shapes = [(rows, vectors) for rows, vectors in shapes if PANEL % vectors == 0]
    is_short = dims.is_at_most(gemm.m, 2)
    return [
        Microkernel(
            accumulator, weights, architecture.vector_bytes, 1 if is_short else rows, vectors
        )
        for rows, vectors in shapes
    ]


@dataclass(frozen=True)
class Work:
    """A GEMM as one of the methods of `kernels/cpu/gemm.c` takes it."""

    a: BufferRef
    b: BufferRef
    struct: str
    """The C structure that describes it."""
    fields: dict[str, Dim]
    """The structure's fields, in order."""
    tail: tuple[Dim, ...]
    """The words that follow them."""
    constants: dict[str, int]
    """What the fields and the size of the workspace assume of the driver's constants."""
    tasks: Dim
    workspace_bytes: int

    def assumptions(self) -> list[str]:
        """C expressions that are true if `kernels/cpu/gemm.h` agrees with this description."""
        claims = [f"{name} == {value}" for name, value in self.constants.items()]
        claims.append(f"AS_HALF == {format_of(F16)} && AS_BF16 == {format_of(BF16)}")
        claims.append(f"sizeof(struct {self.struct}) == {8 * len(self.fields)}")
        for number, name in enumerate(self.fields):
            claims.append(f"__builtin_offsetof(struct {self.struct}, {name}) == {8 * number}")
        return claims


def format_of(storage: DType) -> int:
    """The `AS_` constant of `kernels/cpu/gemm.h` for an operand that is stored in that type."""
    return {F16: 1, BF16: 2}.get(storage, 0)


def even_part(total: int, most: int) -> int:
    """The size of equal parts of `total` that are no larger than `most`."""
    return math.ceil(total / math.ceil(total / most)) if total else 1


def block_columns(columns: Dim, most: int, microkernel: Microkernel) -> int:
    """The columns of a block: whole panels, and about `most` or fewer."""
    panels = max(most // microkernel.width, 1)
    if isinstance(columns, int):
        panels = even_part(-(-columns // microkernel.width), panels)
        # The epilogue's last vector overlaps the one before it, which must be in the same block.
        while (
            columns > microkernel.lanes
            and 0 < columns % (panels * microkernel.width) < microkernel.lanes
        ):
            panels += 1
    return panels * microkernel.width


def panels_of(weights: Array, microkernel: Microkernel) -> Array:
    """Rearranges [batch, column, *K] as [batch, panel, *K, column in the panel, step of K].

    The result is a view, unless columns have to be added to fill the last panel.
    """
    width = microkernel.width
    if extra := -weights.shape[1] % width:
        weights = np.pad(weights, [(0, 0), (0, extra), *[(0, 0)] * (weights.ndim - 2)])
    batches, columns, *k = weights.shape
    shape = (batches, columns // width, width, *k[:-1], -1, microkernel.k_step)
    return np.moveaxis(weights.reshape(shape), 2, -2)
