"""One step of the optimisers of ai.onnx.preview.training.

The inputs are the rate and the step's number, then all tensors, all gradients and all of each kind
of state. The outputs are the new tensors, then the new states in the same order.
"""

from collections.abc import Callable

from compiler.frontend.domains import TRAINING
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import scalar
from compiler.frontend.registry import operator
from compiler.ir.builder import Builder
from compiler.ir.graph import Value
from compiler.ir.primitives import Op


def _step(b: Builder, node: Node, states: int, update: Callable[..., list[Value]]) -> list[Value]:
    """`update` takes the rate, the step, a tensor, its regularised gradient and its states."""
    tensors = node.inputs()[2:]
    count, extra = divmod(len(tensors), 2 + states)
    if extra or not count:
        raise invalid(f"needs {2 + states} inputs for each tensor")
    results = []
    for index in range(count):
        x, gradient, *state = tensors[index::count]
        rate, step = (b.cast(scalar(b, each), x.dtype) for each in node.inputs(2))
        gradient = b.add(b.mul(x, node.number("norm_coefficient")), gradient)
        results.append(update(rate, step, x, gradient, *state))
    return [value for kind in zip(*results, strict=True) for value in kind]


@operator("Momentum", domain=TRAINING)
def momentum(b: Builder, node: Node) -> list[Value]:
    alpha, nesterov = (
        node.number("alpha"),
        node.choice("mode", {"standard": False, "nesterov": True}),
    )

    def update(rate: Value, step: Value, x: Value, gradient: Value, velocity: Value) -> list[Value]:
        push = b.where(b.less(0, step), b.mul(gradient, node.number("beta")), gradient)
        velocity = b.add(b.mul(velocity, alpha), push)
        change = b.add(gradient, b.mul(velocity, alpha)) if nesterov else velocity
        return [b.sub(x, b.mul(rate, change)), velocity]

    return _step(b, node, 1, update)


@operator("Adagrad", domain=TRAINING)
def adagrad(b: Builder, node: Node) -> list[Value]:
    def update(rate: Value, step: Value, x: Value, gradient: Value, squares: Value) -> list[Value]:
        rate = b.div(rate, b.add(b.mul(step, node.number("decay_factor")), 1))
        squares = b.add(squares, b.mul(gradient, gradient))
        spread = b.add(b.apply(Op.SQRT, squares), node.number("epsilon"))
        return [b.sub(x, b.div(b.mul(rate, gradient), spread)), squares]

    return _step(b, node, 1, update)


@operator("Adam", domain=TRAINING)
def adam(b: Builder, node: Node) -> list[Value]:
    alpha, beta = node.number("alpha"), node.number("beta")

    def update(
        rate: Value, step: Value, x: Value, gradient: Value, mean: Value, squares: Value
    ) -> list[Value]:
        mean = b.add(b.mul(mean, alpha), b.mul(gradient, 1 - alpha))
        squares = b.add(b.mul(squares, beta), b.mul(b.mul(gradient, gradient), 1 - beta))
        first, second = (b.sub(1, b.apply(Op.POW, decay, step)) for decay in (alpha, beta))
        rate = b.where(b.less(0, step), b.div(b.mul(rate, b.apply(Op.SQRT, second)), first), rate)
        spread = b.add(b.apply(Op.SQRT, squares), node.number("epsilon"))
        x = b.sub(x, b.mul(rate, b.div(mean, spread)))
        return [b.mul(x, 1 - node.number("norm_coefficient_post")), mean, squares]

    return _step(b, node, 2, update)
