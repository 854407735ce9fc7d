"""The facts about a GEMM that decide which configurations can compute it, and how quickly."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from compiler.codegen.common.builder import gpu_vector_width
from compiler.codegen.gpu.gemm.tma_operands import Images, TmaOperands, tma_operands
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Bindings, Dim
from compiler.ir.gemm import Gemm
from compiler.ir.primitives import Op
from compiler.ir.types import DType
from compiler.locks import cached_property
from compiler.schedule.fusion import CHEAP_OPS
from compiler.schedule.spec import KernelSpec, Subgraph

_TYPICAL_SIZE = 128
"""Stands for each open size. A wrong guess costs only time."""
_COSTLY_OP_INSTRUCTIONS = 8
_CACHED_BYTES = 2 << 20
"""Half of the smallest L2 cache among the larger cards, which is that of an MI300's die."""


@dataclass(frozen=True)
class Epilogue:
    """What the elementwise nodes after a GEMM need for each element of its result."""

    instructions: int
    matrix_bytes: int
    """Loaded from tensors as large as the result, such as a residual."""
    vector_bytes: int
    """Loaded from smaller ones, such as a bias."""
    outputs: int
    lanes: int
    """The neighbouring columns that the generated hook takes at once."""
    may_take_16_lanes: bool
    """Whether it stores only bytes, of which it takes that many to fill the widest store."""

    @classmethod
    def of(cls, graph: Subgraph, gemm: Gemm) -> Self:
        ops = [node.op.op for node in graph.nodes if isinstance(node.op, p.Elementwise)]
        # Walk back from the outputs as far as the GEMM, to leave out what only its operands read.
        needed = set(graph.outputs)
        for node in reversed(graph.nodes):
            if node is not gemm.node and node.outputs[0] in needed:
                needed.update(node.inputs)
        loaded = [x for x in graph.inputs if x in needed and x.size != 1]
        return cls(
            sum(1 if op in CHEAP_OPS or op is Op.ROUND else _COSTLY_OP_INSTRUCTIONS for op in ops),
            sum(x.storage.itemsize for x in loaded if x.size == graph.root.size),
            sum(x.storage.itemsize for x in loaded if x.size != graph.root.size),
            len(graph.outputs),
            gpu_vector_width(graph, gemm.n),
            all(x.storage.itemsize == 1 for x in graph.outputs) and dims.is_multiple(gemm.n, 16),
        )

    @property
    def cycles(self) -> float:
        """A multiprocessor's time for one element, beyond that of storing it."""
        return 0.007 * self.instructions + 0.032 * self.matrix_bytes


@dataclass(frozen=True)
class TmaShape:
    channels: int
    """The length of the runs in which TMA loads K, in its elements of two bytes."""
    step_channels: int
    """How many of them one copy takes."""
    shared_taps: int = 1
    """The taps of a convolution that could share a tile of A, as `halo.h` explains."""
    dilation: int = 1
    width: int = 1
    """The pixels in a row of the result."""

    @classmethod
    def of(cls, operands: TmaOperands) -> Self:
        channels = _guess(operands.channels), operands.step_channels
        if not (isinstance(operands.a, Images) and operands.a.can_share_taps):
            return cls(*channels)
        axis = operands.a.window[0]
        return cls(*channels, axis.taps, axis.dilation, _guess(axis.outputs))


@dataclass(frozen=True)
class Problem:
    """Each open size is replaced by a guess."""

    dtype: DType
    batches: int
    m: int
    n: int
    k: int
    is_m_known: bool
    is_k_known: bool
    has_open_sizes: bool
    padded_axes: int
    """How many axes of a convolution's input have padding."""
    epilogue: Epilogue
    tma: TmaShape | None
    """None unless TMA can load the operands."""

    @cached_property
    def dtype_name(self) -> str:
        """NumPy builds a type's name anew each time, and every candidate's cost needs it."""
        return self.dtype.name

    @property
    def outgrows_l2(self) -> bool:
        """Whether B is too large to stay in the cache while row after row of tiles reads it."""
        return self.n * self.k * self.dtype.itemsize > _CACHED_BYTES

    @staticmethod
    @lru_cache
    def of(spec: KernelSpec) -> "Problem":
        graph, gemm = spec.graph, spec.graph.gemm
        sizes = gemm.batches, gemm.m, gemm.n, gemm.k
        batches, m, n, k = map(_guess, sizes)
        tma = tma_operands(graph.layouts, gemm)
        return Problem(
            gemm.dtype,
            batches,
            m,
            n,
            k,
            is_m_known=isinstance(gemm.m, int),
            is_k_known=isinstance(gemm.k, int),
            has_open_sizes=bool(dims.symbols_of(*sizes)),
            padded_axes=len(gemm.padded_axes),
            epilogue=Epilogue.of(graph, gemm),
            tma=TmaShape.of(tma) if tma else None,
        )


def overlapped(*times: float) -> float:
    """The time of activities that overlap, though never perfectly: a little over the longest."""
    return float(sum([time**4 for time in times]) ** 0.25)


def _guess(dim: Dim) -> int:
    sizes = Bindings()
    for symbol in dims.symbols_of(dim):
        sizes.bind(symbol, _TYPICAL_SIZE)
    return max(sizes(dim), 1)
