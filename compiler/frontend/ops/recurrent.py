"""RNN, GRU and LSTM.

One matrix product projects the inputs of all steps. The loop then holds only what depends on the
state, for both directions at once, and reads nothing back to the host. States are
[direction, batch, hidden]. Inside the loop their last axis is padded to a multiple of 16 bytes,
so that each step can write its output straight into the stack of all steps' outputs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import clip, of_rank, softplus_of
from compiler.frontend.node import Node, invalid, unsupported
from compiler.frontend.operands import widen
from compiler.frontend.ops.quantization import dequantized, rounded_to_uint8
from compiler.frontend.registry import operator
from compiler.ir import primitives as p
from compiler.ir import regions
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import I64, Shape

_Cell: TypeAlias = Callable[[Builder, Value, list[Value]], list[Value]]
"""From one step's projected input and the states to the next states, the output first."""

_FLOATS_IN_16_BYTES = 4

# "foward" is how the first version of GRU spells its default.
_BACKWARDS = {
    "forward": (False,),
    "foward": (False,),
    "reverse": (True,),
    "bidirectional": (False, True),
}

_PARAMETERS: dict[str, tuple[float, ...]] = {
    "relu": (),
    "tanh": (),
    "sigmoid": (),
    "softsign": (),
    "softplus": (),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "elu": (1.0,),
    "affine": (1.0, 0.0),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
}
"""The defaults of the alpha and beta that each activation takes."""


@dataclass(frozen=True)
class _Activation:
    name: str
    alpha: float = 0.0
    beta: float = 0.0

    def __call__(self, b: Builder, x: Value) -> Value:
        match self.name:
            case "relu":
                return b.maximum(x, 0)
            case "softsign":
                return b.div(x, b.add(b.apply(Op.ABS, x), 1))
            case "softplus":
                return softplus_of(b, x)
            case "leakyrelu":
                return b.where(b.less(x, 0), b.mul(x, self.alpha), x)
            case "thresholdedrelu":
                return b.where(b.less(self.alpha, x), x, 0)
            case "elu":
                return b.where(b.less(x, 0), b.mul(b.apply(Op.EXPM1, x), self.alpha), x)
            case "affine":
                return b.add(b.mul(x, self.alpha), self.beta)
            case "scaledtanh":
                return b.mul(b.apply(Op.TANH, b.mul(x, self.beta)), self.alpha)
            case "hardsigmoid":
                return clip(b, b.add(b.mul(x, self.alpha), self.beta), 0, 1)
        return b.apply(Op(self.name), x)


@dataclass(frozen=True)
class _Layer:
    """A node's operands, in one layout."""

    backwards: tuple[bool, ...]
    hidden: Dim
    x: Value
    """[step, batch, input]"""
    w: Value
    """[direction, input, gate and hidden]"""
    r: Value
    """[direction, hidden, gate and hidden]"""
    input_bias: Value
    """[direction, 1, gate and hidden], as is the state's."""
    state_bias: Value
    activations: list[list[_Activation]]
    """For each role in the cell, the function of each direction."""
    limit: float | None

    @property
    def state_shape(self) -> Shape:
        return len(self.backwards), self.x.shape[1], self.hidden

    def gates(self, b: Builder, x: Value) -> list[Value]:
        count = x.shape[-1] // self.hidden
        assert isinstance(count, int)
        starts = (gate * self.hidden for gate in range(count))
        return [self.padded(b, b.slice(x, -1, start, self.hidden)) for start in starts]

    def padded(self, b: Builder, x: Value) -> Value:
        extra = -self.hidden % _FLOATS_IN_16_BYTES if isinstance(self.hidden, int) else 0
        return b.pad(x, [0] * x.rank, [*[0] * (x.rank - 1), extra])

    def unpadded(self, b: Builder, x: Value) -> Value:
        return b.slice(x, -1, 0, self.hidden)

    def activate(self, b: Builder, role: int, x: Value, limited: bool = True) -> Value:
        if limited and self.limit is not None:
            x = clip(b, x, -self.limit, self.limit)
        functions = self.activations[role]
        if len(set(functions)) == 1:
            return functions[0](b, x)
        return b.concat([f(b, b.slice(x, 0, i, 1)) for i, f in enumerate(functions)], 0)


