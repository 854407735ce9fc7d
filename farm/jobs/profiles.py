"""Time by kernel."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from time import perf_counter

from farm.engines import Compiled, Feed
from farm.results import KernelTime

_MOST_PROFILES = 5
_PROFILING_S = 0.3


def profile(compiled: Compiled, feed: Feed) -> tuple[KernelTime, ...]:
    """Each kernel's time in one call: the least of the few calls that fit in a moment."""
    deadline = perf_counter() + _PROFILING_S
    profiles = [_by_kernel(compiled.kernel_times(feed))]
    while profiles[0] and len(profiles) < _MOST_PROFILES and perf_counter() < deadline:
        profiles.append(_by_kernel(compiled.kernel_times(feed)))
    return fastest(profiles)


def fastest(profiles: Iterable[Sequence[KernelTime]]) -> tuple[KernelTime, ...]:
    """Each kernel at its quickest. A busy machine only ever makes a kernel slower."""
    best: dict[object, KernelTime] = {}
    for kernels in profiles:
        for kernel in kernels:
            key = kernel.name, kernel.nodes
            best[key] = min(best.get(key, kernel), kernel, key=lambda each: each.ms)
    return tuple(best.values())


def _by_kernel(launches: Iterable[KernelTime]) -> list[KernelTime]:
    """A loop launches one kernel many times for the same nodes. Those launches are summed."""
    totals: dict[object, KernelTime] = {}
    for launch in launches:
        key = launch.name, launch.nodes
        total = totals.get(key) or replace(launch, ms=0, launches=0)
        totals[key] = replace(total, ms=total.ms + launch.ms, launches=total.launches + 1)
    return [replace(total, ms=float(f"{total.ms:.4g}")) for total in totals.values()]
