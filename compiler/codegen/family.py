"""A kernel family: three pure functions of a spec and an architecture."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.ir.dims import Dim
from compiler.schedule.spec import KernelSpec

Config = TypeVar("Config")


class Variant(NamedTuple, Generic[Config]):
    """A configuration to build. With open sizes a kernel may have several, of which one runs."""

    config: Config
    enabled: Dim = 1
    """1 for the sizes at which it is the one to launch, and 0 for the others."""


@dataclass(frozen=True)
class Family(Generic[Config]):
    name: str
    candidates: Callable[[KernelSpec, Architecture], Sequence[Config]]
    """The configurations that can compute the spec. Each is right for every size."""
    cost: Callable[[KernelSpec, Config, Architecture], float]
    """Ranks the candidates of one spec. The least is expected to be the quickest."""
    render: Callable[[KernelSpec, Config, Architecture], Sequence[RenderedLaunch]]
    variants: Callable[[KernelSpec, Architecture], Sequence[Variant[Config]]] | None = None
    """For a family whose best configuration depends on open sizes: the few that cover them all."""
    missed: Callable[[KernelSpec, Architecture], tuple[str, str] | None] | None = None
    """If the spec cannot use the family's quickest kernel: what it gets instead, and why."""

    def ranked(self, spec: KernelSpec, architecture: Architecture) -> list[Config]:
        """The candidates, the cheapest first."""
        candidates = self.candidates(spec, architecture)
        return sorted(candidates, key=lambda config: self.cost(spec, config, architecture))


def varied(config: Config, **fields: object) -> Config:
    """`dataclasses.replace`, remembered: the layers of a model try the same few hundred forms."""
    result: Config = _replace(config, **fields)
    return result


_replace: Callable[..., Any] = cache(dataclasses.replace)


def fixed_family(
    name: str, render: Callable[[KernelSpec, Architecture], Sequence[RenderedLaunch]]
) -> Family[None]:
    """A family that has nothing to choose."""
    return Family(
        name,
        candidates=lambda spec, architecture: [None],
        cost=lambda spec, config, architecture: 0,
        render=lambda spec, config, architecture: render(spec, architecture),
    )


Chooser: TypeAlias = Callable[[Family[Any], KernelSpec, Architecture], Sequence[Variant[Any]]]
"""Says which configurations of a kernel to build. A test or a benchmark may pass its own."""


def by_cost(
    family: Family[Config], spec: KernelSpec, architecture: Architecture
) -> Sequence[Variant[Config]]:
    """The default `Chooser`."""
    if family.variants:
        return family.variants(spec, architecture)
    return [Variant(family.ranked(spec, architecture)[0])]
