"""From a schedule to its plan: each distinct kernel is rendered once, and bound for each call."""

from collections.abc import Sequence

from compiler.codegen.family import Chooser, by_cost
from compiler.codegen.memory_planner import share_slots
from compiler.codegen.rendered import (
    STATUS_REF,
    BufferRef,
    FaultSite,
    PackedWeight,
    TensorRef,
)
from compiler.codegen.renderer import RenderedGroup, Renderer
from compiler.codegen.selection import family_of
from compiler.hardware.architectures import Architecture
from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Node, Origin, Value
from compiler.ir.missed import MissedFastPaths
from compiler.plan import (
    STATUS,
    Block,
    Branch,
    Buffer,
    Host,
    HostLoop,
    Launch,
    LaunchSequence,
    Plan,
    Reservation,
    Step,
)
from compiler.schedule.calls import KernelCall
from compiler.schedule.layouts import weight_of
from compiler.schedule.phases import ControlFlow, Schedule


def lower(schedule: Schedule, architecture: Architecture, choose: Chooser = by_cost) -> Plan:
    faults: list[Origin | None] = []
    block = _Binder(schedule, Renderer(architecture, choose), faults).block()
    return Plan(block, tuple(faults))


def note_missed_fast_paths(
    schedule: Schedule, architecture: Architecture, missed: MissedFastPaths
) -> None:
    for call in schedule.calls():
        family = family_of(call.spec, architecture)
        if family.missed and (note := family.missed(call.spec, architecture)):
            missed.add(call.origin, *note)


class _Binder:
    """Gives the stored values of one graph their buffers, and writes its block of the plan."""

    def __init__(self, schedule: Schedule, renderer: Renderer, faults: list[Origin | None]) -> None:
        """`faults` is `Plan.faults`, to which all regions add."""
        self._schedule, self._renderer, self._faults = schedule, renderer, faults
        self._buffers = {
            source: Buffer(value.dtype, value.shape, weight_of(source))
            for value, source in schedule.edges.items()
        }

    def block(self) -> Block:
        schedule = self._schedule
        last_read = {
            value: number
            for number, phase in enumerate(schedule.phases)
            for call in phase.kernels
            for value in call.inputs
        }
        last_read |= dict.fromkeys(schedule.edges.values(), len(schedule.phases))
        steps: list[Step] = []
        for number, phase in enumerate(schedule.phases):
            if phase.arithmetic:
                steps.append(self._host(phase.arithmetic))
            if phase.reserves:
                steps.append(self._reservation(phase.reserves))
            if phase.kernels:
                outputs = (value for call in phase.kernels for value in call.outputs)
                needed_later = {value for value in outputs if last_read.get(value, number) > number}
                steps.append(self._sequence(phase.kernels, needed_later))
            if phase.fetching:
                steps.append(self._host(phase.fetching))
            steps.extend(map(self._control_flow, phase.control_flow))
        params = tuple(map(self._buffer, schedule.params))
        return Block(params, tuple(steps), tuple(map(self._edge, schedule.results)))

    def _buffer(self, value: Value) -> Buffer:
        if value not in self._buffers:
            order, contents = self._schedule.orders[value], weight_of(value)
            self._buffers[value] = Buffer(
                value.storage,
                tuple(value.shape[axis] for axis in order),
                None if contents is None else contents.transpose(order),
            )
        return self._buffers[value]

    def _edge(self, value: Value) -> Buffer:
        """The buffer of a value that leaves the kernels."""
        return self._buffer(self._schedule.edges[value])

    def _sequence(self, calls: Sequence[KernelCall], needed_later: set[Value]) -> LaunchSequence:
        new: dict[Buffer, None] = {}
        updated: set[Buffer] = set()
        for call in calls:
            for node, alias in call.spec.outputs:
                if alias is None:
                    new[self._buffer(call.values[node])] = None
                else:
                    self._buffers[call.values[node]] = self._buffer(call.values[alias])
                    updated.add(self._buffers[call.values[node]])
        groups = self._renderer.groups(calls, needed_later)
        launches = [launch for group in groups for launch in self._bind(group)]
        written = {buffer for launch in launches for buffer in launch.written}
        kept = {self._buffer(value) for value in needed_later}
        # An empty tensor has no kernel, but those that read it still need its address.
        unwritten = {buffer for launch in launches for buffer in launch.buffers} - written
        creates = tuple(buffer for buffer in new if buffer in kept or buffer in unwritten)
        slots = share_slots(launches, outside={STATUS, *creates, *updated.difference(new)})
        rendered = (launch for group in groups for launch in group.launches)
        limited = dict.fromkeys(size for launch in rendered for size in launch.limited)
        return LaunchSequence(tuple(launches), slots, creates, tuple(limited))

    def _bind(self, group: RenderedGroup) -> list[Launch]:
        calls, launches = group
        values = [value for call in calls for value in call.values]
        origins = tuple(dict.fromkeys(origin for call in calls for origin in call.origins))
        references = dict.fromkeys(each for launch in launches for each in launch.buffers)
        buffers = {reference: self._resolve(reference, values) for reference in references}
        return [
            Launch(
                launch.kernel,
                tuple(buffers[each] for each in launch.buffers),
                tuple(buffers[each] for each in launch.written),
                tuple(
                    self._fault(x, values) if isinstance(x, FaultSite) else x for x in launch.sizes
                ),
                launch.blocks,
                origins,
                launch.wide,
                tensor_maps=launch.tensor_maps,
            )
            for launch in launches
        ]

    def _resolve(self, reference: BufferRef, values: Sequence[Value]) -> Buffer:
        if isinstance(reference, TensorRef):
            return self._buffer(values[reference.node])
        if isinstance(reference, PackedWeight):
            contents = weight_of(values[reference.node])
            assert contents is not None
            packed = reference.pack(contents)
            return Buffer(reference.dtype, packed.shape, packed)
        return STATUS if reference is STATUS_REF else Buffer(reference.dtype, reference.shape)

    def _fault(self, site: FaultSite, values: Sequence[Value]) -> int:
        self._faults.append(values[site.node].origin)
        return len(self._faults)

    def _host(self, graphs: Sequence[Graph]) -> Host:
        params = tuple(dict.fromkeys(value for graph in graphs for value in graph.params))
        nodes = tuple(dict.fromkeys(node for graph in graphs for node in graph.nodes))
        results = tuple(value for graph in graphs for value in graph.results)
        inputs, outputs = tuple(map(self._edge, params)), tuple(map(self._buffer, results))
        return Host(Graph(params, nodes, results), inputs, outputs)

    def _reservation(self, nodes: Sequence[Node]) -> Reservation:
        return Reservation(
            tuple(node.op for node in nodes if isinstance(node.op, p.Reserve)),
            tuple(self._edge(node.inputs[0]) for node in nodes),
            tuple(self._buffer(node.outputs[0]) for node in nodes),
        )

    def _control_flow(self, step: ControlFlow) -> Branch | HostLoop:
        op = step.node.op
        inputs = tuple(map(self._edge, step.node.inputs))
        outputs = tuple(map(self._buffer, step.node.outputs))
        blocks = [_Binder(each, self._renderer, self._faults).block() for each in step.regions]
        if isinstance(op, p.If):
            return Branch(op.condition, blocks[0], blocks[1], inputs, outputs, op.fresh)
        assert isinstance(op, p.Loop)
        return HostLoop(
            op.trips, op.iteration, blocks[0], step.proceed, op.carried, inputs, outputs, op.fresh
        )
