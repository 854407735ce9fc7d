"""The range analysis, on which every decision to round a value to 16 bits rests.

`magnitudes` runs forwards and estimates how large each value may become. `sensitivity` runs
backwards and finds what each value is used for.
"""

from compiler.ir.graph import Graph, Node, Value
from compiler.ir.precision import Precision
from compiler.ir.primitives import Op
from compiler.passes.range_analysis.magnitudes import (
    Source,
    estimate_ranges,
    expects_raw_features,
    is_embedding,
)
from compiler.passes.range_analysis.sensitivity import Use, find_uses, spectral_use
from compiler.passes.rewriting import is_op

__all__ = ["RangeAnalysis", "Source", "Use", "expects_raw_features", "is_embedding"]

_LARGE_RESULTS = Use.SCORES | Use.SCALED_DOWN | Use.DISTANCE
"""The uses which show that a layer's result may be much larger than what is made of it."""


class RangeAnalysis:
    """What is known of a graph's values, judged against the 16-bit type of `precision`."""

    def __init__(self, graph: Graph, precision: Precision) -> None:
        self.precision = precision
        self.ranges = estimate_ranges(graph, precision)
        self.uses = find_uses(graph, self.ranges)

    def needs_fp32(self, value: Value) -> bool:
        """Whether the 16-bit type may lose its range, or the variation that its users look at."""
        found, uses = self.ranges[value], self.uses[value]
        if not found.fits(self.precision) or found.has_large_mean:
            return True
        has_epsilon = 0 < found.bounds.low < self.precision.smallest
        if has_epsilon and found.source > Source.SIZE:
            return True
        if Use.SUM_OR_RATIO in uses and self._multiplies_data(value):
            return True
        if found.source is Source.ACTIVATION and uses & _LARGE_RESULTS:
            return True
        return found.source is Source.STATISTIC or bool(uses & (Use.LOGARITHM | Use.SPECTRUM))

    def _multiplies_data(self, value: Value) -> bool:
        """Whether it is a product in which neither factor is a constant, a mask or a gate."""
        factors = [self.ranges[x] for x in value.inputs] if is_op(value.op, Op.MUL) else []
        return bool(factors) and all(x.source >= Source.INPUT and x.estimate > 1 for x in factors)

    def tolerates_rounding(self, value: Value) -> bool:
        """Whether an fp32 value may be stored in the 16-bit type."""
        return not self.needs_fp32(value) and Use.DIGITS not in self.uses[value]

    def needs_exact_operands(self, contraction: Node) -> bool:
        """Whether its users look at what is small beside its largest terms. That is so for a
        Fourier transform or a filter bank on the way to a logarithm, and for the cross term of a
        squared distance."""
        uses = self.uses[contraction.outputs[0]]
        return Use.DISTANCE in uses or bool(spectral_use(contraction, uses, self.ranges))
