"""GEMMs with a few rows, as in decoding: `kernels/gpu/gemm/gemv.h`."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from compiler.codegen.common.builder import gpu_vector_width
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.codegen.gpu.gemm_hooks import GemmHooks, cpp_bool
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import CHUNK_BYTES, Architecture
from compiler.ir import dims
from compiler.ir.types import F32, SHORT_FLOATS

_MOST_ROWS = 8
"""With more, tiles in shared memory are always quicker."""
_ACCUMULATOR_BYTES = 4
_RESIDENT_THREADS = 1280
"""Of kernels that stage weights. It leaves each 48 registers, the fewest without spills."""
_LANES = 2
"""The fewest for which an epilogue has its loads in a stage of their own."""


class Pipeline(NamedTuple):
    """How a product loads its weights."""

    settings: tuple[int, ...] = ()
    """The template's arguments after the tile and the operand."""
    shared_bytes: int = 0


@dataclass(frozen=True)
class GemvTile:
    """A block computes `rows` x `columns` results, and its threads share K."""

    rows: int
    columns: int
    threads: int

    product: ClassVar[str]
    """The class that multiplies, and the header that has it."""
    header: ClassVar[str]

    @property
    def stages_weights(self) -> bool:
        """See `Kernel.stages_weights`."""
        return False

    @property
    def resident(self) -> int | None:
        """The blocks that must fit a multiprocessor's registers together."""
        return _RESIDENT_THREADS // self.threads if self.stages_weights else None

    def render(self, context: KernelContext, problem: Problem) -> list[RenderedLaunch]:
        return [self.launch([GemmHooks(context)])]

    def pipeline(self, hooks: GemmHooks, products: int, has_prologue: bool, start: int) -> Pipeline:
        """For one of a kernel's `products`. The shared memory from `start` on is free."""
        return Pipeline()

    def sums_bytes(self, products: int, architecture: Architecture) -> int:
        warps = self.threads // architecture.warp_size
        return products * warps * self.rows * self.columns * _ACCUMULATOR_BYTES

    def _synchronised(self, loading: str, loads_weights: bool) -> str:
        """The first loads and the grid dependency sync. Only weights may be read before that.

        A kernel of one row lets the next one start at once, so that several can wait with their
        weights loaded. None of them ends before the one in front, so their order still holds.
        """
        if not loads_weights:
            return f"  grid_dependency_sync();\n{loading}"
        if self.rows > 1:
            return f"{loading}  grid_dependency_sync();\n"
        return f"  allow_next_kernel();\n{loading}  await_previous_kernel();\n"

    def launch(
        self,
        products: Sequence[GemmHooks],
        declarations: str = "",
        prologue: str = "",
        prologue_bytes: int = 0,
    ) -> RenderedLaunch:
        """One kernel for GEMMs of equal sizes, whose hooks have one function.

        The `prologue` runs once the weights' loads have started. Its shared memory comes after
        that of the sums.
        """
        first, has_prologue = products[0], bool(prologue)
        tile = f"GemvTile<{self.rows}, {self.columns}, {self.threads}, {cpp_bool(has_prologue)}>"
        gemm, function = first.gemm, first.function
        shared_bytes = self.sums_bytes(len(products), function.architecture) + prologue_bytes
        shared_bytes += -shared_bytes % CHUNK_BYTES
        lanes = min(_LANES, *(gpu_vector_width(each.context.graph, gemm.n) for each in products))
        loading, multiplying, epilogues = f"  {tile} tile({first.sizes()});\n", "", []
        for i, hooks in enumerate(products):
            loading += hooks.operands(f"left{i}", f"right{i}")
            pipeline = self.pipeline(hooks, len(products), has_prologue, shared_bytes)
            shared_bytes += pipeline.shared_bytes
            settings = ", ".join([tile, f"decltype(right{i})", *map(str, pipeline.settings)])
            loading += f"  {self.product}<{settings}> product{i}(tile, right{i});\n"
            multiplying += f"  product{i}.multiply(tile, left{i}, {i});\n"
            epilogues.append(_loaded_epilogue(f"loaded{i}", hooks, lanes))
            epilogues.append(f"  tile.finish<{lanes}>(product{i}, {i}, loaded{i});\n")
        # The first epilogue's operands load while the products are computed. One of them may be
        # the prologue's result.
        work = f"{prologue}{epilogues[0]}{multiplying}  barrier();\n{''.join(epilogues[1:])}"
        start = self._synchronised(loading, all(map(has_weights, products)))
        return function.launch(
            first.kind,
            f"{declarations}{start}{work}",
            gemm.batches * dims.ceil_div(gemm.m, self.rows) * dims.ceil_div(gemm.n, self.columns),
            threads=self.threads,
            shared_bytes=shared_bytes,
            headers=[self.header],
            syncs_itself=True,
            is_template=True,
            effort=1 + len(products),
            resident=self.resident,
            stages_weights=self.stages_weights,
        )


def _loaded_epilogue(name: str, hooks: GemmHooks, lanes: int) -> str:
    hook = textwrap.indent(hooks.two_stage_epilogue(hooks.gemm.n, lanes), "  ")
    loaded = f"tile.load_epilogue<{lanes}>(epilogue)"
    return f"  auto {name} = [&]() DEVICE_LAMBDA {{\n{hook}    return {loaded};\n  }}();\n"


def has_weights(hooks: GemmHooks) -> bool:
    return hooks.b_is_weight == cpp_bool(True)


@dataclass(frozen=True)
class GemvConfig(GemvTile):
    product = "DenseProduct"
    header = "gpu/gemm/gemv.h"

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