@operator("RNN")
def rnn(b: Builder, node: Node) -> list[Value]:
    layer = _layer(b, node, *_weights(b, node), 1, ["tanh"])

    def cell(b: Builder, x: Value, states: list[Value]) -> list[Value]:
        total = b.add(b.matmul(layer.unpadded(b, states[0]), layer.r), x)
        return [layer.activate(b, 0, layer.padded(b, total))]

    return _run(b, node, layer, b.add(layer.input_bias, layer.state_bias), 1, cell)


@operator("GRU")
def gru(b: Builder, node: Node) -> list[Value]:
    layer = _layer(b, node, *_weights(b, node), 3, ["sigmoid", "tanh"])
    hidden, resets_product = layer.hidden, node.flag("linear_before_reset")
    gate_weights = b.slice(layer.r, 2, 0, 2 * hidden)
    new_weights = b.slice(layer.r, 2, 2 * hidden, hidden)

    def cell(b: Builder, x: Value, states: list[Value]) -> list[Value]:
        (h,) = states
        from_input, state = layer.gates(b, x), layer.unpadded(b, h)
        if resets_product:
            from_state = layer.gates(b, b.add(b.matmul(state, layer.r), layer.state_bias))
        else:
            from_state = layer.gates(b, b.matmul(state, gate_weights))
        update, reset = (layer.activate(b, 0, b.add(from_input[i], from_state[i])) for i in (0, 1))
        if resets_product:
            recalled = b.mul(reset, from_state[2])
        else:
            recalled = layer.padded(b, b.matmul(layer.unpadded(b, b.mul(reset, h)), new_weights))
        new = layer.activate(b, 1, b.add(recalled, from_input[2]))
        return [b.add(b.mul(b.sub(1, update), new), b.mul(update, h))]

    bias = layer.input_bias if resets_product else b.add(layer.input_bias, layer.state_bias)
    return _run(b, node, layer, bias, 1, cell)


@operator("LSTM")
def lstm(b: Builder, node: Node) -> list[Value]:
    return _lstm(b, node, *_weights(b, node), lambda b, h: h)


@contrib(
    """DynamicQuantizeLSTM(X: F; W, R: Q; B?: F; sequence_lens?: int32; initial_h?, initial_c?, P?,
    W_scale: F; W_zero_point: Q; R_scale: F; R_zero_point: Q) -> Y?, Y_h?, Y_c?""",
    hidden_size=int | None,
    direction="forward",
    activations=list[str],
    activation_alpha=list[float],
    activation_beta=list[float],
    clip=float | None,
    input_forget=0,
)
def dynamic_quantize_lstm(b: Builder, node: Node) -> list[Value]:
    """The input, and the state at each step, are rounded as DynamicQuantizeLinear would."""

    def weight(index: int, first: int) -> Value:
        scale, zero = (node.input(i) for i in (first, first + 1))
        scale, zero = (b.unsqueeze(x, *range(1, 4 - x.rank)) for x in (scale, zero))
        return dequantized(b, of_rank(node.input(index), 3, "a weight"), scale, zero)

    x = rounded_to_uint8(b, of_rank(node.input(0), 3, "the input"), [0, 1, 2])
    return _lstm(
        b, node, x, weight(1, 8), weight(2, 10), lambda b, h: rounded_to_uint8(b, h, [1, 2])
    )


