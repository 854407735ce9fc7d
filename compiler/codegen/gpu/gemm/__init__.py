"""Matmul and implicit-GEMM convolution on a GPU, by the templates in `kernels/gpu/gemm/`.

The family has four kernels, each with a module that lists, costs and prints its configurations.
All costs are in cycles, so the cheapest configuration of any of them is the one to build.
"""

from typing import TypeAlias

from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.family import Family, Variant
from compiler.codegen.gpu.gemm import gemv, multistage, register_prefetch, warp_specialized
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.codegen.gpu.gemm.tiled import TiledConfig
from compiler.codegen.gpu.gemm.tma_operands import why_not_tma
from compiler.codegen.gpu.gemm.variants import variants_by_rows
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.schedule.layouts import Copy
from compiler.schedule.spec import KernelSpec

Config: TypeAlias = TiledConfig | warp_specialized.WarpSpecializedConfig | gemv.GemvConfig

_LARGE_WORK = 1 << 29
"""In products. A smaller GEMM is about as quick without TMA."""
_LARGE_SIDE = 32


def candidates(spec: KernelSpec, architecture: Architecture) -> tuple[Config, ...]:
    problem = Problem.of(spec)
    return (
        *multistage.candidates(problem, architecture),
        *register_prefetch.candidates(problem, architecture),
        *warp_specialized.candidates(problem, architecture),
        *gemv.candidates(problem, architecture),
    )


def cost(spec: KernelSpec, config: Config, architecture: Architecture) -> float:
    return config.cycles(Problem.of(spec), architecture)


def variants(spec: KernelSpec, architecture: Architecture) -> list[Variant[Config]]:
    return variants_by_rows(spec, candidates(spec, architecture), architecture)


def render(spec: KernelSpec, config: Config, architecture: Architecture) -> list[RenderedLaunch]:
    return config.render(KernelContext(spec, architecture), Problem.of(spec))


def missed(spec: KernelSpec, architecture: Architecture) -> tuple[str, str] | None:
    problem = Problem.of(spec)
    work = problem.batches * problem.m * problem.n * problem.k
    is_large = work >= _LARGE_WORK and min(problem.m, problem.n) >= _LARGE_SIDE
    if is_large and _stores_transposed(spec):
        return "A large GEMM stores one element at a time", "its result is needed transposed"
    if not architecture.tma or problem.tma or problem.dtype.itemsize > 2 or not is_large:
        return None
    return "A large GEMM does not use TMA", why_not_tma(spec.graph.gemm)


def _stores_transposed(spec: KernelSpec) -> bool:
    root, innermost = spec.graph.root, spec.graph.layouts.innermost
    return isinstance(root.op, Copy) and innermost(root) != innermost(root.inputs[0])


FAMILY = Family("gemm", candidates, cost, render, variants, missed)
