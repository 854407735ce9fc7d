"""The lambdas through which the GEMM and attention templates reach a kernel's own tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.body import Body, Scope, Term
from compiler.codegen.expressions.context import KernelContext, is_weight
from compiler.codegen.expressions.elements import Elements
from compiler.codegen.expressions.function import Function
from compiler.hardware.architectures import CHUNK_BYTES
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.gemm import Operand
from compiler.ir.graph import Value
from compiler.ir.indexing import Index
from compiler.ir.primitives.block_weights import PANEL
from compiler.ir.types import BYTES

_LARGEST_TILE = 4096
"""The templates round their sizes up to whole tiles, none of which is longer than this."""
_BUFFER_LOAD_BYTES = 2**31 - 1


def cpp_bool(value: bool) -> str:
    return str(value).lower()


def accumulator_type(ctype: str) -> str:
    """Integers are summed unsigned, so that they may wrap around."""
    return "u32" if ctype == "i32" else ctype


@dataclass(frozen=True)
class VectorHook:
    """A hook that is given the accumulators of a few neighbouring columns of one row."""

    elements: Elements
    scope: Scope
    index: Index
    accumulator: Term
    lanes: int

    @property
    def pack(self) -> str:
        return f"Pack<{accumulator_type(self.accumulator.ctype)}, {self.lanes}>"

    def definition(self, name: str) -> str:
        parameters = f"ix batch, ix row, ix vector, {self.pack}& accumulators"
        return f"  auto {name} = [=]({parameters}) {{\n{self.elements.body.text()}  }};\n"


class GemmHooks:
    """`operands` and `epilogue` return the definitions of local variables of the kernel."""

    def __init__(self, context: KernelContext, function: Function | None = None) -> None:
        """With `function`, the GEMM is a part of that kernel."""
        self.context = context
        self.gemm = context.graph.gemm
        self.function = function or Function(context.architecture)
        sizes = self.gemm.m, self.gemm.n, self.gemm.k
        self.function.limit(*(size + _LARGEST_TILE for size in sizes))

    @property
    def kind(self) -> str:
        return "conv" if isinstance(self.gemm.node.op, p.Conv) else "matmul"

    @property
    def b_is_weight(self) -> str:
        return cpp_bool(is_weight(self.gemm.node.inputs[1]) or bool(self.gemm.block_weights))

    @property
    def warpgroup_headers(self) -> list[str]:
        """What a kernel that multiplies by wgmma includes before its templates."""
        return ["arch/hopper_bytes.h"] if self.gemm.dtype in BYTES else []

    def sizes(self) -> str:
        """The arguments M, N, and K in chunks."""
        chunks = self.gemm.k * self.gemm.dtype.itemsize // CHUNK_BYTES
        return ", ".join(map(self.function.size, (self.gemm.m, self.gemm.n, chunks)))

    def operands(self, *names: str) -> str:
        named = zip(names, self.gemm.operands(), strict=True)
        return "".join(f"  auto {name} = {self._operand(each)};\n" for name, each in named)

    def epilogue(self, columns: Dim, lanes: int) -> str:
        with self.vector_hook(columns, lanes) as hook:
            hook.elements.epilogue(hook.scope, hook.index, hook.accumulator)
        return hook.definition("epilogue")

    def two_stage_epilogue(self, columns: Dim, lanes: int) -> str:
        """The hook of `gpu/gemm/epilogue_hook.h`: it loads, and returns a lambda that stores.

        Only what varies by lane is known to come after the loads. So with a single lane, the
        second stage does everything.
        """
        with self.vector_hook(columns, lanes) as hook:
            hook.elements.epilogue(hook.scope, hook.index, hook.accumulator)
        second_stage = f"[=]({hook.pack}& accumulators)"
        if lanes > 1:
            hook.scope.return_lane_loops_as(second_stage)
            body = hook.elements.body.text()
        else:
            body = f"  return {second_stage} {{\n{hook.elements.body.text()}  }};\n"
        return f"  auto epilogue = [=](ix batch, ix row, ix vector) {{\n{body}  }};\n"

    @contextmanager
    def vector_hook(self, columns: Dim, lanes: int) -> Iterator[VectorHook]:
        body, ctype = Body(self.function), scalars.computed_as(self.gemm.accumulator_type)
        batch = body.parameter("batch", self.gemm.batches)
        row = body.parameter("row", self.gemm.m)
        with body.block(body.top) as scope:
            vector = body.parameter("vector", columns // lanes)
            column = vector * lanes + body.add_lanes(scope, lanes)
            element = f"accumulators.v[{'l' if lanes > 1 else 0}]"
            element = f"(i32){element}" if ctype == "i32" else element
            accumulator = Term(element, ctype, scope, varies=lanes > 1)
            index = self.gemm.index_in_result(batch, row, column)
            yield VectorHook(Elements(self.context, body), scope, index, accumulator, lanes)

    def _block_operand(self, weights: Value) -> str:
        """A `BlockOperand` of `gpu/gemm/block_operand.h`."""
        op, (_, scales, *third) = weights.op, weights.inputs
        assert isinstance(op, p.BlockDecode)
        zero = scalars.stored_as(third[0].storage) if third else "SameZero"
        types = scalars.stored_as(scales.storage), "Codebook" if op.has_codebook else zero
        settings = scalars.stored_as(self.gemm.dtype), op.k, op.bits, op.block, op.zero, *types
        name = f"BlockOperand<{', '.join(map(str, settings))}>"
        self.function.require(f"({name}::PANEL) == {PANEL}")
        buffers = (self.function.buffer(self.context.buffer(x)) for x in weights.inputs)
        return f"{name}{{{', '.join(buffers)}}}"

    def _operand(self, operand: Operand) -> str:
        """An `Operand` of `gpu/gemm/operand.h`.

        An element's address is split into a part that depends on its row and a part that depends
        on K. The tile loader computes the first once, outside the main loop.
        """
        if operand.value is self.gemm.node.inputs[1] and (blocks := self.gemm.block_weights):
            return self._block_operand(blocks)
        function, chunk = self.function, CHUNK_BYTES // self.gemm.dtype.itemsize
        by_row, by_k = Body(function), Body(function)
        index = operand.index_at(
            by_row.parameter("batch", self.gemm.batches),
            by_row.parameter("row", operand.rows),
            by_k.parameter("chunk", dims.product(operand.k_shape) // chunk) * chunk,
        )
        source, offset = self.context.layouts.address(operand.value, index)
        row_parts, k_parts = [], []
        for whole in (offset, *(index[axis] for axis in operand.padded_axes)):
            terms = [c * dims.product(monomial) for monomial, c in dims.terms_of(whole)]
            k_parts.append(sum(term for term in terms if not by_k.is_fixed(term)))
            row_parts.append(whole - k_parts[-1])
            assert by_row.is_fixed(k_parts[-1]), "the layout left a term in both the row and K"
        function.indices.include(by_row.magnitude(row_parts[0]) + by_k.magnitude(k_parts[0]))
        place = f"Place<ix, {len(operand.padded_axes)}>"
        sizes = (function.size(operand.value.shape[axis]) for axis in operand.padded_axes)
        limits = ", ".join(f"(i32){size}" for size in sizes)
        is_small = dims.is_at_most(source.size * source.storage.itemsize, _BUFFER_LOAD_BYTES)
        data = function.buffer(self.context.buffer(source))
        return (
            f"operand<{cpp_bool(bool(is_small))}>({data},\n"
            f"  [=](ix batch, ix row) {{\n{_returning(by_row, place, row_parts)}  }},\n"
            f"  [=](ix chunk) {{\n{_returning(by_k, place, k_parts)}  }},\n"
            f"  {place}{{0, {{{limits}}}}})"
        )


def _returning(body: Body, place: str, parts: list[Dim]) -> str:
    offset, *at = (body.index(part).text for part in parts)
    coordinates = ", ".join(f"(i32){each}" for each in at)
    return f"{body.text()}  return {place}{{{offset}, {{{coordinates}}}}};\n"
