"""Whole models in a few lines each, on the onnx helper API, with seeded weights."""

import itertools
import math

import numpy as np
from onnx import helper, numpy_helper

END = 2**63 - 1


class Tensor:
    """A name in a graph. `width` is its channels or features, which the next layer needs."""

    def __init__(self, net, name, width=None):
        self.net, self.name, self.width = net, name, width

    def __add__(self, other):
        return self.net.Add(self, other)

    def __sub__(self, other):
        return self.net.Sub(self, other)

    def __mul__(self, other):
        return self.net.Mul(self, other)

    def __truediv__(self, other):
        return self.net.Div(self, other)

    def wide(self, width):
        return Tensor(self.net, self.name, width)


class Network:
    """`net.Relu(x)` adds that ONNX operator. Numbers, lists and arrays become initializers."""

    def __init__(self):
        self._random = np.random.default_rng(0)
        self._numbers = itertools.count()
        self._nodes, self._inputs, self._initializers = [], [], []

    def __getattr__(self, operator):
        def add(*operands, outputs=1, **attributes):
            width = next((x.width for x in operands if isinstance(x, Tensor)), None)
            names = [self._name(x) for x in operands]
            results = [Tensor(self, f"t{next(self._numbers)}", width) for _ in range(outputs)]
            node = helper.make_node(operator, names, [y.name for y in results], **attributes)
            self._nodes.append(node)
            return results[0] if outputs == 1 else results

        return add

    def _name(self, operand):
        if operand is None or isinstance(operand, Tensor):
            return operand.name if operand else ""
        array = np.asarray(operand)
        if array.dtype == np.float64 and not isinstance(operand, np.ndarray):
            array = array.astype(np.float32)
        self._initializers.append(numpy_helper.from_array(array, f"c{next(self._numbers)}"))
        return self._initializers[-1].name

    def input(self, name, shape, dtype=np.float32, width=None):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, code, shape))
        return Tensor(self, name, width)

    def image(self, batch="N"):
        return self.input("image", [batch, 3, "H", "W"], width=3)

    def _graph(self, outputs, initializers=()):
        results = [helper.make_empty_tensor_value_info(y.name) for y in outputs]
        return helper.make_graph(self._nodes, "graph", self._inputs, results, initializers)

    def model(self, *outputs, opset=17):
        graph = self._graph(outputs, self._initializers)
        return helper.make_model(
            graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]
        )

    def subgraph(self, build):
        """`build` declares the inputs with `input`, and returns the outputs."""
        outer = self._nodes, self._inputs
        self._nodes, self._inputs = [], []
        graph = self._graph([self.Identity(y) for y in build()])
        self._nodes, self._inputs = outer
        return graph

    # Layers.

    def weights(self, *shape, scale=1.0, mean=0.0):
        return self._random.normal(mean, scale, shape).astype(np.float32)

    def conv(self, x, width, size=3, stride=1, *, groups=1, dilation=1, pad=True, bias=0.0):
        size = (size, size) if isinstance(size, int) else size
        shape = (width, x.width // groups, *size)
        return self.Conv(
            x,
            self.weights(*shape, scale=math.sqrt(1.5 / math.prod(shape[1:]))),
            self.weights(width, scale=0.1, mean=bias),
            pads=[n // 2 * dilation * pad for n in size] * 2,
            strides=[stride] * 2 if isinstance(stride, int) else stride,
            dilations=[dilation] * 2,
            group=groups,
        ).wide(width)

    def deconv(self, x, width):
        """Doubles the height and the width."""
        weights = self.weights(x.width, width, 2, 2, scale=x.width**-0.5)
        return self.ConvTranspose(x, weights, strides=[2, 2]).wide(width)

    def batch_norm(self, x):
        statistics = (self.weights(x.width, scale=0.1, mean=mean) for mean in (1, 0, 0, 1))
        return self.BatchNormalization(x, *statistics)

    def unit(self, x, *shape, activation=None, **options):
        """Convolution, batch norm and an activation, by default ReLU."""
        return (activation or self.Relu)(self.batch_norm(self.conv(x, *shape, **options)))

    def linear(self, x, width):
        product = self.MatMul(x, self.weights(x.width, width, scale=x.width**-0.5))
        return (product + self.weights(width, scale=0.1)).wide(width)

    def layer_norm(self, x):
        return self.LayerNormalization(
            x, *(self.weights(x.width, scale=0.1, mean=mean) for mean in (1, 0))
        )

    def max_pool(self, x, size=2, stride=2, pad=0, **attributes):
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        return self.MaxPool(x, **window, **attributes)

    def join(self, *parts, axis=1):
        return self.Concat(*parts, axis=axis).wide(sum(x.width or 0 for x in parts))

    def cut(self, x, start, end, axis=-1):
        return self.Slice(x, [start], [end], [axis])

    def size(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def resize_like(self, x, like, mode="nearest"):
        sizes = self.join(self.cut(self.Shape(x), 0, 2), self.cut(self.Shape(like), 2, 4), axis=0)
        return self.Resize(x, None, None, sizes, mode=mode)

    def to_float(self, x):
        return self.Cast(x, to=1)
