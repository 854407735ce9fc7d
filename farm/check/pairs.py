"""A job of `farm check`: a verdict on each side, and then rounds of timing."""

from dataclasses import replace
from functools import partial
from typing import Any

from farm.check.interleaving import time_round
from farm.diagnose.locating import located
from farm.jobs.endings import node_failure
from farm.jobs.job import Duplicate, PairedJob, PairedResult
from farm.jobs.profiles import fastest
from farm.jobs.runner import JobRunner
from farm.results import Result, Stage, Status, is_simulated
from reports.paired import FEWEST_ROUNDS, Speed, Timing, Turns

_ROUNDS_IN_BUDGET = 12
_MOST_ROUNDS = 24
"""The budget does not count compiling, which every round does again."""


def run_pair(runner: JobRunner, job: PairedJob) -> Result:
    jobs = [job.side(job.base), job.side(job.tree)]
    results = []
    for side in jobs:
        results.append(result := runner.run(side))
        if isinstance(result, Duplicate) or result.status is Status.INFRA:
            return result
    timing = None
    if _worth_timing(job, *results):
        try:
            timing, changes = _time(runner, job)
        except OSError as error:
            changes = [{}, node_failure(error)]
        results = [replace(each, **new) for each, new in zip(results, changes, strict=True)]
    base, candidate = results
    if base.status.ok:
        candidate = located(runner, replace(jobs[1], locate_s=job.locate_s), candidate)
    return PairedResult(**vars(candidate), base=base, timing=timing)


def _worth_timing(job: PairedJob, base: Result, candidate: Result) -> bool:
    both_pass = base.status is candidate.status is Status.PASS
    same_code = base.code_hash is not None and base.code_hash == candidate.code_hash
    return both_pass and not is_simulated(candidate.target) and (job.force_timing or not same_code)


def _time(runner: JobRunner, job: PairedJob) -> tuple[Timing | None, list[dict[str, Any]]]:
    """The timing, and each side's new fields. There is no timing if a side fails in a round."""
    sides = [runner.steps(job.side(tree)) for tree in (job.base, job.tree)]
    round_s, spent_s = job.budget_s / _ROUNDS_IN_BUDGET, 0.0
    rounds: list[Turns] = []
    profiles = []
    with runner.lease(job) as limits, runner.gpu(whole=True):
        limits = replace(
            limits, seconds=4 * limits.seconds + round_s, memory_bytes=2 * limits.memory_bytes
        )
        while True:
            work = partial(time_round, sides, round_s, len(rounds) % 2 == 1)
            fields = runner.watch(work, limits, Stage.RUN)
            if "turns" not in fields:
                failure = {"stage": Stage.RUN} | fields.get("failure", fields)
                failure.pop("seconds", None)
                return None, [failure, {}] if fields.get("failed_side") == 0 else [{}, failure]
            rounds.append(fields["turns"])
            profiles.append(fields["profiles"])
            spent_s += fields["seconds"]
            timing = Timing.of(rounds, job.threshold)
            over = spent_s > job.budget_s and len(rounds) >= FEWEST_ROUNDS
            if timing.speed is not Speed.UNSETTLED or over or len(rounds) == _MOST_ROUNDS:
                break
    times = timing.base_ms, timing.candidate_ms
    return timing, [
        {"latency_ms": ms, "kernel_times": fastest(each)}
        for ms, each in zip(times, zip(*profiles, strict=True), strict=True)
    ]
