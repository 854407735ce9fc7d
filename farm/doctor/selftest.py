"""Runs each case on a target, and on `ref`."""

from collections.abc import Iterator
from functools import partial

import compiler
from farm import verdicts
from farm.doctor.cases import CASES, Case
from farm.doctor.findings import Finding, State, examine

PRECISIONS = ("fp32", "fp16")

_SECONDS = 120.0


def self_test(target: str) -> Iterator[Finding]:
    """A fault may leave a GPU's context unusable, so each check has a process of its own."""
    for make in CASES:
        for precision in PRECISIONS:
            compare = partial(check, make(), target, precision)
            yield examine(f"{make.__name__} {precision}", compare, _SECONDS)


def check(case: Case, target: str, precision: str) -> tuple[State, str]:
    try:
        reference = compiler.compile(case.model, "ref").run(case.feed)
        program = compiler.compile(case.model, target, precision)
        # The first run launches kernels one by one; later ones replay a graph.
        runs = [program.run(case.feed) for _ in range(3)]
    except compiler.Error as error:
        return State.PROBLEM, str(error)
    worst = 0.0
    for outputs in runs:
        for port, actual, expected in zip(program.outputs, outputs, reference, strict=True):
            difference = verdicts.compare(actual, expected, verdicts.TOLERANCES[precision])
            if difference.problem:
                return State.PROBLEM, f"output {port.name!r} {difference.problem}"
            worst = max(worst, difference.rel_error or 0)
    kinds = ", ".join(sorted({kernel.kind for kernel in program.kernels}))
    return State.OK, f"error {worst:.0e} ({kinds})"
