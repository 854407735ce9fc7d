"""GEMMs with a few rows, as in decoding: `kernels/gpu/gemm/gemv.h`."""

from dataclasses import dataclass

from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.codegen.gpu.gemm_hooks import GemmHooks
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import CHUNK_BYTES, Architecture
from compiler.ir import dims
from compiler.ir.types import F32, SHORT_FLOATS

_MOST_ROWS = 8
"""With more, tiles in shared memory are always quicker."""
_ACCUMULATOR_BYTES = 4


@dataclass(frozen=True)
class GemvConfig:
    """A block computes `rows` x `columns` results, and its threads share K."""

    rows: int
    columns: int
    threads: int

    def cycles(self, problem: Problem, architecture: Architecture) -> float:
        """The time to issue a multiprocessor's instructions, and one load's latency for each step.

        As in the other kernels' costs, the time for B to come from memory is left out.
        """
        chunk = CHUNK_BYTES // problem.dtype.itemsize
        blocks = problem.batches * -(-problem.m // self.rows) * -(-problem.n // self.columns)
        warps = blocks / architecture.multiprocessors * self.threads / architecture.warp_size
        steps = -(-problem.k // (chunk * self.threads))
        results, loads = self.rows * self.columns, self.rows + self.columns
        instructions = steps * (chunk * (results + loads) + 8 * loads) + 3 * results + 60
        return 1070 + warps * instructions / 4 + 1520 * steps + 48 * results

    def render(self, context: KernelContext, problem: Problem) -> list[RenderedLaunch]:
        hooks = GemmHooks(context)
        gemm, function = hooks.gemm, hooks.function
        text = hooks.operands("a", "b") + hooks.epilogue(gemm.n, 1)
        settings = f"{self.rows}, {self.columns}, {self.threads}, {hooks.b_is_weight}"
        warps = self.threads // function.architecture.warp_size
        launch = function.launch(
            hooks.kind,
            f"{text}  gemv<{settings}>(a, b, {hooks.sizes()}, epilogue);\n",
            gemm.batches * dims.ceil_div(gemm.m, self.rows) * dims.ceil_div(gemm.n, self.columns),
            threads=self.threads,
            shared_bytes=warps * self.rows * self.columns * _ACCUMULATOR_BYTES,
            headers=["gpu/gemm/gemv.h"],
            syncs_itself=True,
            is_template=True,
            effort=2,
        )
        return [launch]


_CONFIGS = (
    GemvConfig(1, 2, 256),
    GemvConfig(1, 4, 256),
    GemvConfig(1, 4, 128),
    GemvConfig(2, 4, 128),
    GemvConfig(4, 8, 128),
)


def candidates(problem: Problem, architecture: Architecture) -> tuple[GemvConfig, ...]:
    has_few_rows = problem.m <= _MOST_ROWS or not problem.is_m_known
    has_type = problem.dtype in (*SHORT_FLOATS, F32)
    return _CONFIGS if has_few_rows and has_type and not problem.padded_axes else ()
