"""Times each layer in the configurations that the cost model likes best, and checks the results."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import compiler
from compiler.codegen.family import Family, Variant, by_cost
from compiler.hardware.architectures import Architecture
from compiler.pipeline import compile_with
from compiler.schedule.spec import KernelSpec
from farm.doctor import selftest
from farm.doctor.findings import Finding, State, examine_and_collect
from farm.doctor.layers import LAYERS, Layer, Workload
from farm.jobs.watch import Report
from farm.results import is_simulated
from model_zoo import Array

_CANDIDATES = 6
_REPEATS = 10
_SECONDS = 600.0


@dataclass(frozen=True)
class Timing:
    """One candidate of one layer."""

    configurations: dict[str, float]
    """Those of its main kernels, each with the cost model's estimate in cycles."""
    problem: str | None
    """What is wrong with its result."""
    call_ms: float
    launches_ms: dict[str, float]
    """By the kernel's name, for all of its launches in a call."""
    tflops: float
    """From the time of all the launches, or from that of the call if it is less."""
    kernels: tuple[compiler.KernelInfo, ...]


def benchmarks(target: compiler.TargetInfo) -> Iterator[tuple[Finding, Sequence[Timing]]]:
    """The first timing of each layer is of the cost model's choice."""
    for layer in LAYERS:
        measure = partial(_measure, layer, target.name, is_simulated(target.name))
        finding, fields = examine_and_collect(f"{layer.name} {layer.precision}", measure, _SECONDS)
        if unfinished := fields.get("unfinished"):
            finding = replace(finding, detail=f"{finding.detail}, with {', '.join(unfinished)}")
        yield finding, fields.get("timings", ())


def _measure(layer: Layer, target: str, simulated: bool, report: Report) -> tuple[State, str]:
    """A simulator's times mean nothing, so it runs only one candidate of the small form."""
    workload = layer.workload(small=simulated)
    timings: list[Timing] = []
    try:
        expected = compiler.compile(workload.case.model, "ref").run(workload.case.feed)
        for rank in range(1 if simulated else _CANDIDATES):
            choose = _ByRank(rank, report)
            model, options = workload.case.model, compiler.Options(cache=False)
            program = compile_with(choose, model, target, layer.precision, None, options)
            if timings and choose.configurations == timings[-1].configurations:
                break
            repeats = 1 if simulated else _REPEATS
            timings.append(_time(program, workload, expected, choose.configurations, repeats))
            report(timings=timings, unfinished=None)
    except compiler.Error as error:
        return State.PROBLEM, str(error)
    report(unfinished=None)
    if wrong := next((each for each in timings if each.problem), None):
        return State.PROBLEM, f"{wrong.problem}, with {', '.join(wrong.configurations)}"
    if simulated:
        return State.OK, "the small form is right (simulated, so its time means nothing)"
    best = max(each.tflops for each in timings)
    return State.OK, (
        f"{timings[0].call_ms:.3f} ms, {timings[0].tflops:.4g} TFLOP/s; "
        f"the best of {len(timings)} candidates has {best:.4g}"
    )


class _ByRank:
    """A `Chooser` that gives each main kernel its configuration of that rank, or its last.

    It reports each choice at once, so that it is known if the toolchain or the card then crashes.
    """

    def __init__(self, rank: int, report: Report) -> None:
        self._rank, self._report = rank, report
        self.configurations: dict[str, float] = {}

    def __call__(
        self, family: Family[Any], spec: KernelSpec, architecture: Architecture
    ) -> Sequence[Variant[Any]]:
        if spec.anchor is None:
            return by_cost(family, spec, architecture)
        config = family.ranked(spec, architecture)[: self._rank + 1][-1]
        self.configurations[repr(config)] = family.cost(spec, config, architecture)
        self._report(unfinished=list(self.configurations))
        return [Variant(config)]


def _time(
    program: compiler.Program,
    workload: Workload,
    expected: Sequence[Array],
    configurations: dict[str, float],
    repeats: int,
) -> Timing:
    feed = workload.case.feed
    call_ms = statistics.median(program.benchmark(feed, repeats))
    # This run comes after the timed ones, so that it replays the same graph.
    problem, _ = selftest.differences(program, program.run(feed), expected)
    launches_ms: dict[str, float] = {}
    for launch in program.profile(feed):
        launches_ms[launch.name] = launches_ms.get(launch.name, 0) + launch.ms
    tflops = 2 * workload.products / min(sum(launches_ms.values()), call_ms) / 1e9
    return Timing(configurations, problem, call_ms, launches_ms, tflops, program.kernels)
