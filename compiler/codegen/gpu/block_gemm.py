"""A GEMM whose weights are quantised blocks. They stay packed, and are read in one of three ways.

A few rows are multiplied straight from the packed words. More go through a tiled kernel whose
loader decodes. With very many rows, each tile of weights would be decoded again and again, so the
matrix is decoded once into scratch memory, for the quickest of the ordinary kernels.
"""

import dataclasses
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.family import Family, Variant
from compiler.codegen.gpu import gemm, nests
from compiler.codegen.gpu.gemm import register_prefetch
from compiler.codegen.gpu.gemm.gemv import GemvTile
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.codegen.gpu.gemm.variants import variants_by_rows
from compiler.codegen.rendered import BufferRef, RenderedLaunch, Scratch, TensorRef
from compiler.hardware.architectures import Architecture, Vendor
from compiler.ir import primitives as p
from compiler.ir.gemm import Gemm
from compiler.ir.types import SHORT_FLOATS
from compiler.schedule.spec import Input, KernelSpec, Output, SpecNode

_K_INNERMOST = (1, 0)
_MMA_STEP = 32
"""The elements of K that a warp of `block_gemv_mma.h` multiplies at once, with one scale."""
_MOST_SCRATCH_BYTES = 100 << 20
"""A vocabulary's matrix is larger, and its scratch memory would undo much of the saving."""

# The costs are in the cycles of the other GEMM kernels. They are counts of instructions, not fits.
_DECODE_INSTRUCTIONS = 5
_FIXED_INSTRUCTIONS = 150
"""Of each thread of a GEMV, for its addresses and its sums."""
_UNFUSED_CYCLES = 1500
"""Only a tile of one row can share its launch with a norm; see `one_row`."""
_LANES = 128
"""The threads for which a multiprocessor issues an instruction in each cycle."""


