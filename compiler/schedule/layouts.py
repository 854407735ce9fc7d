"""Chooses how values lie in memory. Types say nothing of it, so any choice is correct.

An order of axes follows the data forwards: convolutions write channels last, and the rest keep
what they are given. Where a user needs another order or type than its input has, a `Copy` goes
between them, and fusion usually makes it part of the kernel that computes the input.
"""

from dataclasses import dataclass, field

from compiler.hardware.architectures import CHUNK_BYTES, Architecture
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Symbol
from compiler.ir.folding import array_of
from compiler.ir.gemm import Gemm, Operand, cpu_k_step, is_tiled
from compiler.ir.graph import Graph, Node, Primitive, Types, Value
from compiler.ir.indexing import Order, reshape_groups
from compiler.ir.types import Array, DType
from compiler.schedule.addressing import Addressing, any_index, row_major, with_innermost
from compiler.schedule.host_placement import Placement


@dataclass(frozen=True)
class Copy(Primitive):
    """Its input, stored. Of a constant, it is the same weight laid out for one user."""

    def infer(self, inputs: Types) -> Types:
        return inputs


def weight_of(value: Value) -> Array | None:
    """The contents of a constant, or of a copy of one."""
    return array_of(value.inputs[0] if isinstance(value.op, Copy) else value)


@dataclass(frozen=True)
class Layouts(Addressing):
    """At first `stored` has the values that must be stored. Fusion then adds to them."""

    nodes: list[Node] = field(default_factory=list)
    """The graph's nodes, with copies added. A contraction that reads a copy is replaced by a new
    node with the same results, so that the graph itself does not change."""
    edges: dict[Value, Value] = field(default_factory=dict)
    """For a value that leaves the kernels, the stored value that has the same bytes."""


def assign_layouts(graph: Graph, placement: Placement, architecture: Architecture) -> Layouts:
    late = {s for node in graph.nodes for s in node.op.defines}
    assigner = _Assigner(architecture, late, set(graph.results))
    layouts = assigner.layouts
    for value in graph.params:
        layouts.orders[value] = row_major(value.rank)
        layouts.stored.add(value)
    for node in placement.nodes:
        if node in placement.hosted:
            assigner.add_step(node, placement.hosted[node].params)
        elif node.op.regions or isinstance(node.op, p.Reserve):
            assigner.add_step(node, node.inputs)
        else:
            assigner.add_device_node(node)
    for value in graph.results:
        assigner.expose(value)
    return layouts


_DEEPEST_VIEW = 16
"""Each view may nest a division in the index, so a longer chain is cut by storing one of them."""


