"""Whether a compiler's outputs are right: `expect` gives the cases to run, `judge` the verdict."""

from farm.verdicts.comparison import Difference, compare
from farm.verdicts.expecting import expect
from farm.verdicts.judging import judge
from farm.verdicts.records import (
    TOLERANCES,
    Case,
    Expectation,
    NoReference,
    OutputCheck,
    Reference,
    Rule,
    Verdict,
)

__all__ = [
    "TOLERANCES",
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
]
