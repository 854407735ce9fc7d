"""Kernels in which elements depend on one another: scatters and running sums."""

from collections.abc import Iterator
from contextlib import contextmanager

from compiler.codegen import scalars
from compiler.codegen.accumulators import Accumulator
from compiler.codegen.body import Body, Scope, Term
from compiler.codegen.context import Context
from compiler.codegen.elements import Elements
from compiler.codegen.memory import store
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.primitives import Op
from compiler.ir.types import F32, I32, DType
from compiler.plan import Launch
from compiler.schedule.fusion import Group
from compiler.schedule.indexing import unflatten

_THREADS = 128
_TASK_UNITS = 1 << 12


class _Flat:
    """A kernel with a thread, or an iteration, for each of `units`."""

    def __init__(self, context: Context, group: Group, units: Dim, serial: bool = False) -> None:
        self.function = context.function(group)
        self.body = Body(self.function)
        self.elements = Elements(context, group, self.body)
        self._units = units
        self._each = (
            _THREADS if self.body.gpu else dims.maximum(units, 1) if serial else _TASK_UNITS
        )

    @contextmanager
    def unit(self) -> Iterator[tuple[Scope, Dim]]:
        count, each = self.body.index(self._units).text, self.body.index(self._each).text
        header = f"for (ix unit = first * {each}; unit < end * {each} && unit < {count}; unit++)"
        if self.body.gpu:
            self.body.top.items.append(f"ix unit = block_index() * {each} + thread_index();")
            header = f"if (unit < {count})"
        with self.body.block(self.body.top, header) as scope:
            self.elements.scope = scope
            yield scope, self.body.variable(Term("unit", "ix", scope), self._units)

    def launch(self, kind: str) -> Launch:
        blocks, threads = dims.ceil_div(self._units, self._each), _THREADS if self.body.gpu else 1
        return self.function.launch(kind, self.body.text(), blocks, threads=threads)


def generate_scatter(context: Context, group: Group) -> list[Launch]:
    """Copy the data, then put the updates in: atomically on a GPU, in order on a CPU."""
    root = group.root
    assert isinstance(root.op, p.Scatter)
    data, indices, updates = root.inputs
    buffer = context.buffer(root)

    copy = _Flat(context, group, root.size)
    with copy.unit() as (scope, unit):
        element = copy.elements.at(data, unflatten(unit, root.shape))
        store(copy.body, scope, buffer, unit, element)

    put = _Flat(context, group, updates.size, serial=True)
    with put.unit() as (scope, unit):
        index = unflatten(unit, updates.shape)
        at = put.elements.position(root, indices, index[:1], 0, True)
        place = put.body.index(context.offset(root, (at, *index[1:])))
        target = f"{put.function.buffer(buffer, written=True)}[{{0}}]"
        statement = _update(root.op.op, buffer.dtype, target, put.body.gpu)
        exists = put.body.index(root.shape[0])
        update = put.elements.at(updates, index)
        put.body.write(f"if ({{2}} > 0) {statement};", place, update, exists, scope=scope)
    return [copy.launch("scatter"), put.launch("scatter")]


def _update(op: Op | None, dtype: DType, target: str, gpu: bool) -> str:
    if op is None:
        return f"{target} = {scalars.encode(dtype).format('{1}')}"
    if gpu and op is Op.ADD and dtype in (F32, I32):
        return f"atomic_add(&{target}, {{1}})"
    old = scalars.decode(dtype).format("old" if gpu else target)
    new = scalars.encode(dtype).format(f"({scalars.operation(op, dtype).format(old, '{1}')})")
    if not gpu:
        return f"{target} = {new}"
    stored = scalars.stored_as(dtype)
    return f"atomic_change(&{target}, [&]({stored} old) -> {stored} {{{{ return {new}; }}}})"


def generate_cumulative(context: Context, group: Group) -> list[Launch]:
    root = group.root
    assert isinstance(root.op, p.Cumulative)
    rows = _Flat(context, group, dims.product(root.shape[:-1]))
    with rows.unit() as (scope, unit):
        total = Accumulator(rows.body, scope, root.op.op, root.dtype)
        with rows.body.loop(scope, root.shape[-1]) as (inner, at):
            index = (*unflatten(unit, root.shape[:-1]), at)
            total.add(inner, rows.elements.at(root.inputs[0], index))
            store(
                rows.body,
                inner,
                context.buffer(root),
                context.offset(root, index),
                total.so_far(inner),
            )
    return [rows.launch("scan")]
