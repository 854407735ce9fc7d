"""Matmul and implicit-GEMM convolution on a GPU, by the template in `kernels/gpu/gemm/`."""

from compiler.codegen.common.builder import gpu_vector_width
from compiler.codegen.expressions.context import KernelContext, is_weight
from compiler.codegen.family import Family, Variant
from compiler.codegen.gpu.gemm_configs import GemmConfig, legal_configs
from compiler.codegen.gpu.gemm_cost import Problem, cycles, variants_by_rows
from compiler.codegen.gpu.gemm_hooks import GemmHooks, cpp_bool
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import CHUNK_BYTES, Architecture, MmaKind
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.schedule.spec import KernelSpec


def candidates(spec: KernelSpec, architecture: Architecture) -> tuple[GemmConfig, ...]:
    gemm = spec.graph.gemm
    k = max(gemm.k, 1) if isinstance(gemm.k, int) else None
    return legal_configs(architecture, gemm.dtype, k, gpu_vector_width(spec.graph, gemm.n))


def cost(spec: KernelSpec, config: GemmConfig, architecture: Architecture) -> float:
    return cycles(Problem.of(spec.graph.gemm), config, architecture)


def variants(spec: KernelSpec, architecture: Architecture) -> list[Variant[GemmConfig]]:
    return variants_by_rows(spec.graph.gemm, candidates(spec, architecture), architecture)


def render(
    spec: KernelSpec, config: GemmConfig, architecture: Architecture
) -> list[RenderedLaunch]:
    hooks = GemmHooks(KernelContext(spec, architecture))
    gemm, function = hooks.gemm, hooks.function
    lanes = gpu_vector_width(spec.graph, gemm.n)
    text = hooks.operands("a", "b") + hooks.epilogue(gemm.n, lanes)
    chunks = gemm.k * gemm.dtype.itemsize // CHUNK_BYTES
    sizes = ", ".join(map(function.size, (gemm.m, gemm.n, chunks)))
    shared_bytes = config.shared_bytes(gemm.dtype)
    settings = f"{config}, {lanes}, {cpp_bool(is_weight(gemm.node.inputs[1]))}, {shared_bytes}"
    tiles = dims.ceil_div(gemm.m, config.tile_m) * dims.ceil_div(gemm.n, config.tile_n)
    needs_warpgroups = config.mma is MmaKind.WARPGROUP
    launch = function.launch(
        "conv" if isinstance(gemm.node.op, p.Conv) else "matmul",
        f"{text}  gemm<{settings}>(a, b, {sizes}, epilogue);\n",
        gemm.batches * tiles,
        threads=config.threads(architecture),
        shared_bytes=shared_bytes,
        headers=["gpu/gemm/gemm.h", *["gpu/gemm/warpgroup_mma.h"] * needs_warpgroups],
        syncs_itself=True,
        is_template=True,
        # Each of a thread's accumulators has its own instructions.
        effort=3 + config.accumulators_per_thread(architecture) // 16,
    )
    return [launch]


FAMILY = Family("gemm", candidates, cost, render, variants)
