"""Orders a graph's work so that the host waits for the device as seldom as it can."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from compiler.ir.dims import Symbol
from compiler.ir.graph import Graph, Node, Value
from compiler.schedule.fusion import Group
from compiler.schedule.layouts import Layouts


@dataclass
class Phase:
    """Work that needs nothing from a later part of itself. The parts run in this order."""

    arithmetic: list[Node] = field(default_factory=list)
    """Checks and shape arithmetic: host nodes that fetch nothing."""
    groups: list[Group] = field(default_factory=list)
    fetching: list[Node] = field(default_factory=list)
    """Host nodes that wait for the kernels, all at once."""
    regions: list[Node] = field(default_factory=list)


def into_phases(
    layouts: Layouts, hosted: dict[Node, Graph], groups: dict[Node, Group]
) -> list[Phase]:
    """Everything goes into the earliest phase in which its values and its sizes are known."""
    phases: list[Phase] = []
    ready: dict[Value | Symbol, int] = {}

    def earliest(values: Iterable[Value], nodes: Iterable[Node]) -> int:
        needs: list[Value | Symbol] = [*values, *(s for node in nodes for s in node.symbols())]
        number = max((ready.get(each, 0) for each in needs), default=0)
        phases.extend(Phase() for _ in range(number + 1 - len(phases)))
        return number

    for node in layouts.nodes:
        if group := groups.get(node):
            number = earliest(group.reads, group.nodes)
            phases[number].groups.append(group)
        elif node in hosted:
            fetched = [layouts.edges[value] for value in hosted[node].params]
            number = earliest(fetched, hosted[node].nodes)
            (phases[number].fetching if fetched else phases[number].arithmetic).append(node)
            number += bool(fetched)
        elif node.op.regions:
            number = earliest([layouts.edges[value] for value in node.inputs], [node])
            phases[number].regions.append(node)
            number += 1
        else:
            continue
        ready.update(dict.fromkeys((*node.outputs, *node.op.defines), number))
    return phases
