"""From the results of a base and a candidate, side by side, to findings like a report's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from reports.analysis import by_importance
from reports.findings import Change, Confidence, Notice, Run
from reports.kernels import Fate, KernelChange, kernel_changes
from reports.metrics import METRICS, Kind, Metric
from reports.paired import Speed, Timing
from reports.rows import PASSING, WORKING, Row, Series, causes_of

# One sample of a time says nothing. Host memory depends on what the kernel cache held.
_REPEATABLE = [
    metric
    for metric in METRICS.values()
    if not (metric.noise and metric.noise.timing) and metric.kind is not Kind.HOST_MEMORY
]


@dataclass(frozen=True)
class Pair:
    base: Row
    candidate: Row
    timing: Timing | None

    @property
    def series(self) -> Series:
        return Series.of(self.candidate)

    @property
    def code_changed(self) -> bool | None:
        hashes = self.base["code_hash"], self.candidate["code_hash"]
        return None if None in hashes else bool(hashes[0] != hashes[1])

    @property
    def kernels(self) -> tuple[KernelChange, ...]:
        """Unless the job's speed changed too, a kernel that is only slower or faster is noise."""
        changes = kernel_changes(self.base["kernel_times"], self.candidate["kernel_times"])
        if self.timing is not None and self.timing.low <= 1 <= self.timing.high:
            return tuple(each for each in changes if each.change not in (Fate.SLOWER, Fate.FASTER))
        return changes

    @property
    def no_verdict(self) -> Row | None:
        """The side that the farm lost, or a candidate that could not be judged as the base was."""
        for row in (self.candidate, self.base):
            if row["status"] == "infra" or row["category"] == "download":
                return row
        unjudged = self.candidate["status"] == "bad_reference" and self.base["status"] == "pass"
        return self.candidate if unjudged else None


@dataclass(frozen=True, kw_only=True)
class Check:
    base: Run
    candidate: Run
    pairs: Sequence[Pair]
    regressions: Sequence[Change]
    suspects: Sequence[Change]
    """Slowdowns that were not settled when the budget ended."""
    improvements: Sequence[Change]
    missing: Sequence[Notice]
    remarks: Sequence[str]

    @property
    def any_works(self) -> bool:
        sides = (row for pair in self.pairs for row in (pair.base, pair.candidate))
        return any(row["status"] in PASSING for row in sides)


def compare_pairs(
    pairs: Sequence[Pair], base: Run, candidate: Run, threshold: float, remarks: Sequence[str] = ()
) -> Check:
    pairs = sorted(pairs, key=lambda pair: pair.series)
    judged = (pair for pair in pairs if not pair.no_verdict)
    changes = [change for pair in judged for change in _changes(pair, base, candidate, threshold)]
    changes.sort(key=by_importance)
    return Check(
        base=base,
        candidate=candidate,
        pairs=pairs,
        regressions=[each for each in changes if each.worse and each.confirmed],
        suspects=[each for each in changes if each.worse and not each.confirmed],
        improvements=[each for each in changes if not each.worse],
        missing=[
            Notice(pair.series, str(row["status"]), row["message"] or "")
            for pair in pairs
            if (row := pair.no_verdict)
        ],
        remarks=remarks,
    )


def _changes(pair: Pair, base: Run, candidate: Run, threshold: float) -> Iterator[Change]:
    old, new = pair.base, pair.candidate
    change = partial(
        Change,
        series=pair.series,
        last_unchanged=base,
        first_changed=candidate,
        source=new["source"],
        code_changed=pair.code_changed,
    )
    failed, fails = (row["status"] not in WORKING for row in (old, new))
    if failed or fails:
        failure = new if fails else old
        signatures = tuple(sorted(cause.signature for cause in causes_of(failure)))
        told = partial(change, worse=fails, detail=failure["message"] or "", signatures=signatures)
        if failed != fails:
            yield told(kind=Kind.STATUS, before=str(old["status"]), after=str(new["status"]))
            return
        if old["status"] != new["status"] or (
            new["status"] != "inaccurate" and _causes(new).keys() - _causes(old).keys()
        ):
            before, after = ("; ".join(_causes(row).values()) for row in (old, new))
            yield told(kind=Kind.CAUSE, before=before, after=after)
            return

    for metric in _REPEATABLE:
        before_value, after_value = old[metric.column], new[metric.column]
        watched = metric.of_wrong_answers or not fails
        if watched and _differ(metric, before_value, after_value, new["precision"]):
            worse = metric.cost(after_value) > metric.cost(before_value)
            yield change(kind=metric.kind, worse=worse, before=before_value, after=after_value)

    if (timing := pair.timing) is None:
        return
    settled = timing.speed in (Speed.SLOWER, Speed.FASTER)
    if settled or (timing.speed is Speed.UNSETTLED and timing.ratio > threshold):
        yield change(
            kind=Kind.LATENCY,
            worse=timing.ratio > 1,
            before=timing.base_ms,
            after=timing.candidate_ms,
            confirmed=settled,
            confidence=Confidence.HIGH if settled else Confidence.LOW,
            detail=f"{timing.low - 1:+.1%} to {timing.high - 1:+.1%}, from {timing.turns:,} turns "
            f"in {timing.rounds} rounds",
            kernels=pair.kernels,
        )


def _causes(row: Row) -> dict[str, str]:
    return {cause.signature: cause.title for cause in causes_of(row)}


def _differ(metric: Metric, before: float | None, after: float | None, precision: str) -> bool:
    if before is None or after is None or abs(after - before) < metric.minor:
        return False
    offset = metric.negligible.get(precision, 0)
    low, high = sorted(metric.cost(value) + offset for value in (before, after))
    return high > low * metric.threshold
