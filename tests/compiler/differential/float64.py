"""Builds a model node by node, and evaluates each node in float64 as it is added.

The float64 values say what the model means, even where its own type could not hold them. Each node
is also evaluated on a few perturbed copies of its operands. How far those results stray shows how
much the model magnifies rounding errors, and so how far a correct program may be from the answer.
"""

import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.compiler.differential.comparison import ROUNDING, Case, Expected
from tests.compiler.differential.draft import require

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)

_OPSETS = {"": 23, "ai.onnx.ml": 3}
_PERTURBED_COPIES = 3
_PERTURBATION = 2e-3
"""The relative error that each node adds to the copies: four times the worst of fp16's rounding."""
_MAX_DRIFT = 0.05
"""A model whose copies stray further than this share of its output could hide a fault."""


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: np.dtype
    """Its type in the model."""
    arrays: list
    """Its value, and then the perturbed copies."""

    @property
    def value(self):
        return self.arrays[0]

    @property
    def shape(self):
        return self.value.shape

    @property
    def peak(self):
        return float(np.abs(self.value).max())


class Builder:
    """`g.Relu(x)` adds that operator. An operand that is not a `Tensor` becomes an initializer,
    whose floats take the type of the node's other float operands."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(self.random.getrandbits(64))
        self._has_open_sizes = self.chance(0.4)
        self._nodes, self._inputs, self._initializers, self._feed = [], [], [], {}

    def choice(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def magnitude(self, low, high):
        """A number between the two, uniform in its logarithm."""
        return low * (high / low) ** self.random.random()

    def input(self, contents, dtype):
        """All its axes but the last may be left open."""
        name = f"x{len(self._inputs)}"
        with np.errstate(over="ignore"):
            array = self._feed[name] = np.asarray(contents).astype(dtype)
        shape = [None if self._has_open_sizes else n for n in array.shape[:-1]] + [array.shape[-1]]
        self._inputs.append(helper.make_tensor_value_info(name, _code(dtype), shape))
        return self._tensor(name, array.dtype, [array] * (1 + _PERTURBED_COPIES))

    def constant(self, contents, float_type):
        array = np.asarray(contents)
        if array.dtype.kind == "f":
            require((np.abs(array[np.isfinite(array)]) <= np.finfo(float_type).max).all())
            array = array.astype(float_type)
        name = f"c{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(array, name))
        return self._tensor(name, array.dtype, [array] * (1 + _PERTURBED_COPIES))

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return x
        name = f"t{len(self._nodes)}"
        self._nodes.append(helper.make_node("Cast", [x.name], [name], to=_code(dtype)))
        return self._tensor(name, dtype, x.arrays)

    def __getattr__(self, operator):
        def add(*operands, domain="", **attributes):
            floats = [x.dtype for x in operands if isinstance(x, Tensor) and x.dtype.kind == "f"]
            dtype = floats[0] if floats else F32
            inputs = [x if isinstance(x, Tensor) else self.constant(x, dtype) for x in operands]
            names, name = [x.name for x in inputs], f"t{len(self._nodes)}"
            node = helper.make_node(operator, names, [name], domain=domain, **attributes)
            self._nodes.append(node)
            arrays = _evaluate(node, inputs)
            return self._tensor(
                name, dtype if arrays[0].dtype.kind == "f" else arrays[0].dtype, arrays
            )

        return add

    def _tensor(self, name, dtype, arrays):
        if dtype.kind == "f":
            arrays = [np.asarray(array, np.float64) for array in arrays]
            # A scalar is left alone, since it may be an exponent.
            if arrays[0].ndim:
                signs = (self.numbers.choice([-1, 1], arrays[0].shape) for _ in arrays[1:])
                arrays[1:] = [
                    a * (1 + _PERTURBATION * s) for a, s in zip(arrays[1:], signs, strict=True)
                ]
        return Tensor(name, dtype, arrays)

    def finish(self, y, precision):
        """The case whose output is `y`. `precision` is that of the coarsest rounding in it."""
        require(all(np.isfinite(array).all() for array in y.arrays))
        drift = max(np.abs(copy - y.value).max() for copy in y.arrays[1:])
        require(drift <= _MAX_DRIFT * y.peak)
        output = helper.make_tensor_value_info(y.name, _code(y.dtype), [None] * y.value.ndim)
        graph = helper.make_graph(self._nodes, "random", self._inputs, [output], self._initializers)
        opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
        model = helper.make_model(graph, ir_version=11, opset_imports=opsets)
        allowed = ROUNDING[precision] * (y.peak + drift / _PERTURBATION)
        outputs = [Expected(y.name, y.dtype, y.value, allowed)]
        # Without this pass an fp16 model is rounded after every node, and its squares overflow.
        return Case(model, [self._feed], [outputs], needed_passes=("widen_short_floats",))


def _code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _evaluate(node, inputs):
    declared = map(helper.make_empty_tensor_value_info, dict.fromkeys(node.input))
    output = helper.make_empty_tensor_value_info(node.output[0])
    graph = helper.make_graph([node], "one", list(declared), [output])
    evaluator = ReferenceEvaluator(graph, opsets=_OPSETS)
    with np.errstate(all="ignore"):
        return [
            np.asarray(evaluator.run(None, {x.name: x.arrays[copy] for x in inputs})[0])
            for copy in range(1 + _PERTURBED_COPIES)
        ]
