"""From a program's outputs to a verdict."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

from farm.verdicts.checks import Checker, Findings
from farm.verdicts.comparison import is_exact, tensors_by_name
from farm.verdicts.expecting import second_opinion
from farm.verdicts.noise import Noise, noise_floor, quick_floor
from farm.verdicts.overflow import first_overflow
from farm.verdicts.records import SEPARATION, Call, Case, Expectation, OutputCheck, Rule, Verdict
from model_zoo import data_sets


def judge(
    expectation: Expectation,
    outputs: Sequence[Sequence[object]],
    precision: str,
    tolerance: float | None = None,
    later_calls: Sequence[Call] = (),
    noise: Sequence[Noise] | None = None,
    while_measuring: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Verdict:
    """Check `outputs`, which are those of the first call for each case, and any later calls.

    `tolerance` is the user's limit on the relative RMS error. `noise` is the result of
    `quick_floor` or `noise_floor`, for a caller that judges many programs. If a partial floor fails
    the outputs, the full one decides, and is measured inside `while_measuring`.
    """
    cases = expectation.cases
    if len(outputs) != len(cases):
        raise ValueError(f"there are {len(cases)} cases, but outputs for {len(outputs)}")
    noise = noise or quick_floor(expectation, precision)
    checkers = [
        Checker(expectation, case, floor, precision, tolerance)
        for case, floor in zip(cases, noise, strict=True)
    ]
    calls = [*(Call(index, given) for index, given in enumerate(outputs)), *later_calls]
    findings = [checkers[call.case].check(call.outputs) for call in calls]
    if any(floor.is_partial for floor in noise) and not all(map(_passed, findings)):
        with while_measuring():
            noise = noise_floor(expectation, precision)
        return judge(expectation, outputs, precision, tolerance, later_calls, noise)
    checks = tuple(
        OutputCheck(call.case, call.kind, name, finding.difference)
        for call, found in zip(calls, findings, strict=True)
        for name, finding in found.items()
        if call.kind is None or finding.difference.problem
    )
    every = [finding for found in findings for finding in found.values()]
    errors = [f.difference.rel_error for f in every if f.difference.rel_error is not None]
    # The case with the tightest limits decides what a pass has shown.
    strictest = min(checker.loosest_limit for checker in checkers)
    verdict = Verdict(
        status="pass",
        rel_error=max(errors, default=None),
        tolerance=max(checker.tolerance for checker in checkers),
        weak=SEPARATION * strictest > (1 if expectation.spread is None else expectation.spread)
        or any(finding.inconclusive for finding in every)
        or all(map(_has_no_finite_value, cases)),
        reference=expectation.reference,
        rule=max((f.rule for f in every), key=list(Rule).index, default=Rule.TOLERANCE),
        outputs=checks,
    )
    failed = [check for check in checks if check.difference.problem]
    if not failed:
        return verdict

    first = next((check for check in failed if check.difference.non_finite), failed[0])
    lines = [
        f"output {first.name!r} {first.difference.problem}",
        *([f"in {first.difference.where}"] if first.difference.where else []),
        f"on {first.label(cases)}; {len(failed)} of {len(checks)} checks failed",
    ]
    wrong = [call for call, found in zip(calls, findings, strict=True) if not _passed(found)]
    if witness := _engine_against_stored_data(expectation, checkers, wrong):
        lines.insert(0, f"the stored test data is wrong: {witness} agrees with the compiler")
        return replace(
            verdict, status="bad_reference", category="mismatch", message="\n".join(lines)
        )
    overflow = None
    if precision == "fp16" and first.call is None and expectation.noise_reference:
        feed, non_finite = cases[first.case].feed, first.difference.non_finite
        overflow = first_overflow(
            expectation.model, feed, expectation.threads, non_finite=non_finite
        )
    return replace(
        verdict,
        status="inaccurate",
        category="non_finite" if first.difference.non_finite else "mismatch",
        message="\n".join([*lines, str(overflow)] if overflow else lines),
        node=overflow.node if overflow else None,
        operator=overflow.operator if overflow else None,
    )


def _has_no_finite_value(case: Case) -> bool:
    tensors = [tensor for tensor in tensors_by_name(case.expected).values() if tensor.size]
    return bool(tensors) and not any(is_exact(t) or np.isfinite(t).any() for t in tensors)


def _passed(findings: Findings) -> bool:
    return not any(finding.difference.problem for finding in findings.values())


def _engine_against_stored_data(
    expectation: Expectation, checkers: Sequence[Checker], wrong: Sequence[Call]
) -> str | None:
    """The outside engine that agrees with each wrong call, and disagrees with the stored data."""
    if not all(expectation.cases[call.case].stored for call in wrong):
        return None
    run = second_opinion(expectation, data_sets(expectation.model))
    if isinstance(run, str):
        return None
    for call in wrong:
        checker, theirs = checkers[call.case], run.probes[call.case].outputs
        if _passed(checker.check([theirs[name] for name in expectation.model.output_names])):
            return None
        against_theirs = replace(checker, case=replace(checker.case, expected=theirs))
        if not _passed(against_theirs.check(call.outputs)):
            return None
    return run.reference
