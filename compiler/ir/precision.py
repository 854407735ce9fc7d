"""What each precision that a program can be compiled for means."""

from dataclasses import dataclass

from compiler.ir.types import BF16, F16, F32, DType


@dataclass(frozen=True)
class Precision:
    """The policy for one value of `compile`'s `precision` argument.

    Passes ask the policy about types and limits, and never compare its name. At every precision,
    registers and the accumulators of contractions are fp32.
    """

    name: str
    dtype: DType
    """The type in which activations are stored, and to which contractions round their operands."""
    widened: tuple[DType, ...]
    """The 16-bit types of a model's own values that are always computed and stored in fp32."""
    largest: float
    """The largest magnitude to give `dtype`: at most half its range, so that two can be added."""
    smallest: float
    """A tensor that is all smaller than this loses digits among the subnormals of `dtype`."""

    @property
    def is_reduced(self) -> bool:
        """Whether any fp32 value may be rounded to a narrower type."""
        return self.dtype != F32


FP32 = Precision("fp32", F32, widened=(BF16, F16), largest=1.7e38, smallest=2e-38)
FP16 = Precision("fp16", F16, widened=(BF16,), largest=3e4, smallest=1e-4)
BFLOAT16 = Precision("bf16", BF16, widened=(BF16, F16), largest=3e4, smallest=1e-4)
"""bf16 has fp32's range, but is given fp16's limits: what the graph shows to be beyond them is raw
data or a spectrum, which needs more than bf16's 8 bits. A model's own bf16 values are widened, and
then narrowed by the same rules as fp32 ones."""

PRECISIONS = {precision.name: precision for precision in (FP32, FP16, BFLOAT16)}
