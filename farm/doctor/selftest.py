"""Runs each case on a target, and on `ref`."""

from collections.abc import Iterator, Sequence
from functools import partial

import compiler
from farm import verdicts
from farm.doctor.cases import CASES, Case
from farm.doctor.findings import Finding, State, examine
from model_zoo import Array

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
    found = [differences(program, outputs, reference) for outputs in runs]
    if problem := next((problem for problem, _ in found if problem), None):
        return State.PROBLEM, problem
    kinds = ", ".join(sorted({kernel.kind for kernel in program.kernels}))
    return State.OK, f"error {max(error for _, error in found):.0e} ({kinds})"


def differences(
    program: compiler.Program, outputs: Sequence[Array], reference: Sequence[Array]
) -> tuple[str | None, float]:
    """What is wrong with the first output that is wrong, and the largest relative error so far."""
    worst = 0.0
    for port, actual, expected in zip(program.outputs, outputs, reference, strict=True):
        difference = verdicts.compare(actual, expected, verdicts.TOLERANCES[program.precision])
        worst = max(worst, difference.rel_error or 0)
        if difference.problem:
            return f"output {port.name!r} {difference.problem}", worst
    return None, worst
