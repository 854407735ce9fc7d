"""From a graph to its host program."""

from collections.abc import Sequence

from compiler.codegen.arena import plan_sequence
from compiler.codegen.context import Context
from compiler.codegen.kernels import generate
from compiler.hardware.architectures import Architecture
from compiler.ir import primitives as p
from compiler.ir.dims import Dim, Symbol
from compiler.ir.folding import dims_of
from compiler.ir.graph import Graph, Node, Origin
from compiler.plan import Block, Branch, Host, HostLoop, Plan, Step
from compiler.schedule.fusion import fuse
from compiler.schedule.host_placement import place
from compiler.schedule.layouts import assign_layouts
from compiler.schedule.phases import into_phases


def lower(graph: Graph, architecture: Architecture) -> Plan:
    """The graph is used up: its nodes are rewired to the copies that layouts add."""
    faults: list[Origin | None] = []
    return Plan(_block(graph, architecture, faults), tuple(faults))


def _block(graph: Graph, architecture: Architecture, faults: list[Origin | None]) -> Block:
    placement = place(graph)
    layouts = assign_layouts(graph, placement, architecture)
    groups = fuse(layouts, {n for n in layouts.nodes if n in placement.hosted or n.op.regions})
    context = Context(architecture, layouts, faults)
    phases = into_phases(layouts, placement.hosted, groups)
    read_in = {v: i for i, each in enumerate(phases) for group in each.groups for v in group.reads}
    leaving = set(layouts.edges.values())
    steps: list[Step] = []
    for i, phase in enumerate(phases):
        if phase.arithmetic:
            steps.append(_host(context, [placement.hosted[node] for node in phase.arithmetic]))
        if phase.groups:
            launches = [launch for group in phase.groups for launch in generate(context, group)]
            written = {buffer for launch in launches for buffer in launch.written}
            kept = [
                buffer
                for root in (group.root for group in phase.groups)
                # An empty tensor has no kernel, but those that read it still need its address.
                if (buffer := context.buffer(root)) not in written
                or root in leaving
                or read_in.get(root, i) > i
            ]
            steps.append(plan_sequence(launches, kept))
        if phase.fetching:
            steps.append(_host(context, [placement.hosted[node] for node in phase.fetching]))
        steps.extend(_region(context, node) for node in phase.regions)
    params = tuple(map(context.buffer, graph.params))
    return Block(params, tuple(steps), tuple(map(context.edge, graph.results)))


def _host(context: Context, graphs: Sequence[Graph]) -> Host:
    params = tuple(dict.fromkeys(value for graph in graphs for value in graph.params))
    nodes = tuple(dict.fromkeys(node for graph in graphs for node in graph.nodes))
    results = tuple(value for graph in graphs for value in graph.results)
    inputs, outputs = tuple(map(context.edge, params)), tuple(map(context.buffer, results))
    return Host(Graph(params, nodes, results), inputs, outputs)


def _region(context: Context, node: Node) -> Branch | HostLoop:
    op, architecture, faults = node.op, context.architecture, context.faults
    inputs, outputs = (
        tuple(map(context.edge, node.inputs)),
        tuple(map(context.buffer, node.outputs)),
    )
    if isinstance(op, p.If):
        then, otherwise = (_block(region, architecture, faults) for region in op.regions)
        return Branch(op.condition, then, otherwise, inputs, outputs, op.fresh)
    assert isinstance(op, p.Loop)
    body, proceed = _with_condition_read(op.body)
    block = _block(body, architecture, faults)
    return HostLoop(op.trips, op.iteration, block, proceed, op.carried, inputs, outputs, op.fresh)


def _with_condition_read(body: Graph) -> tuple[Graph, Dim]:
    """A loop's body without its first result, and that result as a dimension."""
    condition, *results = body.results
    if known := dims_of(condition):
        return Graph(body.params, body.nodes, tuple(results)), known[0]
    proceed = Symbol("the loop's condition", 0, 1)
    read = Node.of(p.Read((proceed,)), [condition], [], None)
    return Graph(body.params, (*body.nodes, read), tuple(results)), proceed
