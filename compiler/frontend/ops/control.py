"""If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnx import ValueInfoProto

from compiler.errors import Category, Error
from compiler.frontend import packing
from compiler.frontend.containers import Item, Maybe, Packed, describe
from compiler.frontend.node import Inline, Node, invalid
from compiler.frontend.operands import read_one, scalar
from compiler.frontend.ports import declared_port
from compiler.frontend.registry import operator
from compiler.ir import dims, regions
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import Dim
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Value
from compiler.ir.types import BOOL, I64, replaced

_UNBOUNDED = 2**63 - 1
_MOST_TRIPS_APART = 8

_Body: TypeAlias = Callable[[Builder, Dim, list[Item]], Sequence[Item]]
"""As `regions.Body`, but the carried values may be sequences and optionals."""


@operator("If")
def conditional(b: Builder, node: Node) -> Inline:
    return Inline("then_branch" if node.decide(read_one(b, node.input(0))) else "else_branch")


class _RankChanged(Error):
    def __init__(self, before: Value, after: Value) -> None:
        super().__init__(
            Category.SHAPE, f"a carried value changes from {before.type} to {after.type}"
        )


class _Changed(Exception):
    """A carried value leaves the body in a form that it did not have on entering."""

    def __init__(self, forms: list[Item]) -> None:
        self.forms = forms


def repeat(b: Builder, trips: Dim, initial: Sequence[Item], body: _Body) -> list[Item]:
    """`regions.loop` on the tensors of `initial`, widened until the body keeps their form."""
    forms = [packing.packed(b, item) for item in initial]
    plain: list[bool] = []

    def flattened(inner: Builder, iteration: Dim, params: list[Value]) -> list[Value]:
        rest = iter(params)
        proceed, *results = body(inner, iteration, [packing.rebuild(inner, f, rest) for f in forms])
        state, stacked = results[: len(forms)], results[len(forms) :]
        plain[:] = [not isinstance(item, Maybe) for item in state]
        pairs = [packing.align(b, f, inner, x) for f, x in zip(forms, state, strict=True)]
        for before, after in pairs:
            if isinstance(before, Value) and isinstance(after, Value) and before.rank != after.rank:
                raise _RankChanged(before, after)
        if [_outline(form) for form in forms] != [_outline(form) for form, _ in pairs]:
            raise _Changed([form for form, _ in pairs])
        carried = [x for _, item in pairs for x in packing.tensors_of(inner, item)]
        return [_tensor(proceed), *carried, *map(_tensor, stacked)]

    while True:
        try:
            tensors = [x for form in forms for x in packing.tensors_of(b, form)]
            results = iter(regions.loop(b, trips, tensors, flattened))
            break
        except _Changed as changed:
            forms = changed.forms
    last = [packing.rebuild(b, form, results) for form in forms]
    return [
        *(packing.content_of(x) if p else x for x, p in zip(last, plain, strict=True)),
        *results,
    ]


def _outline(item: Item) -> object:
    if isinstance(item, Maybe):
        return [_outline(item.content)]
    return (
        item.ranks if isinstance(item, Packed) else item.rank if isinstance(item, Value) else None
    )


def _tensor(item: Item) -> Value:
    if not isinstance(item, Value):
        raise invalid(f"the body gives {describe(item)} where a tensor is needed")
    return item


def _call_body(
    node: Node, b: Builder, iteration: Dim, arguments: Sequence[Item], count: int
) -> list[Item]:
    results = node.call("body", b, arguments, iteration)
    if len(results) < count:
        raise invalid(f"the body has {len(results)} outputs, and needs at least {count}")
    return results


@operator("Loop")
def loop(b: Builder, node: Node) -> list[Item]:
    limit, start = node.optional(0), node.optional(1)
    initial = [node.item(index) for index in range(2, len(node.items))]
    trips = _UNBOUNDED if limit is None else read_one(b, limit)
    if start is not None:
        trips = trips * read_one(b, start)
    # Exporters declare the counter and the condition with one axis or with none.
    declared = [each.type.tensor_type.shape.dim for each in node.graph("body").input]
    shapes = [(1,) * min(len(shape), 1) for shape in (*declared, (), ())[:2]]

    def body(inner: Builder, iteration: Dim, state: list[Item]) -> list[Item]:
        counter, running = inner.full(shapes[0], iteration, I64), inner.full(shapes[1], 1, BOOL)
        arguments = [counter, running, *state]
        proceed, *results = _call_body(node, inner, iteration, arguments, 1 + len(state))
        proceed = scalar(inner, _tensor(proceed))
        if proceed.dtype != BOOL:
            raise invalid(f"the body's condition must be bool, not {proceed.dtype.name}")
        always = scalar_of(proceed) == 1 and not isinstance(iteration, int)
        if limit is None and always and dims.is_at_most(1, trips):
            raise Error(Category.INVALID_MODEL, "the loop never ends")
        return [proceed, *results]

    try:
        return _with_any_ranks(b, node, trips, initial, body, _MOST_TRIPS_APART)
    except Error as error:
        # A body need not make sense if it never runs, as when it walks an empty tensor.
        if error.category is not Category.SHAPE or not dims.is_at_most(trips, 0):
            raise
        stacked = node.graph("body").output[1 + len(initial) :]
        return [*initial, *(_empty_stack(b, each) for each in stacked)]


def _empty_stack(b: Builder, declared: ValueInfoProto) -> Value:
    port = declared_port(declared.name, declared.type)
    shape = [size if isinstance(size, int) else 0 for size in port.shape or ()]
    return packing.blank(b, port.dtype, (0, *shape))


def _with_any_ranks(
    b: Builder, node: Node, trips: Dim, initial: list[Item], body: _Body, apart: int
) -> list[Item]:
    """`repeat`, where carried values may change rank in the first `apart` iterations."""
    try:
        return repeat(b, trips, initial, body)
    except _RankChanged as error:
        if error.operator or not apart:
            raise
        return _with_first_trip_apart(b, node, trips, initial, body, apart)


def _with_first_trip_apart(
    b: Builder, node: Node, trips: Dim, initial: list[Item], body: _Body, apart: int
) -> list[Item]:
    """For a carried value that starts as a stand-in of another rank, such as a scalar zero."""
    runs = node.decide(dims.if_less(0, trips))
    proceed, *results = body(b if runs else b.region(), 0, initial)
    state, first = results[: len(initial)], list(map(_tensor, results[len(initial) :]))
    if not runs:
        return [*initial, *(packing.blank(b, x.dtype, (0,) * (x.rank + 1)) for x in first)]
    again = read_one(b, _tensor(proceed))
    # After a fork this node is imported again, and would read the condition into a new symbol.
    apart = apart - 1 if isinstance(again, int) else 0
    results = _with_any_ranks(
        b, node, (trips - 1) * again, state, lambda inner, i, x: body(inner, i + 1, x), apart
    )
    stacks = []
    for x, rest in zip(first, map(_tensor, results[len(state) :]), strict=True):
        stacks.append(b.concat([b.unsqueeze(x, 0), b.reshape(rest, (rest.shape[0], *x.shape))], 0))
    return [*results[: len(state)], *stacks]


def _reversed(b: Builder, x: Value) -> Value:
    return b.slice(x, 0, x.shape[0] - 1, x.shape[0], -1)


def _element(b: Builder, x: Value, index: Dim) -> Value:
    return b.reshape(b.slice(x, 0, index, 1), x.shape[1:])


def _per_operand(node: Node, name: str, count: int) -> tuple[int, ...]:
    values = node.integers(name, (0,) * count)
    if len(values) != count:
        raise invalid(f"{name} has {len(values)} entries, and needs {count}")
    return values


def _state_and_scanned(node: Node, inputs: list[Value]) -> tuple[list[Value], list[Value]]:
    count = node.integer("num_scan_inputs")
    if not 0 < count <= len(inputs):
        raise invalid(f"num_scan_inputs is {count}, with {len(inputs)} inputs")
    return inputs[:-count], inputs[-count:]


def _equally_long(b: Builder, values: Sequence[Value], axis: int = 0) -> list[Value]:
    length = values[0].shape[normal_axis(axis, values[0].rank)]
    message = "the scanned inputs differ in length"
    return [b.match(x, replaced(x.shape, axis, length), message) for x in values]


def _scan(
    b: Builder,
    node: Node,
    state: list[Value],
    scanned: list[Value],
    backwards: Sequence[int],
    earlier: Dim = 0,
) -> list[Value]:
    """Along axis 0, after `earlier` iterations. Returns the last state, then the stacks."""
    scanned = _equally_long(b, scanned)
    scanned = [_reversed(b, x) if flag else x for x, flag in zip(scanned, backwards, strict=True)]

    def body(inner: Builder, iteration: Dim, carried: list[Item]) -> list[Item]:
        elements = [_element(inner, x, iteration) for x in scanned]
        results = _call_body(node, inner, earlier + iteration, [*carried, *elements], len(state))
        return [inner.constant(True), *results]

    return list(map(_tensor, repeat(b, scanned[0].shape[0], state, body)))


@operator("Scan", since=9)
def scan(b: Builder, node: Node) -> list[Value]:
    state, scanned = _state_and_scanned(node, node.inputs())
    axes = _per_operand(node, "scan_input_axes", len(scanned))
    scanned = [b.move_axis(x, axis, 0) for x, axis in zip(scanned, axes, strict=True)]
    backwards = _per_operand(node, "scan_input_directions", len(scanned))
    results = _scan(b, node, state, scanned, backwards)
    stacks = results[len(state) :]
    axes = _per_operand(node, "scan_output_axes", len(stacks))
    backwards = _per_operand(node, "scan_output_directions", len(stacks))
    return results[: len(state)] + [
        b.move_axis(_reversed(b, x) if flag else x, 0, axis)
        for x, axis, flag in zip(stacks, axes, backwards, strict=True)
    ]


@operator("Scan", since=8)
def batched_scan(b: Builder, node: Node) -> list[Item]:
    """Every operand has a batch axis in front, and each batch entry has a length of its own."""
    lengths, inputs = node.optional(0), [node.input(i) for i in range(1, len(node.items))]
    state, scanned = _state_and_scanned(node, _equally_long(b, inputs))
    if any(x.rank < 2 for x in scanned):
        raise invalid("a scanned input needs a batch axis and a sequence axis")
    scanned = _equally_long(b, scanned, 1)
    backwards, longest = _per_operand(node, "directions", len(scanned)), scanned[0].shape[1]

    def entry(inner: Builder, index: Dim, _: list[Item]) -> list[Item]:
        length = longest
        if lengths is not None:
            given = _element(inner, inner.match(lengths, scanned[0].shape[:1]), index)
            length = dims.minimum(read_one(inner, given, 0, dims.MAX_SIZE), longest)
        rows = [inner.slice(_element(inner, x, index), 0, 0, length) for x in scanned]
        initial = [_element(inner, x, index) for x in state]
        results = _scan(inner, node, initial, rows, backwards, index * longest)
        padded = [
            inner.pad(x, (0,) * x.rank, replaced((0,) * x.rank, 0, longest - x.shape[0]))
            for x in results[len(state) :]
        ]
        return [inner.constant(True), *results[: len(state)], *padded]

    return repeat(b, scanned[0].shape[0], [], entry)
