"""Whether a compiler's outputs are right: `expect` gives the cases to run, `judge` the verdict."""

from farm.verdicts.caching import unchanged
from farm.verdicts.comparison import Difference, compare
from farm.verdicts.expecting import expect
from farm.verdicts.judging import judge
from farm.verdicts.noise import noise_floor, quick_floor
from farm.verdicts.records import (
    RULES_VERSION,
    TOLERANCES,
    Call,
    Case,
    Expectation,
    NoReference,
    OutputCheck,
    Reference,
    Rule,
    Verdict,
)

__all__ = [
    "RULES_VERSION",
    "TOLERANCES",
    "Call",
    "Case",
    "Difference",
    "Expectation",
    "NoReference",
    "OutputCheck",
    "Reference",
    "Rule",
    "Verdict",
    "compare",
    "expect",
    "judge",
    "noise_floor",
    "quick_floor",
    "unchanged",
]
