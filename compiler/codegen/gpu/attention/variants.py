"""Picks one or two configurations of an attention that together suit all of its open sizes."""

import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

from compiler.codegen.family import Variant
from compiler.codegen.gpu.attention.problem import Problem, Sizes
from compiler.hardware.architectures import Architecture
from compiler.ir.dims import Dim

_PROBES = (
    *((batch, 128, 128) for batch in (1, 32)),
    *((batch, 2048, 2048) for batch in (1, 8)),
    (1, 512, 512),
    (1, 1, 2048),
)
"""The values that stand for open numbers of batches, queries and keys."""

_CLEAR_GAIN = math.log(1.15)
"""What a second kernel must save, over all the probes together, to be worth building."""


class Costed(Protocol):
    def cycles(self, problem: Problem, sizes: Sizes, architecture: Architecture) -> float: ...

    def is_filled(self, batches: Dim, queries: Dim, keys: Dim, architecture: Architecture) -> Dim:
        """1 if the sizes are large enough for its tiles to keep the card busy, and otherwise 0."""


Config = TypeVar("Config", bound=Costed)


def variants_by_size(
    problem: Problem, configs: Sequence[Config], architecture: Architecture
) -> list[Variant[Config]]:
    """A general configuration and, if it pays, another for the sizes that fill the card."""
    probes = list(dict.fromkeys(problem.sizes(*each) for each in _PROBES))
    logs = {c: [math.log(c.cycles(problem, x, architecture)) for x in probes] for c in configs}
    only = min(configs, key=lambda config: sum(logs[config]))
    if not problem.symbols:
        return [Variant(only)]
    filled = {c: [c.is_filled(*sizes, architecture) for sizes in probes] for c in configs}

    def total(pair: tuple[Config, Config]) -> float:
        general, large = pair
        return sum(logs[large if flag else general][i] for i, flag in enumerate(filled[large]))

    general, large = min(((a, b) for a in configs for b in configs), key=total)
    if sum(logs[only]) - total((general, large)) < _CLEAR_GAIN:
        return [Variant(only)]
    is_large = large.is_filled(problem.batches, problem.queries, problem.keys, architecture)
    return [Variant(general, 1 - is_large), Variant(large, is_large)]
