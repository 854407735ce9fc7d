"""Fuses the kernels around a GEMV that has one row, as each of a decoding step's does.

Such kernels are so short that the wait between two of them costs as much as their work. So every
block of the GEMV computes the preceding norm for itself, into shared memory, and the two products
of a gated MLP share one launch. That pays only for a single row. Where the number of rows is open,
the fused kernel is built beside the ordinary ones, and the host launches one or the others.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compiler.codegen.common.nests import IterationSpace
from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.function import Function
from compiler.codegen.gpu.gemm.gemv import GemvTile
from compiler.codegen.gpu.gemm_hooks import GemmHooks
from compiler.codegen.gpu.nests import row_of_block
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim, Symbol
from compiler.ir.graph import Value
from compiler.schedule.calls import KernelCall
from compiler.schedule.fusion import POINTWISE
from compiler.schedule.spec import KernelSpec, Weight

_MOST_ROW_BYTES = 32 << 10


@dataclass(frozen=True)
class FusedGemv:
    """All that the code of one launch depends on."""

    specs: tuple[KernelSpec, ...]
    """A norm if there is one, and then one or two GEMMs."""
    tile: GemvTile
    same: tuple[tuple[int, int], ...]
    """Pairs of an input and an earlier node that is the same tensor, numbered through all specs."""

    @classmethod
    def of(cls, calls: Sequence[KernelCall], tile: GemvTile) -> "FusedGemv":
        values = [value for call in calls for value in call.values]
        stored = {x for call in calls for x in (*call.inputs, *call.outputs)}
        pairs = ((number, values.index(x)) for number, x in enumerate(values) if x in stored)
        same = tuple(pair for pair in pairs if pair[0] != pair[1])
        return cls(tuple(call.spec for call in calls), tile, same)

    def render(self, architecture: Architecture) -> RenderedLaunch:
        """The launch for one row. The caller disables it for any other number."""
        function, contexts = Function(architecture), self._contexts(architecture)
        if contexts[0].graph.anchor:
            return self.tile.launch([GemmHooks(each, function) for each in contexts])
        norm, *gemms = contexts
        row = norm.buffer(norm.graph.root)
        function.keep_local(row, "normalised")
        pointer, start = (
            scalars.stored_as(row.dtype),
            self.tile.sums_bytes(len(gemms), architecture),
        )
        return self.tile.launch(
            [GemmHooks(each, function) for each in gemms],
            declarations=f"  auto normalised = ({pointer}*)(shared_memory() + {start});\n",
            prologue=row_of_block(norm, function, self.tile.threads) + "  barrier();\n",
            prologue_bytes=_bytes(norm.graph.root),
        )

    def _contexts(self, architecture: Architecture) -> list[KernelContext]:
        sizes, contexts = _sizes_for_one_row(self.specs[-1]), []
        tensors: list[tuple[KernelContext, Value]] = []
        for spec in self.specs:
            contexts.append(KernelContext(spec.with_sizes(sizes), architecture, len(tensors)))
            tensors += [(contexts[-1], value) for value in contexts[-1].graph.numbers]
        for later, earlier in self.same:
            (context, value), (owner, original) = tensors[later], tensors[earlier]
            context.share(value, owner.buffer(original))
        return contexts


def has_one_row(spec: KernelSpec) -> Dim:
    """For a matmul by weights: 1 at the sizes at which it has a single row, and else 0."""
    graph = spec.graph
    if graph.anchor is None or not isinstance(graph.anchor.op, p.MatMul):
        return 0
    gemm = graph.gemm
    has_weights = isinstance(gemm.node.inputs[1].op, Weight) or gemm.block_weights
    if not has_weights or gemm.batches != 1 or gemm.m != dims.product(_sizes_for_one_row(spec)):
        return 0
    return dims.minimum(gemm.m, 1) - dims.if_less(1, gemm.m)


def _sizes_for_one_row(spec: KernelSpec) -> dict[Symbol, Dim]:
    return dict.fromkeys(dims.symbols_of(spec.graph.gemm.m), 1)


def _bytes(value: Value) -> int:
    return dims.bounds(value.shape[-1])[1] * value.storage.itemsize


def is_prologue(call: KernelCall, gemm: KernelCall) -> bool:
    """Whether `call` is a norm of the rows that `gemm` multiplies, each short enough to keep."""
    graph, rows = call.spec.graph, gemm.spec.graph.gemm.m
    if graph.anchor or not graph.reduced or len(graph.outputs) > 1:
        return False
    root, space = graph.root, IterationSpace.of(graph)
    is_by_row = space.row == (root.rank - 1,) and root.shape == space.shape
    fits = is_by_row and root.size == rows * space.row_length and _bytes(root) <= _MOST_ROW_BYTES
    return fits and call.outputs[0] in gemm.inputs


def in_pairs(
    gemms: Sequence[KernelCall], tiles: Sequence[GemvTile]
) -> Iterator[tuple[list[KernelCall], GemvTile]]:
    """Neighbours that can share a launch, and the others alone."""
    at = 0
    while at < len(gemms):
        is_pair = at + 1 < len(gemms) and tiles[at] == tiles[at + 1]
        count = 2 if is_pair and _can_share(gemms[at], gemms[at + 1]) else 1
        yield list(gemms[at : at + count]), tiles[at]
        at += count


def _can_share(first: KernelCall, second: KernelCall) -> bool:
    """They have equal sizes, and the second needs of the first only the result in its own place."""
    a, b = first.spec.graph.gemm, second.spec.graph.gemm
    if (a.m, a.n, a.k, a.dtype) != (b.m, b.n, b.k, b.dtype):
        return False
    graph = second.spec.graph
    derived = {x for x in graph.inputs if second.values[graph.numbers[x]] in first.outputs}
    if derived and (first.spec.path or second.spec.path):
        return False
    for node in graph.nodes:
        if not derived.isdisjoint(node.inputs):
            if not isinstance(node.op, POINTWISE) or node.outputs[0].shape != graph.root.shape:
                return False
            derived.update(node.outputs)
    return True
