"""Puts a graph's work in order, so that the host waits for the device as seldom as it can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from compiler.hardware.architectures import Architecture
from compiler.ir import primitives as p
from compiler.ir.dims import Dim, Symbol
from compiler.ir.folding import dims_of
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.indexing import Order
from compiler.schedule.calls import KernelCall, call_of
from compiler.schedule.fusion import Group, fuse
from compiler.schedule.host_placement import place
from compiler.schedule.layouts import Layouts, assign_layouts
from compiler.schedule.merging import merge_neighbours


@dataclass(frozen=True)
class ControlFlow:
    """An `If` or a `Loop`, with the schedule of each of its regions."""

    node: Node
    regions: tuple[Schedule, ...]
    proceed: Dim = 1
    """A loop's condition for another iteration. It replaces the first result of the body."""


@dataclass(frozen=True)
class Phase:
    """Work in five parts, which run in this order. None needs anything from a later one."""

    arithmetic: tuple[Graph, ...]
    """Checks and shape arithmetic, for which the host needs nothing from the device."""
    reserves: tuple[Node, ...]
    """They find room for the inputs that the kernels update in place."""
    kernels: tuple[KernelCall, ...]
    fetching: tuple[Graph, ...]
    """Work on the host that needs the kernels' results. It waits once for all of them."""
    control_flow: tuple[ControlFlow, ...]


@dataclass(frozen=True)
class Schedule:
    params: tuple[Value, ...]
    phases: tuple[Phase, ...]
    results: tuple[Value, ...]
    orders: Mapping[Value, Order]
    edges: Mapping[Value, Value]
    """For a value that leaves the kernels, the stored value that has the same bytes."""

    def calls(self) -> Iterator[KernelCall]:
        """Every kernel call, those in regions included."""
        for phase in self.phases:
            yield from phase.kernels
            for step in phase.control_flow:
                for region in step.regions:
                    yield from region.calls()


def schedule_graph(graph: Graph, architecture: Architecture) -> Schedule:
    """The graph itself is left as it is."""
    placement = place(graph)
    hosted = placement.hosted
    layouts = assign_layouts(graph, placement, architecture)
    steps = {x for x in layouts.nodes if x in hosted or x.op.regions or isinstance(x.op, p.Reserve)}
    groups = fuse(layouts, steps, architecture.is_gpu)
    phases = []
    for nodes in _into_phases(layouts, hosted, groups):
        on_host = [hosted[node] for node in nodes if node in hosted]
        kernels = merge_neighbours([groups[x] for x in nodes if x in groups], layouts.orders)
        phases.append(
            Phase(
                tuple(each for each in on_host if not each.params),
                tuple(node for node in nodes if isinstance(node.op, p.Reserve)),
                tuple(call_of(group, layouts.orders, architecture) for group in kernels),
                tuple(each for each in on_host if each.params),
                tuple(_control_flow(node, architecture) for node in nodes if node.op.regions),
            )
        )
    return Schedule(graph.params, tuple(phases), graph.results, layouts.orders, layouts.edges)


def _into_phases(
    layouts: Layouts, hosted: Mapping[Node, Graph], groups: Mapping[Node, Group]
) -> list[list[Node]]:
    """Each step goes into the earliest phase in which its values and its sizes are known."""
    phases: defaultdict[int, list[Node]] = defaultdict(list)
    ready: dict[Value | Symbol, int] = {}

    def earliest(values: Iterable[Value], nodes: Iterable[Node]) -> int:
        # Until a step has had to wait, everything is ready in the first phase.
        if not ready:
            return 0
        needs: list[Value | Symbol] = [*values, *(s for node in nodes for s in node.symbols())]
        return max((ready.get(each, 0) for each in needs), default=0)

    for node in layouts.nodes:
        if group := groups.get(node):
            number, waits = earliest(group.reads, group.nodes), False
        elif node in hosted:
            fetched = [layouts.edges[value] for value in hosted[node].params]
            number, waits = earliest(fetched, hosted[node].nodes), bool(fetched)
        elif node.op.regions:
            number, waits = earliest([layouts.edges[value] for value in node.inputs], [node]), True
        elif isinstance(node.op, p.Reserve):
            number, waits = earliest(node.inputs, [node]), False
        else:
            continue
        phases[number].append(node)
        if number + waits:
            ready.update(dict.fromkeys((*node.outputs, *node.op.defines), number + waits))
    return [phases[number] for number in sorted(phases)]


def _control_flow(node: Node, architecture: Architecture) -> ControlFlow:
    if isinstance(node.op, p.Loop):
        body, proceed = _with_condition_read(node.op.body)
        return ControlFlow(node, (schedule_graph(body, architecture),), proceed)
    return ControlFlow(node, tuple(schedule_graph(each, architecture) for each in node.op.regions))


def _with_condition_read(body: Graph) -> tuple[Graph, Dim]:
    """A loop's body without its first result, and that result as a dimension."""
    condition, *results = body.results
    if known := dims_of(condition):
        return Graph(body.params, body.nodes, tuple(results)), known[0]
    proceed = Symbol("the loop's condition", 0, 1)
    read = Node.of(p.Read((proceed,)), [condition], [], None)
    return Graph(body.params, (*body.nodes, read), tuple(results)), proceed
