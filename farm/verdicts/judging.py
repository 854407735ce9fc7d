"""From a program's outputs to a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from farm.verdicts import detections
from farm.verdicts.comparison import Difference, compare
from farm.verdicts.engines import Refused, intermediates
from farm.verdicts.expecting import second_opinion
from farm.verdicts.records import (
    TELLING,
    TOLERANCES,
    Case,
    Expectation,
    OutputCheck,
    Rule,
    Verdict,
)
from farm.verdicts.ties import are_near_ties
from farm.verdicts.traits import detection_outputs, is_quantised, ranking_behind
from model_zoo import data_sets

Actual = Mapping[str, object]


@dataclass(frozen=True)
class _Finding:
    difference: Difference
    rule: Rule = Rule.TOLERANCE


Findings = dict[str, _Finding]


def judge(
    expectation: Expectation,
    outputs: Sequence[Sequence[object]],
    precision: str,
    tolerance: float | None = None,
) -> Verdict:
    """Check every output of every case. `tolerance` replaces the precision's own."""
    base = TOLERANCES[precision] if tolerance is None else tolerance
    quantised = is_quantised(expectation.model)
    limit = max(base, 2 * expectation.sensitivity) if quantised else base
    checker = _Checker(expectation, limit, exact_inputs=precision == "fp32")
    findings = [checker.check(*run) for run in zip(expectation.cases, outputs, strict=True)]
    checks = tuple(
        OutputCheck(
            index, name, f.difference.rel_error, f.difference.max_error, f.difference.problem
        )
        for index, found in enumerate(findings)
        for name, f in found.items()
    )
    rules = {f.rule for found in findings for f in found.values()}
    rules.add(Rule.QUANTISED if limit > base else Rule.TOLERANCE)
    verdict = Verdict(
        status="pass",
        category=None,
        message=None,
        rel_error=max((c.rel_error for c in checks if c.rel_error is not None), default=None),
        tolerance=limit,
        weak=expectation.spread is not None and expectation.spread < TELLING * limit,
        reference=expectation.reference,
        rule=max(rules, key=list(Rule).index),
        outputs=checks,
    )
    failed = [check for check in checks if check.problem]
    if not failed:
        return verdict
    non_finite = [c for c in failed if findings[c.case][c.name].difference.non_finite]
    first = (non_finite or failed)[0]
    detail = (
        f"output {first.name!r} {first.problem}\n"
        f"on {expectation.cases[first.case].label}; {len(failed)} of {len(checks)} checks failed"
    )
    if ally := checker.ally_against_stored(outputs, {check.case for check in failed}):
        message = f"the stored test data is wrong: {ally} agrees with the compiler\n{detail}"
        return replace(verdict, status="bad_reference", category="mismatch", message=message)
    return replace(
        verdict,
        status="inaccurate",
        category="non_finite" if non_finite else "mismatch",
        message=detail,
    )


def _passed(findings: Findings) -> bool:
    return not any(finding.difference.problem for finding in findings.values())


@dataclass(frozen=True)
class _Checker:
    expectation: Expectation
    tolerance: float
    exact_inputs: bool

    def check(self, case: Case, outputs: Sequence[object]) -> Findings:
        names = self.expectation.model.output_names
        if len(outputs) != len(names):
            problem = f"is one of {len(names)}, but the program returned {len(outputs)}"
            return {name: _Finding(Difference(problem=problem)) for name in names}
        actual = dict(zip(names, outputs, strict=True))
        findings = {name: self._output(case, name, actual[name]) for name in actual}
        return findings if _passed(findings) else findings | self._as_sets(case, actual, findings)

    def ally_against_stored(
        self, outputs: Sequence[Sequence[object]], failed: set[int]
    ) -> str | None:
        """The outside engine that, on each failed case, sides with us against the stored data."""
        model, cases = self.expectation.model, self.expectation.cases
        if not all(cases[index].stored for index in failed):
            return None
        study = second_opinion(self.expectation, data_sets(model))
        if isinstance(study, str):
            return None
        for index in failed:
            theirs = study.probes[index].outputs
            if not _passed(self.check(replace(cases[index], expected=theirs), outputs[index])):
                return None
            if _passed(self.check(cases[index], [theirs[name] for name in model.output_names])):
                return None
        return study.reference

    def _output(self, case: Case, name: str, actual: object) -> _Finding:
        expected = case.expected[name]
        if name in self.expectation.random_outputs:
            return _Finding(_alike(actual, expected), Rule.RANDOM)
        difference = compare(actual, expected, self.tolerance)
        if difference.problem and difference.rel_error and self._near_ties(case, name, actual):
            return _Finding(Difference(), Rule.NEAR_TIES)
        return _Finding(difference)

    def _near_ties(self, case: Case, name: str, actual: object) -> bool:
        model = self.expectation.model
        ranking = ranking_behind(model, name)
        # Where nothing was rounded before the ranking, ONNX says which index wins.
        if ranking is None or (self.exact_inputs and ranking.operand in case.feed):
            return False
        try:
            inside = intermediates(model, case.feed, [ranking.operand], self.expectation.threads)
        except Refused:
            return False
        ours, theirs, operand = map(np.asarray, (actual, case.expected[name], *inside.values()))
        return are_near_ties(ours, theirs, operand, ranking.axis, self.tolerance)

    def _as_sets(self, case: Case, actual: Actual, findings: Findings) -> Findings:
        """New findings for the outputs that list detections, if they failed row by row."""
        names = [
            name
            for name in detection_outputs(self.expectation.model)
            if isinstance(actual[name], np.ndarray) and isinstance(case.expected[name], np.ndarray)
        ]
        plain = {name: findings[name] for name in names}
        if _passed(plain) or any(finding.difference.non_finite for finding in plain.values()):
            return {}
        ours, theirs = ({n: np.asarray(side[n]) for n in names} for side in (actual, case.expected))
        matching = detections.match(ours, theirs, self.tolerance)
        if matching is None:
            return {}
        paired = {}
        for name, rows in matching.expected.items():
            difference = compare(matching.actual[name], rows, self.tolerance)
            if matching.problem:
                difference = replace(plain[name].difference, problem=matching.problem)
            paired[name] = _Finding(difference, Rule.DETECTIONS)
        return paired


def _alike(actual: object, expected: object) -> Difference:
    """All that can be asked of a random output, whose very size may be random."""
    if not isinstance(expected, np.ndarray):
        return compare(actual, actual if isinstance(actual, type(expected)) else expected, 0)
    tensor = np.asarray(actual)
    if (tensor.ndim, tensor.dtype) != (expected.ndim, expected.dtype):
        return compare(actual, expected, 0)
    if tensor.dtype.kind == "f" and np.isfinite(expected).all():
        return replace(compare(tensor, np.nan_to_num(tensor), 0), rel_error=None, max_error=None)
    return Difference()
