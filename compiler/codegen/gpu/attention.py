"""Fused attention on a GPU, by the template in `kernels/gpu/attention.h`."""

from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.family import fixed_family
from compiler.codegen.gpu.gemm_hooks import GemmHooks, cpp_bool
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.hardware.attention import ATTENTION_ROWS, attention_keys, attention_tile
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.indexing import aligned
from compiler.schedule.spec import KernelSpec


def render(spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
    hooks = GemmHooks(KernelContext(spec, architecture))
    gemm, function = hooks.gemm, hooks.function
    op, width = gemm.node.op, gemm.node.inputs[2].shape[-1]
    assert isinstance(op, p.Attention)
    lanes = next(n for n in (4, 2, 1) if dims.is_multiple(gemm.n, n))
    text = hooks.operands("q", "k", "v") + _score(hooks, lanes) + hooks.epilogue(width, 8)
    warps, keys = ATTENTION_ROWS // 16, attention_keys(architecture)
    settings = f"{warps}, {keys}, {gemm.k}, {width}, {lanes}, {cpp_bool(op.zero_if_masked)}"
    sizes = ", ".join(map(function.size, (gemm.m, gemm.n)))
    launch = function.launch(
        "attention",
        f"{text}  attention<{settings}>(q, k, v, {sizes}, score, epilogue);\n",
        gemm.batches * dims.ceil_div(gemm.m, ATTENTION_ROWS),
        threads=warps * architecture.warp_size,
        shared_bytes=attention_tile(architecture, gemm.k, width) or 0,
        headers=["gpu/attention.h"],
        syncs_itself=True,
        is_template=True,
        effort=7,
    )
    return [launch]


def _score(hooks: GemmHooks, lanes: int) -> str:
    """The hook that scales and shifts the products of queries and keys."""
    with hooks.vector_hook(hooks.gemm.n, lanes) as hook:
        factors = hooks.gemm.node.inputs[3:]
        scale, shift = (hook.elements.at(x, aligned(hook.index, x)) for x in factors)
        statement = "{0} = {0} * {1} + {2};"
        hook.elements.body.write(statement, hook.accumulator, scale, shift, scope=hook.scope)
    return hook.definition("score")


FAMILY = fixed_family("attention", render)