@dataclass(frozen=True)
class PackedRows(GemvTile):
    product = "PackedProduct"
    header = "gpu/gemm/block_gemv.h"

    def cycles(self, problem: Problem, architecture: Architecture) -> float:
        blocks = -(-problem.m // self.rows) * -(-problem.n // self.columns)
        weights = problem.k * self.columns
        instructions = weights * self._instructions_per_weight + _FIXED_INSTRUCTIONS * self.threads
        issuing = -(-blocks // architecture.multiprocessors) * instructions / _LANES
        rounds = -(-weights // (self.threads * self._weights_in_flight))
        return 1070 + issuing + 1520 * rounds + _UNFUSED_CYCLES * (self.rows > 1)

    @property
    def _instructions_per_weight(self) -> float:
        return 2.5 + 1.3 * self.rows

    @property
    def _weights_in_flight(self) -> int:
        """Of a thread."""
        return 128 if self.rows == 1 else 64


@dataclass(frozen=True)
class MmaPackedRows(PackedRows):
    product = "MmaPackedProduct"
    header = "gpu/gemm/block_gemv_mma.h"

    @property
    def _instructions_per_weight(self) -> float:
        return 1.3 + 8 / self.columns + 0.2 * (self.rows > 1)

    @property
    def _weights_in_flight(self) -> int:
        return 192 if self.columns == 16 else 256

    @staticmethod
    def can_multiply(matrix: Gemm, architecture: Architecture) -> bool:
        op = matrix.block_weights and matrix.block_weights.op
        assert isinstance(op, p.BlockDecode)
        has_mma = architecture.vendor is Vendor.NVIDIA and matrix.dtype in SHORT_FLOATS
        is_whole = op.block % _MMA_STEP == op.k % _MMA_STEP == 0
        return has_mma and op.bits == 4 and is_whole and not op.has_codebook


@dataclass(frozen=True)
class DecodingLoader:
    """Codes pass through registers to be decoded, so every card uses `RegisterPrefetch`."""

    tiled: register_prefetch.RegisterPrefetchConfig

    def cycles(self, problem: Problem, architecture: Architecture) -> float:
        decoded = -(-self.tiled.tiles(problem) // architecture.multiprocessors) * self.tiled.tile_n
        decoding = decoded * problem.k / self.tiled.k_splits * _DECODE_INSTRUCTIONS / _LANES
        return self.tiled.cycles(problem, architecture) + decoding

    def render(self, spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
        return self.tiled.render(KernelContext(spec, architecture), Problem.of(_decoded(spec)))


@dataclass(frozen=True)
class DecodeFirst:
    config: gemm.Config

    def cycles(self, problem: Problem, architecture: Architecture) -> float:
        decoding = 2500 + problem.n * problem.k / architecture.multiprocessors / 4
        return decoding + self.config.cycles(problem, architecture)

    def render(self, spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
        decode, number = _decoding(spec), _number_of_b(spec)
        nest = nests.FAMILY.ranked(decode, architecture)[0]
        launches = [
            *nests.FAMILY.render(decode, nest, architecture),
            *gemm.render(_decoded(spec), self.config, architecture),
        ]
        matrix = spec.graph.gemm
        scratch = Scratch(matrix.dtype, (matrix.n, matrix.k))

        def bound(buffers: tuple[BufferRef, ...]) -> tuple[BufferRef, ...]:
            return tuple(
                scratch if isinstance(x, TensorRef) and x.node == number else x for x in buffers
            )

        return [
            dataclasses.replace(each, buffers=bound(each.buffers), written=bound(each.written))
            for each in launches
        ]


def _number_of_b(spec: KernelSpec) -> int:
    return spec.graph.numbers[spec.graph.gemm.node.inputs[1]]


def _stored_b(spec: KernelSpec) -> SpecNode:
    node = spec.nodes[_number_of_b(spec)]
    return node._replace(type=node.type.stored_as(spec.graph.gemm.dtype), order=_K_INNERMOST)


@lru_cache
def _decoded(spec: KernelSpec) -> KernelSpec:
    """The same GEMM with B as an ordinary input. Every node keeps its number."""
    nodes = list(spec.nodes)
    nodes[_number_of_b(spec)] = _stored_b(spec)._replace(op=Input(), inputs=())
    return dataclasses.replace(spec, nodes=tuple(nodes))


def _decoding(spec: KernelSpec) -> KernelSpec:
    """The kernel that stores that input."""
    number = _number_of_b(spec)
    return KernelSpec((*spec.nodes[:number], _stored_b(spec)), (Output(number),))


Config: TypeAlias = PackedRows | DecodingLoader | DecodeFirst

_PACKED_ROWS = (
    PackedRows(1, 8, 256),
    PackedRows(1, 16, 256),
    PackedRows(1, 32, 256),
    PackedRows(4, 16, 256),
)
_MMA_PACKED_ROWS = (
    MmaPackedRows(1, 16, 256),
    MmaPackedRows(1, 16, 512),
    MmaPackedRows(1, 32, 256),
    MmaPackedRows(8, 16, 256),
    MmaPackedRows(8, 32, 256),
)


def candidates(spec: KernelSpec, architecture: Architecture) -> tuple[Config, ...]:
    problem = Problem.of(_decoded(spec))
    tiled = register_prefetch.fitting(problem, architecture)
    has_mma = MmaPackedRows.can_multiply(spec.graph.gemm, architecture)
    configs: list[Config] = [*(_MMA_PACKED_ROWS if has_mma else _PACKED_ROWS)]
    configs += [DecodingLoader(x) for x in tiled if x.threads(architecture) % x.tile_n == 0]
    if problem.n * problem.k * problem.dtype.itemsize <= _MOST_SCRATCH_BYTES:
        configs += map(DecodeFirst, gemm.candidates(_decoded(spec), architecture))
    return tuple(configs)


def cost(spec: KernelSpec, config: Config, architecture: Architecture) -> float:
    return config.cycles(Problem.of(_decoded(spec)), architecture)


def variants(spec: KernelSpec, architecture: Architecture) -> list[Variant[Config]]:
    return variants_by_rows(_decoded(spec), candidates(spec, architecture), architecture)


def render(spec: KernelSpec, config: Config, architecture: Architecture) -> list[RenderedLaunch]:
    if isinstance(config, PackedRows):
        return config.render(KernelContext(spec, architecture), Problem.of(_decoded(spec)))
    return config.render(spec, architecture)


FAMILY = Family("block_gemm", candidates, cost, render, variants)
