"""The kinds of random model, and the targets and precisions at which each is worth running."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from tests.compiler.differential import indices, masks, ranges, rules, sums
from tests.compiler.differential.draft import Rejected
from tests.compiler.differential.float64 import Builder

SIM = "sim:gfx942"


@dataclass(frozen=True)
class Suite:
    generate: Callable
    """From a seed and a precision to a case. The model depends only on the seed."""
    targets: tuple[str, ...]
    precisions: tuple[str, ...]
    needs_simulator: bool = False


def _first_accepted(draw):
    """Draws again while the model is rejected, as when it is ill-conditioned."""

    def generate(seed, precision):
        attempts = itertools.count()
        while True:
            with contextlib.suppress(Rejected):
                return draw(Builder(f"{seed}/{next(attempts)}"), precision)

    return generate


_BOTH = ("fp32", "fp16")
_KERNELS = ("cpu", SIM, "sim:sm_90")

SUITES = {
    "operators": Suite(rules.random_case, ("ref", "cpu", SIM), ("fp32",)),
    "indices": Suite(_first_accepted(indices.large_model), (SIM, "sim:sm_80"), _BOTH, True),
    "sums": Suite(_first_accepted(sums.long_sum_model), ("ref", "cpu", SIM), ("fp32",)),
    "ranges": Suite(_first_accepted(ranges.wide_range_model), _KERNELS, ("fp16",)),
    "fp16-models": Suite(_first_accepted(ranges.fp16_model), _KERNELS, _BOTH),
    "masks": Suite(_first_accepted(masks.masked_model), _KERNELS, _BOTH),
}