class _Assigner:
    def __init__(self, architecture: Architecture, late: set[Symbol], results: set[Value]) -> None:
        """`late` are the symbols that have no value yet when the graph starts."""
        self.architecture = architecture
        self._late, self._results = late, results
        self.layouts = Layouts()
        self._copies: dict[tuple[Value, Order, DType], Value] = {}
        self._exposed: set[Value] = set()
        self._view_depth: dict[Value, int] = {}
        """For a view, how many views lie between it and a value that is stored or computed."""
        self._latest_gemm: dict[Value, int] = {}
        """For a value that could be part of a GEMM's epilogue, that GEMM's place in `nodes`."""

    def add_step(self, node: Node, inputs: tuple[Value, ...]) -> None:
        for value in inputs:
            self.expose(value)
        self.layouts.nodes.append(node)
        for value in node.outputs:
            self.layouts.orders[value] = row_major(value.rank)
            self.layouts.stored.add(value)

    def add_device_node(self, node: Node) -> None:
        if isinstance(node.op, p.Contraction):
            node = Node(node.op, self._laid_out_operands(node), node.outputs, node.origin)
            self._latest_gemm[node.outputs[0]] = len(self.layouts.nodes) + 1
        elif isinstance(node.op, p.Elementwise | p.Cast | p.Reshape | p.Transpose):
            whole = (x for x in node.inputs if x.size == node.outputs[0].size)
            places = (self._latest_gemm.get(x, 0) for x in whole)
            self._latest_gemm[node.outputs[0]] = max(places, default=0)
        self.layouts.nodes.append(node)
        self.layouts.orders[node.outputs[0]] = self._inherited(node)
        if isinstance(node.op, p.VIEWS):
            depth = self._view_depth.get(node.inputs[0], 0) + 1
            if depth < _DEEPEST_VIEW:
                self._view_depth[node.outputs[0]] = depth
            else:
                self.layouts.stored.add(node.outputs[0])

    def expose(self, value: Value) -> None:
        """Store `value` row-major and in its own type."""
        layouts, source = self.layouts, value
        if value in layouts.edges:
            return
        while isinstance(source.op, p.Reshape) and source not in layouts.stored:
            source = source.inputs[0]
        real = [axis for axis in layouts.orders[source] if source.shape[axis] != 1]
        # A buffer has one shape, so only a value that has none yet can take another's.
        free = source is value or (source not in layouts.stored and bool(source.inputs))
        # And only one that is known by the time the value is computed.
        known = self._late.isdisjoint(
            dims.symbols_of(*value.shape) - dims.symbols_of(*source.shape)
        )
        as_is = source.storage == source.dtype and real == sorted(real)
        if not (as_is and free and known) or source in self._exposed:
            source = self._copy(value, row_major(value.rank), value.dtype)
        self._exposed.add(source)
        layouts.stored.add(source)
        layouts.edges[value] = source

    def _copy(self, value: Value, order: Order, storage: DType) -> Value:
        if (value, order, storage) not in self._copies:
            node = Node.of(Copy(), [value], [value.type.stored_as(storage)], value.origin)
            copy = self._copies[value, order, storage] = node.outputs[0]
            self.layouts.nodes.append(node)
            self.layouts.orders[copy] = order
            self.layouts.stored.add(copy)
        return self._copies[value, order, storage]

    def _laid_out_operands(self, node: Node) -> tuple[Value, ...]:
        gemm, (x, w, *_) = Gemm(node), node.inputs
        on_gpu = self.architecture.is_gpu
        if not is_tiled(node.op, x, w):
            if isinstance(node.op, p.Conv) and isinstance(w.op, p.Constant):
                # A CPU would convert these few weights again for each pixel.
                w = self._copy(w, with_innermost(w.rank, 0), gemm.dtype if on_gpu else w.dtype)
            if isinstance(node.op, p.Conv) and not on_gpu:
                x = self._with_channels_in_order(x)
            return (x, w, *node.inputs[2:])
        if on_gpu:
            operands = gemm.operands()[:1] if gemm.block_weights else gemm.operands()
            tiled = [self._tileable(gemm, each) for each in operands]
            others = node.inputs[len(tiled) :]
            is_attention = isinstance(node.op, p.Attention)
            return (*tiled, *(map(self._along_keys, others) if is_attention else others))
        a, b = gemm.operands()
        # Code generation packs a constant B into the layout of its microkernel.
        is_packed = isinstance(w.op, p.Constant) and w.size != 0
        if not is_packed and gemm.block_weights is None:
            w = self._with_strides(gemm, b, is_a=False)
        return self._with_strides(gemm, a, is_a=True), w

    def _along_keys(self, bias: Value) -> Value:
        """A computed bias of attention's scores, laid out so that a warp reads it in whole lines.

        One that is broadcast is left alone, because a copy would be larger than it.
        """
        source = self.layouts.source(bias)
        if not isinstance(source.op, p.Elementwise) or source.size != bias.size or bias.rank < 2:
            return bias
        index = any_index(bias.shape)
        key, offset = index[-1], self.layouts.address(bias, index)[1]
        if not isinstance(key, Symbol) or key not in dims.symbols_of(offset - key):
            return bias
        return self._copy(bias, row_major(bias.rank), bias.storage)

    def _with_channels_in_order(self, x: Value) -> Value:
        """A window reads an element many times, so a copy costs less than gathering it."""
        index = any_index(x.shape)
        if not isinstance(channel := index[1], Symbol):
            return x
        if channel not in dims.symbols_of(self.layouts.address(x, index)[1] - channel):
            return x
        return self._copy(x, with_innermost(x.rank, 1), x.dtype)

    def _with_strides(self, gemm: Gemm, operand: Operand, is_a: bool) -> Value:
        """The operand as a CPU reads it. A is read in place, along K."""
        value, found = operand.value, self.layouts.strided(gemm, is_a)
        is_packed = cpu_k_step(gemm.dtype) > 1
        # Each tap of a window would convert an fp16 element again.
        is_read_once = dims.product(operand.k_shape[:-1]) == 1
        if found and not is_packed and not isinstance(found.source.op, p.Constant):
            in_order = not is_a or not found.k or found.k[-1][1] == 1
            if in_order and (is_read_once or found.source.storage == value.dtype):
                self.layouts.stored.add(found.source)
                return value
        order = with_innermost(value.rank, operand.k_axis) if is_a else row_major(value.rank)
        storage = gemm.dtype if is_packed else value.storage if is_read_once else value.dtype
        return self._copy(value, order, storage)

    def _tileable(self, gemm: Gemm, operand: Operand) -> Value:
        """The operand as a view of memory in which each chunk of K is contiguous."""
        source = self.layouts.source(operand.value)
        is_weight = isinstance(source.op, p.Constant)
        dtype = gemm.stored_type(operand)
        if source.storage == dtype and not is_weight and self._is_in_chunks(gemm, operand):
            self.layouts.stored.add(source)
            return operand.value
        order = with_innermost(operand.value.rank, operand.k_axis)
        return self._copy(operand.value, order, dtype)

    def _is_in_chunks(self, gemm: Gemm, operand: Operand) -> bool:
        value, chunk = operand.value, CHUNK_BYTES // gemm.dtype.itemsize
        batch, outer = Symbol.below("batch", gemm.batches), Symbol.below("row", operand.rows)
        step = Symbol.below("step", dims.product(operand.k_shape) // chunk)
        lane = Symbol.below("lane", chunk)
        index = operand.index_at(batch, outer, step * chunk + lane)
        start = self.layouts.address(value, index)[1] - lane
        fits = lane not in dims.symbols_of(start) and dims.is_multiple(start, chunk)
        mixed = any(
            step in (used := dims.symbols_of(*monomial)) and not used.isdisjoint((batch, outer))
            for monomial, _ in dims.terms_of(start)
        )
        # Attention's epilogue can put its heads side by side at no cost, and K is then dense.
        is_scattered = step in dims.symbols_of(start - step * chunk)
        is_worth_a_copy = is_scattered and _is_attention_result(self.layouts.source(value))
        return fits and not mixed and not is_worth_a_copy

    def _inherited(self, node: Node) -> Order:
        (value,), op, orders = node.outputs, node.op, self.layouts.orders
        match op:
            case p.Conv() | p.RoiAlign():
                return with_innermost(value.rank, 1)
            case p.Scatter():
                return (0, *(axis for axis in orders[node.inputs[2]] if axis))
            case p.Transpose():
                return tuple(op.order.index(axis) for axis in orders[node.inputs[0]])
            case p.Reshape():
                return _after_reshape(value, orders[node.inputs[0]])
            case p.Concat() if value in self._results and _is_parameter(node.inputs[0]):
                # A cache comes and goes row-major. In any other order it would be copied twice.
                return row_major(value.rank)
            case p.Elementwise() | p.Concat():
                return orders[
                    max((x for x in node.inputs if x.rank == value.rank), key=self._precedence)
                ]
            case p.Take() if node.inputs[1].rank == 1:
                return orders[node.inputs[0]]
            case p.Cast() | p.Bitcast() | p.Slice() | p.Pad() | p.Broadcast() | p.Reduce():
                return orders[node.inputs[0]]
            case p.WindowReduce() | p.UpdateSlice():
                return orders[node.inputs[0]]
        return row_major(value.rank)

    def _precedence(self, x: Value) -> tuple[int, int, bool]:
        """The operand with the highest precedence gives its order to the result.

        That is the one with the most axes. Among those it is the one that follows the latest GEMM,
        whose epilogue can then store whole vectors, and after that one that is not row-major.
        """
        is_own = self.layouts.orders[x] != row_major(x.rank)
        return sum(n != 1 for n in x.shape), self._latest_gemm.get(x, 0), is_own


def _is_parameter(value: Value) -> bool:
    while isinstance(value.op, p.Reshape):
        value = value.inputs[0]
    return value.node is None


def _is_attention_result(value: Value) -> bool:
    while isinstance(value.op, p.Cast | p.Elementwise | p.Reshape | p.Transpose):
        value = value.inputs[0]
    return isinstance(value.op, p.Attention)


def _after_reshape(value: Value, order: Order) -> Order:
    """Each run of new axes lies where the innermost of its old axes did."""
    place = dict.fromkeys(range(value.rank), -1)
    for old, new in reshape_groups(value.inputs[0].shape, value.shape):
        place.update(dict.fromkeys(new, max(map(order.index, old), default=-1)))
    real = sorted((axis for axis in place if value.shape[axis] != 1), key=place.__getitem__)
    return tuple(axis if value.shape[axis] == 1 else real.pop(0) for axis in place)
