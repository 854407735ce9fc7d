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
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.codegen.gpu.gemm.variants import variants_by_rows
from compiler.codegen.gpu.gemm_hooks import GemmHooks
from compiler.codegen.rendered import BufferRef, RenderedLaunch, Scratch, TensorRef
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir.types import F32
from compiler.schedule.spec import Input, KernelSpec, Output, SpecNode

_K_INNERMOST = (1, 0)
_MOST_SCRATCH_BYTES = 100 << 20
"""A vocabulary's matrix is larger, and its scratch memory would undo much of the saving."""

# The costs are in the cycles of the other GEMM kernels. They are counts of instructions, not fits.
_DECODE_INSTRUCTIONS = 5
_LANES = 128
"""The threads for which a multiprocessor issues an instruction in each cycle."""


@dataclass(frozen=True)
class PackedRows:
    """The arguments of `kernels/gpu/gemm/block_gemv.h`."""

    rows: int
    columns: int
    threads: int
    depth: int

    def cycles(self, problem: Problem, architecture: Architecture) -> float:
        blocks = -(-problem.m // self.rows) * -(-problem.n // self.columns)
        in_flight = self.threads * self.depth * 32
        rounds = -(-problem.k * self.columns // in_flight)
        instructions = rounds * in_flight * (2.5 + 1.3 * self.rows) + 60 * self.rows * self.threads
        issuing = -(-blocks // architecture.multiprocessors) * instructions / _LANES
        return 1070 + issuing + 1520 * rounds

    def render(self, spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
        hooks = GemmHooks(KernelContext(spec, architecture))
        m, n = hooks.gemm.m, hooks.gemm.n
        text = hooks.operands("a", "b") + hooks.epilogue(n, 1)
        settings = ", ".join(map(str, dataclasses.astuple(self)))
        warps = self.threads // architecture.warp_size
        launch = hooks.function.launch(
            hooks.kind,
            f"{text}  block_gemv<{settings}>(a, b, {hooks.sizes()}, epilogue);\n",
            dims.ceil_div(m, self.rows) * dims.ceil_div(n, self.columns),
            threads=self.threads,
            shared_bytes=warps * self.rows * self.columns * F32.itemsize,
            headers=["gpu/gemm/block_gemv.h"],
            syncs_itself=True,
            is_template=True,
            effort=3,
        )
        return [launch]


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
    PackedRows(1, 8, 256, 2),
    PackedRows(1, 16, 256, 4),
    PackedRows(1, 32, 256, 4),
    PackedRows(4, 16, 256, 2),
)


def candidates(spec: KernelSpec, architecture: Architecture) -> tuple[Config, ...]:
    problem = Problem.of(_decoded(spec))
    tiled = register_prefetch.fitting(problem, architecture)
    configs: list[Config] = [*_PACKED_ROWS]
    configs += [DecodingLoader(x) for x in tiled if x.threads(architecture) % x.tile_n == 0]
    if problem.n * problem.k * problem.dtype.itemsize <= _MOST_SCRATCH_BYTES:
        configs += map(DecodeFirst, gemm.candidates(_decoded(spec), architecture))
    return tuple(configs)


def cost(spec: KernelSpec, config: Config, architecture: Architecture) -> float:
    return config.cycles(Problem.of(_decoded(spec)), architecture)


def variants(spec: KernelSpec, architecture: Architecture) -> list[Variant[Config]]:
    return variants_by_rows(_decoded(spec), candidates(spec, architecture), architecture)


def render(spec: KernelSpec, config: Config, architecture: Architecture) -> list[RenderedLaunch]:
    return config.render(spec, architecture)


FAMILY = Family("block_gemm", candidates, cost, render, variants)
