"""Finds the elementwise kernels that can share one launch on a GPU.

A small kernel costs a GPU a microsecond or two however little it does. A decoder layer has several
in a row that do not need one another: the rotary embedding of Q, and the updates of both caches.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.graph import Value
from compiler.schedule.calls import KernelCall

CallGroup: TypeAlias = tuple[KernelCall, ...]
"""Calls of which none reads what another writes. If there are several, all are elementwise."""

_MOST_CALLS = 8
_MOST_NODES = 240
"""In one launch. These bound its arguments and the time to compile it."""
_MOST_ELEMENTS = 1 << 24
"""Beside a larger kernel a launch costs nothing, and it may need 64-bit indices."""


def group_independent_calls(calls: Sequence[KernelCall]) -> Iterator[CallGroup]:
    """All of the calls, in an order in which they can run.

    Only neighbours are grouped, so no tensor's lifetime grows past any other kind of kernel.
    """
    for may_share, run in itertools.groupby(calls, _may_share):
        if may_share:
            for level in _levels(run):
                yield from _within_limits(level)
        else:
            yield from ((call,) for call in run)


def _may_share(call: KernelCall) -> bool:
    """A call that overwrites a tensor must keep its order with that tensor's other readers."""
    spec, size = call.spec, call.spec.graph.stored.size
    has_readers = not all(isinstance(x.op, p.UpdateInPlace) for x in spec.graph.aliases)
    gains = size != 0 and not dims.is_less(_MOST_ELEMENTS, size)
    return spec.anchor is None and spec.reduced is None and not has_readers and gains


def _levels(calls: Iterator[KernelCall]) -> list[list[KernelCall]]:
    """Each call is in the level after the last one that computes an input of it."""
    levels: list[list[KernelCall]] = []
    ready_at: dict[Value, int] = {}
    for call in calls:
        level = max((ready_at.get(x, 0) for x in call.inputs), default=0)
        if level == len(levels):
            levels.append([])
        levels[level].append(call)
        ready_at.update(dict.fromkeys(call.outputs, level + 1))
    return levels


def _within_limits(calls: list[KernelCall]) -> Iterator[CallGroup]:
    group: CallGroup = ()
    for call in calls:
        nodes = sum(len(each.values) for each in (*group, call))
        if group and (len(group) == _MOST_CALLS or nodes > _MOST_NODES):
            yield group
            group = ()
        group += (call,)
    yield group
