"""A GEMM's weights as quantised blocks, which `kernels/cpu/block_weights.h` decodes."""

from dataclasses import dataclass

from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.function import NAME, Function
from compiler.ir import primitives as p
from compiler.ir.graph import Value
from compiler.ir.primitives.block_weights import PANEL


@dataclass(frozen=True)
class BlockOperand:
    """The parts of a kernel's source that give the driver a `struct BlockCall`."""

    definitions: str
    fields: str
    """Those that follow the `struct Call`."""

    @classmethod
    def of(cls, context: KernelContext, function: Function, weights: Value) -> "BlockOperand":
        op = weights.op
        assert isinstance(op, p.BlockDecode)
        function.require(f"BLOCK_PANEL == {PANEL}")
        _, scales, *third = weights.inputs
        zeros = None if op.has_codebook or not third else third[0]
        storage = ", ".join(
            f"STORED_{scalars.stored_as(x.storage)}" if x else "NOT_STORED" for x in (scales, zeros)
        )
        format_ = f"{{{op.bits}, {op.block}, {op.zero}, {storage}, {int(op.has_codebook)}}}"
        definitions = (
            '#include "cpu/block_weights.h"\n'
            f"static const struct BlockFormat {NAME}_format = {format_};\n"
            f"static void {NAME}_decode(const struct BlockCall* w, ix column, ix width, ix k,"
            " ix count, float* to) {\n"
            f"  decode_panel({NAME}_format, w, column, width, k, count, to);\n}}\n"
            f"static void {NAME}_multiply(const struct BlockCall* w, ix column, ix k, ix count,"
            " const float* x, float* sums) {\n"
            f"  multiply_packed({NAME}_format, w, column, k, count, x, sums);\n}}\n"
        )
        buffers = [function.buffer(context.buffer(x)) for x in weights.inputs]
        fields = [f"{NAME}_decode", f"{NAME}_multiply", function.distinct(op.k), *buffers]
        return cls(definitions, ", ".join(fields))
