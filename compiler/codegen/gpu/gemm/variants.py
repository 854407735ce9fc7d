"""Picks a few configurations of a GEMM that together suit any number of rows."""

import dataclasses
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol, TypeVar

from compiler.codegen.family import Variant
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.schedule.spec import KernelSpec

_CLEAR_GAIN = 1.15


class RowPlan(NamedTuple):
    """For which numbers of rows the configurations are chosen."""

    rows: tuple[int, ...]
    reach: float
    """A configuration serves up to this many times the last of those at which it wins."""
    most_variants: int
    """A single row may have one more."""
    least_gain: float
    """What another variant must save: the sum of the logarithms of its speed-ups in the sample."""
    expects_one_row: bool = False
    """Whether a single row always has a kernel to itself, which `one_row` can then fuse."""


_ANY_ROWS = RowPlan(
    tuple(1 << n for n in range(4, 19)), reach=1.5, most_variants=3, least_gain=0.25
)


class Costed(Protocol):
    def cycles(self, problem: Problem, architecture: Architecture) -> float: ...

    def __hash__(self) -> int: ...


Config = TypeVar("Config", bound=Costed)


def variants_by_rows(
    spec: KernelSpec,
    configs: tuple[Config, ...],
    architecture: Architecture,
    plan: RowPlan = _ANY_ROWS,
) -> list[Variant[Config]]:
    """The cheapest configuration or, if the number of rows is open, one for each range of it."""
    gemm, problem = spec.graph.gemm, Problem.of(spec)

    def cheapest(case: Problem) -> Config:
        return min(configs, key=lambda config: config.cycles(case, architecture))

    if isinstance(gemm.m * gemm.batches, int):
        return [Variant(cheapest(problem))]
    if gemm.batch_shape and not isinstance(gemm.batches, int):
        rows = gemm.batches * gemm.m
        cases = [dataclasses.replace(problem, batches=max(n // problem.m, 1)) for n in plan.rows]
    else:
        rows, cases = gemm.m, [dataclasses.replace(problem, m=n) for n in plan.rows]

    def winners_among(some: tuple[Config, ...]) -> list[tuple[int, Config]]:
        return list(zip(plan.rows, _winners(tuple(cases), some, architecture, plan), strict=True))

    # Decoding multiplies one row. That is worth a kernel of its own, which is quick to build.
    is_always_more = any(dims.is_multiple(rows, n) for n in (2, 3, 5, 7))
    if not isinstance(gemm.node.op, p.MatMul) or gemm.batch_shape or is_always_more:
        return _by_range(winners_among(configs), rows, plan.reach)
    one_row = dataclasses.replace(problem, m=1)
    best = cheapest(one_row)
    if plan.expects_one_row:
        others = tuple(config for config in configs if config != best)
        return _by_range([(1, best), *winners_among(others)], rows, plan.reach)
    winners = winners_among(configs)
    _, usual = winners[0]
    if usual.cycles(one_row, architecture) > _CLEAR_GAIN * best.cycles(one_row, architecture):
        winners.insert(0, (1, best))
    return _by_range(winners, rows, plan.reach)


def _by_range(
    winners: Sequence[tuple[int, Config]], rows: Dim, reach: float
) -> list[Variant[Config]]:
    flags: dict[Config, Dim] = {}
    reached: Dim = 1
    followers = [*(config for _, config in winners[1:]), None]
    for (size, config), following in zip(winners, followers, strict=True):
        if following != config:
            beyond = 0 if following is None else dims.if_less(int(size * reach), rows)
            flags[config], reached = flags.get(config, 0) + reached - beyond, beyond
    return [Variant(config, flag) for config, flag in flags.items() if flag != 0]


@lru_cache
def _winners(
    cases: tuple[Problem, ...],
    configs: tuple[Config, ...],
    architecture: Architecture,
    plan: RowPlan,
) -> tuple[Config, ...]:
    """For each case, the quickest of the few configurations that are worth building."""
    # Every other case is enough to tell which are worth it, and costing them is slow.
    sample = cases[::2]
    costs = {config: [config.cycles(case, architecture) for case in sample] for config in configs}
    kept = _best_few(costs, plan)
    return tuple(min(kept, key=lambda c: c.cycles(case, architecture)) for case in cases)


def _best_few(costs: dict[Config, list[float]], plan: RowPlan) -> list[Config]:
    """Adds configurations one by one, while each makes the choice clearly better over all cases."""
    logs = {config: [math.log(each) for each in row] for config, row in costs.items()}
    kept = [min(logs, key=lambda config: sum(logs[config]))]
    least = logs[kept[0]]
    while len(kept) < plan.most_variants:
        totals = {config: sum(map(min, least, row)) for config, row in logs.items()}
        best = min(totals, key=totals.__getitem__)
        if sum(least) - totals[best] < plan.least_gain:
            break
        kept.append(best)
        least = list(map(min, least, logs[best]))
    return kept
