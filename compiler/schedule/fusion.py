"""Groups nodes into kernels.

A kernel stores one value, its root. It computes whatever the root needs and is not stored, element
by element, as it goes. So fusing is only deciding which values to store.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.graph import Node, Value
from compiler.ir.primitives import Op
from compiler.ir.types import BYTES, F32, I32, I64, Shape, is_float
from compiler.schedule.layouts import Copy, Layouts, weight_of

MOST_NODES = 160
"""In one kernel. It bounds the recursion, the arguments and the time to compile."""
_MOST_REPEATS = 16
_DEEPEST_REPEAT = 12

POINTWISE = (p.Elementwise, p.Cast, p.Bitcast, Copy)
_SOURCES = (p.Constant, p.Sizes, p.Iota)
_MEMORYLESS = (*_SOURCES, *POINTWISE, *p.VIEWS)
_GATHERS = (p.Pad, p.Concat, p.UpdateSlice, p.Take, p.BlockDecode)
_READ_ONCE = (p.Reshape, p.Transpose, p.Slice, p.Pad, p.Concat, p.Scatter, p.Cumulative)
_ANCHORS = (p.Contraction, p.WindowReduce)
CHEAP_OPS = {Op.NEG, Op.ABS, Op.NOT, Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR}
CHEAP_OPS |= {Op.EQ, Op.LT, Op.LE, Op.SELECT, Op.FLOOR, Op.CEIL}


@dataclass(frozen=True)
class Rows:
    """The reductions of one kernel all run over these axes of a tensor of this shape."""

    shape: Shape
    axes: tuple[int, ...]


@dataclass(eq=False)
class Group:
    root: Value
    nodes: list[Node] = field(default_factory=list)
    """What it computes, last first."""
    reads: dict[Value, None] = field(default_factory=dict)
    """The stored values that it needs."""
    anchor: Node | None = None
    """The node that has a loop or a template of its own. The rest is its epilogue."""
    path: tuple[Value, ...] = ()
    """The reshapes and transposes from the anchor to the root."""
    rows: Rows | None = None
    """The rows whose reductions it may compute."""
    other_outputs: tuple[Value, ...] = ()
    """What it stores besides its root. See `merging`."""

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.root, *self.other_outputs

    @property
    def reduction(self) -> Node | None:
        """One of the reductions that it does compute. The kernel walks in its input's order."""
        return next((node for node in self.nodes[::-1] if isinstance(node.op, p.Reduce)), None)


@dataclass(frozen=True)
class _Access:
    """One way in which a kernel reaches a value."""

    group: Group
    route: tuple[Node, ...] = ()
    """The nodes on the way that change the index."""
    repeats: bool = False
    """Whether an element is wanted many times."""


def fuse(layouts: Layouts, steps: set[Node], on_gpu: bool) -> dict[Node, Group]:
    """The kernels, by the node of their root. Their roots are added to `layouts.stored`.

    `steps` are the nodes that run outside kernels.
    """
    return _Fuser(layouts, steps, on_gpu).run()


