"""A GEMM whose weights are quantised blocks. They stay packed, and are read in one of three ways.

A few rows are multiplied straight from the packed words. More go through a tiled kernel, which
decodes for NVIDIA's tensor cores in their registers, and otherwise in its loader. With very many
rows, each tile of weights would be decoded again and again, so the matrix may be decoded once into
scratch memory, for the quickest of the ordinary kernels.
"""

import dataclasses
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.family import Family, Variant
from compiler.codegen.gpu import block_gemv, block_multistage, gemm, nests
from compiler.codegen.gpu.block_gemv import LANES, PackedRows
from compiler.codegen.gpu.block_multistage import DecodingMma
from compiler.codegen.gpu.gemm import register_prefetch
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.codegen.gpu.gemm.variants import RowPlan, variants_by_rows
from compiler.codegen.rendered import BufferRef, RenderedLaunch, Scratch, TensorRef
from compiler.hardware.architectures import Architecture
from compiler.schedule.spec import Input, KernelSpec, Output, SpecNode

_K_INNERMOST = (1, 0)
_MOST_SCRATCH_BYTES = 100 << 20
"""A vocabulary's matrix is larger, and its scratch memory would undo much of the saving."""
_TOKENS = RowPlan(
    tuple(factor << n for n in range(1, 11) for factor in (2, 3)),
    reach=1,
    most_variants=6,
    least_gain=0.12,
    expects_one_row=True,
)
"""The rows are a decoder's tokens, from a small batch of steps to a long prompt."""

# The costs are in the cycles of the other GEMM kernels. They are counts of instructions, not fits.
_DECODE_INSTRUCTIONS = 5


@dataclass(frozen=True)
class DecodingLoader:
    """Codes pass through registers to be decoded, so every card uses `RegisterPrefetch`."""

    tiled: register_prefetch.RegisterPrefetchConfig

    def cycles(self, problem: Problem, architecture: Architecture) -> float:
        decoded = -(-self.tiled.tiles(problem) // architecture.multiprocessors) * self.tiled.tile_n
        decoding = decoded * problem.k / self.tiled.k_splits * _DECODE_INSTRUCTIONS / LANES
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


Config: TypeAlias = PackedRows | DecodingMma | DecodingLoader | DecodeFirst


def candidates(spec: KernelSpec, architecture: Architecture) -> tuple[Config, ...]:
    problem = Problem.of(_decoded(spec))
    configs: list[Config] = [*block_gemv.candidates(spec.graph.gemm, architecture)]
    if on_tensor_cores := block_multistage.candidates(spec.graph.gemm, problem, architecture):
        configs += on_tensor_cores
    else:
        tiled = register_prefetch.fitting(problem, architecture)
        configs += [DecodingLoader(x) for x in tiled if x.threads(architecture) % x.tile_n == 0]
    if problem.n * problem.k * problem.dtype.itemsize <= _MOST_SCRATCH_BYTES:
        configs += map(DecodeFirst, gemm.candidates(_decoded(spec), architecture))
    return tuple(configs)


def cost(spec: KernelSpec, config: Config, architecture: Architecture) -> float:
    return config.cycles(Problem.of(_decoded(spec)), architecture)


def variants(spec: KernelSpec, architecture: Architecture) -> list[Variant[Config]]:
    return variants_by_rows(_decoded(spec), candidates(spec, architecture), architecture, _TOKENS)


def render(spec: KernelSpec, config: Config, architecture: Architecture) -> list[RenderedLaunch]:
    if isinstance(config, PackedRows | DecodingMma):
        return config.render(KernelContext(spec, architecture), Problem.of(_decoded(spec)))
    return config.render(spec, architecture)


FAMILY = Family("block_gemm", candidates, cost, render, variants)
