"""Fused attention on a GPU, by the templates in `kernels/gpu/attention/`.

The family has two kernels, each with a module that lists, costs and prints its configurations.
Costs are in cycles, so the cheapest configuration of either is the one to build.
"""

from typing import TypeAlias

from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.family import Family, Variant
from compiler.codegen.gpu.attention import double_buffered, warp_specialized
from compiler.codegen.gpu.attention.problem import Problem
from compiler.codegen.gpu.attention.variants import variants_by_size
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.schedule.spec import KernelSpec

Config: TypeAlias = double_buffered.DoubleBufferedConfig | warp_specialized.WarpSpecializedConfig

_TYPICAL_SIZES = (1, 128, 128)
"""They stand for open numbers of batches, queries and keys. A wrong guess costs only time."""


def candidates(spec: KernelSpec, architecture: Architecture) -> list[Config]:
    problem = Problem.of(spec)
    return [
        *double_buffered.candidates(problem, architecture),
        *warp_specialized.candidates(problem, architecture),
    ]


def cost(spec: KernelSpec, config: Config, architecture: Architecture) -> float:
    problem = Problem.of(spec)
    return config.cycles(problem, problem.sizes(*_TYPICAL_SIZES), architecture)


def variants(spec: KernelSpec, architecture: Architecture) -> list[Variant[Config]]:
    return variants_by_size(Problem.of(spec), candidates(spec, architecture), architecture)


def render(spec: KernelSpec, config: Config, architecture: Architecture) -> list[RenderedLaunch]:
    return config.render(KernelContext(spec, architecture), Problem.of(spec))


FAMILY = Family("attention", candidates, cost, render, variants)