class _Fuser:
    def __init__(self, layouts: Layouts, steps: set[Node], on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.stored = layouts.stored
        self.nodes = [node for node in layouts.nodes if node not in steps]
        self.position = {node: i for i, node in enumerate(self.nodes)}
        self.computed = {value for node in self.nodes for value in node.outputs}
        self.users: dict[Value, list[Node]] = {}
        self.synthetic: set[Value] = set()
        """Computed from indices, sizes and scalars, without memory. On a CPU, also cheaply."""
        self.dequantised: set[Value] = set()
        """Computed from one tensor of bytes and from scalars. A GPU stores the bytes instead."""
        self.summary: dict[Value, Node] = {}
        """For a value that is a reduction or pointwise in one, that reduction."""
        self.normalised: dict[Value, Node] = {}
        """For a value that combines whole rows with their summary, the reduction."""
        self.groups: dict[Node, Group] = {}
        self.epilogues: dict[Node, Group] = {}
        self.accesses: dict[Value, dict[_Access, None]] = {}
        self.repeat_depth: dict[Value, int] = {}

    def run(self) -> dict[Node, Group]:
        for node in self.nodes:
            for x in node.inputs:
                self.users.setdefault(x, []).append(node)
        for node in self.nodes:
            self._survey(node)
        for node in reversed(self.nodes):
            if isinstance(node.op, _ANCHORS):
                self._grow_epilogue(node)
        for node in reversed(self.nodes):
            self._place(node)
        return self.groups

    def _survey(self, node: Node) -> None:
        (value,), op = node.outputs, node.op
        if isinstance(op, p.Constant):
            if value.size == 1:
                self.synthetic.add(value)
        elif isinstance(op, _MEMORYLESS) and self.synthetic.issuperset(node.inputs):
            if self.on_gpu or not _is_costly(node):
                self.synthetic.add(value)
        elif self.on_gpu and self._dequantises(node):
            self.dequantised.add(value)
        if isinstance(op, p.Reduce):
            self.summary[value] = node
        elif isinstance(op, POINTWISE):
            for x in node.inputs:
                if x in self.summary and x.shape == value.shape:
                    self.summary[value] = self.summary[x]
                elif x in self.summary and self.summary[x].inputs[0].shape == value.shape:
                    self.normalised[value] = self.summary[x]
                elif x in self.normalised and x.shape == value.shape and len(self.users[x]) == 1:
                    self.normalised[value] = self.normalised[x]

    def _dequantises(self, node: Node) -> bool:
        """Whether it is the cast, the subtraction or the scaling of a DequantizeLinear."""
        if isinstance(node.op, p.Cast):
            (x,) = node.inputs
            is_source = x.dtype in BYTES or (x in self.dequantised and x.dtype == I32)
            return is_source and x.size != 1 and node.op.dtype in (I32, F32)
        if not node.inputs or (x := node.inputs[0]) not in self.dequantised:
            return False
        step = p.Elementwise(Op.SUB if x.dtype == I32 else Op.MUL)
        return node.op == step and isinstance(x.op, p.Cast) and node.inputs[1].size == 1

    def _grow_epilogue(self, anchor: Node) -> None:
        """Follow the anchor's result, to the last value through which all of its uses pass."""
        newest = anchor.outputs[0]
        paths: dict[Value, tuple[Value, ...]] = {newest: ()}
        members, best = [anchor], 1
        waiting: list[int] = []
        while newest not in self.stored and len(members) < MOST_NODES // 2:
            for user in self.users.get(newest, ()):
                if self.position[user] not in waiting:
                    heapq.heappush(waiting, self.position[user])
            node = self.nodes[heapq.heappop(waiting)] if waiting else None
            if node is None or node in self.epilogues or (path := _extend(node, paths)) is None:
                break
            newest = node.outputs[0]
            paths[newest] = path
            members.append(node)
            is_worth_storing = not isinstance(node.op, p.VIEWS) and newest not in self.dequantised
            if not waiting and (newest in self.stored or is_worth_storing):
                best = len(members)
        root = members[best - 1].outputs[0]
        group = Group(root, anchor=anchor, path=paths[root])
        self.stored.add(root)
        self.epilogues.update(dict.fromkeys(members[:best], group))

    def _place(self, node: Node) -> None:
        (value,) = node.outputs
        accesses = list(self.accesses.pop(value, ()))
        if weight_of(value) is not None:
            for access in accesses:
                access.group.reads[value] = None
            return
        decided = value in self.stored or node in self.epilogues
        if not decided and not self._can_inline(node, accesses):
            self.stored.add(value)
        if value in self.stored:
            for access in accesses:
                access.group.reads[value] = None
            group = self.groups[node] = self.epilogues.get(node) or Group(value)
            accesses = [_Access(group)]
            self.repeat_depth.pop(value, None)
            if isinstance(node.op, p.Reduce):
                self._adopt(group, node)
            elif not isinstance(node.op, (*_MEMORYLESS, *_GATHERS)):
                group.anchor = group.anchor or node
        for group in dict.fromkeys(access.group for access in accesses):
            group.nodes.append(node)
        repeated = len(accesses) > 1 or any(access.repeats for access in accesses)
        depth = self.repeat_depth.get(value, 0) + (repeated and not isinstance(node.op, p.VIEWS))
        for operand, x in enumerate(node.inputs):
            self.repeat_depth[x] = max(self.repeat_depth.get(x, 0), depth)
            for access in accesses:
                if x in self.computed:
                    onward = _follow(access, node, operand, self.on_gpu)
                    self.accesses.setdefault(x, {})[onward] = None
                else:
                    access.group.reads[x] = None

    def _can_inline(self, node: Node, accesses: list[_Access]) -> bool:
        (value,), op = node.outputs, node.op
        if isinstance(op, _SOURCES) or p.block_weights_of(value):
            return True
        load = MOST_NODES - len(node.inputs) * 2
        if isinstance(op, p.VIEWS):
            return all(len(access.route) < MOST_NODES for access in accesses)
        if any(len(each.group.nodes) + len(each.group.reads) > load for each in accesses):
            return False
        # What depends on a row's summary joins a kernel over those rows, or is the root of one.
        if reduction := self.summary.get(value) or self.normalised.get(value):
            in_place = len(accesses) == 1 and not accesses[0].route
            if in_place and self._adopt(accesses[0].group, reduction):
                return True
            if value in self.normalised:
                return False
        if not isinstance(op, (*POINTWISE, *_GATHERS)):
            return False
        if (len(accesses) == 1 and not accesses[0].repeats) or _is_read_in_parts(node, accesses):
            return True
        return len(accesses) <= _MOST_REPEATS and self._is_cheap(node, accesses)

    def _is_cheap(self, node: Node, accesses: list[_Access]) -> bool:
        """Whether computing it again costs less than storing it."""
        (value,), op = node.outputs, node.op
        if value in self.dequantised:
            return True
        if value in self.synthetic:
            return self.repeat_depth.get(value, 0) < _DEEPEST_REPEAT * 4
        quantises = isinstance(op, p.Cast) and value.dtype in BYTES
        if quantises and is_float(node.inputs[0].dtype) and node.inputs[0] not in self.stored:
            # Something has to be stored, and a quantised value is a quarter of what it came from.
            return False
        if not self.on_gpu and _converts_wide_integers(node) and any(a.repeats for a in accesses):
            return False
        simple = isinstance(op, p.Cast) or (isinstance(op, p.Elementwise) and op.op in CHEAP_OPS)
        loaded = {x for x in node.inputs if x not in self.synthetic}
        whole = {x for x in loaded if x.shape == value.shape}
        if whole and not any(access.repeats for access in accesses):
            # A row's mean, or a bias, costs nothing beside the tensor that it is stretched over.
            loaded = whole
        in_loop = any(isinstance(n.op, _ANCHORS) for each in accesses for n in each.route)
        shallow = self.repeat_depth.get(value, 0) < _DEEPEST_REPEAT
        return simple and len(loaded) == 1 and shallow and not in_loop and value not in self.summary

    def _adopt(self, group: Group, reduction: Node) -> bool:
        """Make `group` a kernel over the rows of `reduction`, if it is or can be one."""
        assert isinstance(reduction.op, p.Reduce)
        rows = Rows(reduction.inputs[0].shape, reduction.op.axes)
        fits = group.root.shape in (rows.shape, reduction.outputs[0].shape)
        if group.anchor or not fits or group.rows not in (None, rows):
            return False
        group.rows = rows
        return True


def _is_costly(node: Node) -> bool:
    """Whether it applies a function such as the logarithm of relative positions' buckets, which a
    CPU should not compute again for each head and layer."""
    (value,), op = node.outputs, node.op
    if not isinstance(op, p.Elementwise) or value.size == 1:
        return False
    return is_float(value.dtype) and op.op not in CHEAP_OPS and op.op is not Op.DIV


def _converts_wide_integers(node: Node) -> bool:
    """Whether it casts int64 to floats. Without AVX-512, a loop that does so is not vectorised."""
    (value,), op = node.outputs, node.op
    if not isinstance(op, p.Cast) or value.size == 1:
        return False
    return node.inputs[0].dtype == I64 and is_float(value.dtype)


def _extend(node: Node, paths: dict[Value, tuple[Value, ...]]) -> tuple[Value, ...] | None:
    """The path to the node's result, if each of its elements follows from one of the anchor's."""
    (value,), inside = node.outputs, [x for x in node.inputs if x in paths]
    path = paths[inside[0]]
    if isinstance(node.op, p.Reshape | p.Transpose):
        return (*path, value)
    one_to_one = all(x.shape == value.shape and paths[x] == path for x in inside)
    return path if isinstance(node.op, POINTWISE) and one_to_one else None


def _follow(access: _Access, node: Node, operand: int, on_gpu: bool) -> _Access:
    """How the kernel reaches an operand of a node that it reaches by `access`."""
    (value,), x, op = node.outputs, node.inputs[operand], node.op
    if isinstance(op, POINTWISE):
        return _Access(access.group, access.route, access.repeats or x.shape != value.shape)
    if isinstance(op, p.Reduce):
        return _Access(access.group)
    if isinstance(op, p.WindowReduce):
        spans = zip(op.window.size, op.window.strides, strict=True)
        repeats = not all(dims.is_at_most(size, stride) for size, stride in spans)
    elif isinstance(op, p.Take):
        repeats = x.size != value.size if operand else not dims.is_at_most(value.size, x.size)
    elif isinstance(op, p.UpdateSlice):
        # A kernel that copies the data would compute the updates at every position.
        repeats = operand != (1 if isinstance(op, p.UpdateInPlace) else 0)
    elif operand and not on_gpu and _appends(node):
        # A CPU's loop has no branches, so it would compute the new tokens all along a cache.
        repeats = True
    elif _joins_twice(node):
        # The copies share one access. A chain of such joins would double the work at each link.
        repeats = any(map(_joins_twice, access.route))
    else:
        repeats = not isinstance(op, _READ_ONCE)
    return _Access(access.group, (*access.route, node), access.repeats or repeats)


def _is_read_in_parts(node: Node, accesses: list[_Access]) -> bool:
    """Whether it only joins slices, and one kernel slices it up again, as a GRU's gates do."""
    joins_slices = isinstance(node.op, p.Concat) and all(
        isinstance(x.op, p.Slice) for x in node.inputs
    )
    if not joins_slices or len(accesses) > _MOST_REPEATS or len({x.group for x in accesses}) > 1:
        return False
    return all(
        not access.repeats and any(isinstance(step.op, p.Slice) for step in access.route)
        for access in accesses
    )


def _appends(node: Node) -> bool:
    """Whether it is a Concat onto a tensor of open length."""
    return isinstance(node.op, p.Concat) and not isinstance(node.inputs[0].shape[node.op.axis], int)


def _joins_twice(node: Node) -> bool:
    return isinstance(node.op, p.Concat) and len(set(node.inputs)) < len(node.inputs)