def _lstm(
    b: Builder, node: Node, x: Value, w: Value, r: Value, rounded: Callable[[Builder, Value], Value]
) -> list[Value]:
    layer = _layer(b, node, x, w, r, 4, ["sigmoid", "tanh", "tanh"])
    peepholes = []
    if (given := node.optional(7)) is not None:
        shape = (len(layer.backwards), 3 * layer.hidden)
        peepholes = layer.gates(b, b.unsqueeze(b.match(widen(b, given), shape, "P is wrong"), 1))

    def cell(b: Builder, x: Value, states: list[Value]) -> list[Value]:
        h, c = states
        gates = layer.gates(b, b.add(b.matmul(rounded(b, layer.unpadded(b, h)), layer.r), x))

        def gate(index: int, c: Value) -> Value:
            total = b.add(gates[index], b.mul(peepholes[index], c)) if peepholes else gates[index]
            return layer.activate(b, 0, total)

        admit = gate(0, c)
        keep = b.sub(1, admit) if node.flag("input_forget") else gate(2, c)
        c = b.add(b.mul(keep, c), b.mul(admit, layer.activate(b, 1, gates[3])))
        return [b.mul(gate(1, c), layer.activate(b, 2, c, limited=False)), c]

    return _run(b, node, layer, b.add(layer.input_bias, layer.state_bias), 2, cell)


def _weights(b: Builder, node: Node) -> tuple[Value, Value, Value]:
    x, w, r = (of_rank(widen(b, node.input(i)), 3, name) for i, name in enumerate("XWR"))
    return x, b.transpose(w, (0, 2, 1)), b.transpose(r, (0, 2, 1))


def _layer(
    b: Builder, node: Node, x: Value, w: Value, r: Value, gates: int, functions: list[str]
) -> _Layer:
    backwards = node.choice("direction", _BACKWARDS, "forward")
    hidden = node.integer("hidden_size") if node.has("hidden_size") else r.shape[1]
    if isinstance(hidden, int) and hidden < 1:
        raise invalid("hidden_size must be positive")
    count, width = len(backwards), gates * hidden
    w = b.match(w, (count, w.shape[1], width), "W does not fit hidden_size and direction")
    r = b.match(r, (count, hidden, width), "R does not fit hidden_size and direction")
    x = _swap_layout(b, node, b.match(x, (*x.shape[:2], w.shape[1]), "X does not fit W"))
    bias = _or_zeros(b, node.optional(3), (count, 2 * width), x, "B does not fit hidden_size")
    input_bias, state_bias = (b.unsqueeze(b.slice(bias, 1, at, width), 1) for at in (0, width))
    listed = list(_activations(node, functions * count))
    if len(listed) < len(functions) * count:
        raise invalid(f"needs {len(functions)} activations for each direction")
    roles = [listed[role :: len(functions)][:count] for role in range(len(functions))]
    limit = node.number("clip") if node.has("clip") else None
    return _Layer(backwards, hidden, x, w, r, input_bias, state_bias, roles, limit)


def _activations(node: Node, default: list[str]) -> Iterator[_Activation]:
    """Alphas and betas go, in order, to the functions that take them."""
    given = [iter(node.numbers(f"activation_{name}", ())) for name in ("alpha", "beta")]
    for name in node.texts("activations", default):
        if name.lower() not in _PARAMETERS:
            raise unsupported(f"{name!r} is not an activation")
        yield _Activation(name.lower(), *map(next, given, _PARAMETERS[name.lower()]))


def _swap_layout(b: Builder, node: Node, x: Value) -> Value:
    """Between layouts 0 and 1, which has the batch first."""
    return b.transpose(x, (1, 0, 2)) if node.flag("layout") else x


def _or_zeros(b: Builder, x: Value | None, shape: Shape, like: Value, message: str) -> Value:
    return b.full(shape, 0, like.dtype) if x is None else b.match(widen(b, x), shape, message)


