"""Which kernels account for a change in a model's latency.

A kernel's name changes with its code, so kernels are matched by the ONNX nodes behind them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

Profile = Sequence[Mapping[str, Any]]
"""A row's `kernel_times`."""

_LEAST_RATIO = 1.1
"""A kernel that stays is listed if its time changes by this much."""

_LEAST_SHARE = 0.02
"""Of the largest entry's cost. Smaller entries are noise beside it."""

_MOST_KERNELS_OF_A_NODE = 4
"""A node that occurs more often, such as an unnamed `Relu`, is several nodes, and links none."""


class Fate(StrEnum):
    SLOWER = "slower"
    FASTER = "faster"
    APPEARED = "appeared"
    WENT = "went"
    REPLACED = "replaced"
    """The same nodes are divided among kernels in another way, as when a fusion is lost."""


@dataclass(frozen=True, kw_only=True)
class KernelChange:
    change: Fate
    nodes: tuple[str, ...]
    before: tuple[str, ...]
    """The kernels' names."""
    after: tuple[str, ...]
    before_ms: float
    after_ms: float

    @property
    def cost_ms(self) -> float:
        return self.after_ms - self.before_ms


def kernel_changes(before: Profile | None, after: Profile | None) -> tuple[KernelChange, ...]:
    """The largest first. Nothing can be said unless both sides have times."""
    if not before or not after:
        return ()
    changes = [_change(old, new) for old, new in _matched(before, after)]
    changes = [
        each
        for each in changes
        if each.change not in (Fate.SLOWER, Fate.FASTER)
        or max(each.before_ms, each.after_ms) > _LEAST_RATIO * min(each.before_ms, each.after_ms)
    ]
    least = _LEAST_SHARE * max((abs(each.cost_ms) for each in changes), default=0)
    kept = (each for each in changes if abs(each.cost_ms) >= least)
    return tuple(sorted(kept, key=lambda each: -abs(each.cost_ms)))


def _matched(before: Profile, after: Profile) -> Iterator[tuple[Profile, Profile]]:
    """Kernels with the same nodes are paired. The rest are grouped by the nodes that they share."""
    Sides = tuple[list[Mapping[str, Any]], list[Mapping[str, Any]]]
    by_nodes: dict[object, Sides] = defaultdict(lambda: ([], []))
    for side, profile in enumerate((before, after)):
        for kernel in profile:
            by_nodes[frozenset(kernel["nodes"]) or kernel["name"]][side].append(kernel)
    yield from (sides for sides in by_nodes.values() if all(sides))

    unpaired = [sides for sides in by_nodes.values() if not all(sides)]
    occurrences = Counter(node for old, new in unpaired for node in set((old or new)[0]["nodes"]))
    groups: list[tuple[set[str], Sides]] = []
    for old, new in unpaired:
        links = {n for n in (old or new)[0]["nodes"] if occurrences[n] <= _MOST_KERNELS_OF_A_NODE}
        for group in [group for group in groups if group[0] & links]:
            groups.remove(group)
            links, old, new = group[0] | links, group[1][0] + old, group[1][1] + new
        groups.append((links, (old, new)))
    yield from (sides for _, sides in groups)


def _change(old: Profile, new: Profile) -> KernelChange:
    before_ms, after_ms = (round(sum(kernel["ms"] for kernel in side), 6) for side in (old, new))
    if not (old and new):
        fate = Fate.APPEARED if new else Fate.WENT
    elif len(old) != len(new) or len({frozenset(kernel["nodes"]) for kernel in (*old, *new)}) > 1:
        fate = Fate.REPLACED
    else:
        fate = Fate.SLOWER if after_ms > before_ms else Fate.FASTER
    return KernelChange(
        change=fate,
        nodes=tuple(dict.fromkeys(node for kernel in (*new, *old) for node in kernel["nodes"])),
        before=tuple(kernel["name"] for kernel in old),
        after=tuple(kernel["name"] for kernel in new),
        before_ms=before_ms,
        after_ms=after_ms,
    )