def _run(
    b: Builder, node: Node, layer: _Layer, bias: Value, count: int, cell: _Cell
) -> list[Value]:
    """The node's outputs, for a cell with `count` states."""
    steps, batch, _ = layer.x.shape
    initial = []
    for given in map(node.optional, range(5, 5 + count)):
        state = None if given is None else _swap_layout(b, node, of_rank(given, 3, "a state"))
        initial.append(_or_zeros(b, state, layer.state_shape, layer.x, "a state does not fit"))
    initial = [layer.padded(b, state) for state in initial]
    projected = _projected(b, layer, bias)
    active = None
    if (lengths := node.optional(4)) is not None:
        # Going backwards, a short sequence keeps its initial state until its last element comes.
        lengths = b.match(b.cast(lengths, I64), [batch], "needs one length for each sequence")
        active = b.less(b.iota(steps, 0, 4), b.unsqueeze(lengths, 1))
        active = _in_step_order(b, layer, b.broadcast(active, (steps, *layer.state_shape[:2], 1)))

    def step(b: Builder, number: Dim, states: list[Value]) -> Sequence[Value]:
        updated = cell(b, _at_step(b, layer, projected, number), states)
        if active is not None:
            now = b.squeeze(b.slice(active, 0, number, 1), 0)
            updated = [b.where(now, new, old) for new, old in zip(updated, states, strict=True)]
        return b.constant(True), *updated, updated[0]

    if steps == 1:
        _, *states, y = step(b, 0, initial)
        y = b.unsqueeze(y, 0)
    else:
        *states, y = regions.loop(b, steps, initial, step)
    *states, y = (layer.unpadded(b, each) for each in (*states, y))
    if active is not None and lengths is not None:
        y = b.where(active, y, 0)
        states = [b.where(b.less(0, b.unsqueeze(lengths, 1)), state, 0) for state in states]
    y = _in_step_order(b, layer, y)
    y = b.transpose(y, (2, 0, 1, 3)) if node.flag("layout") else y
    return [
        b.cast(x, node.input(0).dtype) for x in (y, *(_swap_layout(b, node, s) for s in states))
    ]


def _projected(b: Builder, layer: _Layer, bias: Value) -> Value:
    """[step, direction, batch, gate and hidden]"""
    directions, depth, width = layer.w.shape
    weights = b.reshape(b.transpose(layer.w, (1, 0, 2)), (depth, directions * width))
    y = _in_source_order(
        b, layer.x, lambda x: b.add(b.matmul(x, weights), b.reshape(bias, [directions * width]))
    )
    return b.transpose(b.reshape(y, (*layer.x.shape[:2], directions, width)), (0, 2, 1, 3))


def _in_source_order(b: Builder, x: Value, by_row: Callable[[Value], Value]) -> Value:
    """`by_row(x)`, computed before the views that only reorder the rows of `x`.

    Exporters transpose the steps to the front, and a GEMM is quickest on evenly spaced rows.
    """
    if isinstance(x.op, p.Transpose) and x.op.order[-1] == x.rank - 1:
        return b.transpose(_in_source_order(b, x.inputs[0], by_row), x.op.order)
    if isinstance(x.op, p.Reshape) and x.inputs[0].shape[-1:] == x.shape[-1:]:
        y = _in_source_order(b, x.inputs[0], by_row)
        return b.reshape(y, (*x.shape[:-1], y.shape[-1]))
    return by_row(x)


def _at_step(b: Builder, layer: _Layer, x: Value, number: Dim) -> Value:
    """What each direction reads of [step, direction, ...] in one step."""
    parts = [
        b.slice(b.slice(x, 1, direction, 1), 0, x.shape[0] - 1 - number if backwards else number, 1)
        for direction, backwards in enumerate(layer.backwards)
    ]
    return b.squeeze(b.concat(parts, 1), 0)


def _in_step_order(b: Builder, layer: _Layer, x: Value) -> Value:
    """[step, direction, ...] with the steps of the backward direction reversed."""
    steps, parts = x.shape[0], []
    for direction, backwards in enumerate(layer.backwards):
        part = b.slice(x, 1, direction, 1)
        parts.append(b.slice(part, 0, steps - 1, steps, -1) if backwards else part)
    return b.concat(parts, 1)
