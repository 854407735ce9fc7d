"""Small ONNX graphs, a line a node."""

import itertools

import numpy as np
from onnx import helper, numpy_helper

F16, F32, I8, U8 = np.float16, np.float32, np.int8, np.uint8
I32, I64, BOOL = np.int32, np.int64, np.bool_
INT64_MAX, INT64_MIN = 2**63 - 1, -(2**63)


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def tensor(value, dtype=None, name=None):
    """TensorProto of a value; Python floats become float32."""
    array = np.asarray(value, dtype)
    if dtype is None and array.dtype == np.float64:
        array = array.astype(F32)
    return numpy_helper.from_array(array, name)


class Graph:
    """`g.Add(a, b)` appends a node; operands that are not names become initializers."""

    def __init__(self, counter=None):
        self.counter = counter or itertools.count()
        self.nodes, self.inputs, self.outputs, self.initializers = [], [], [], []
        self.renames = {}

    def subgraph(self):
        return Graph(self.counter)

    def fresh(self, stem):
        return f"{stem}_{next(self.counter)}"

    def input(self, name, dtype, shape):
        self.inputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))
        return name

    def const(self, value, name=None):
        name = name or self.fresh("const")
        self.initializers.append(tensor(value, name=name))
        return name

    def result(self, *values):
        """Outputs whose types are left to the compiler."""
        self.outputs += map(helper.make_empty_tensor_value_info, values)
        return self

    def output(self, value, name, dtype, shape):
        self.renames[value] = name
        self.outputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))

    def cast(self, value, dtype):
        return self.Cast(value, to=onnx_type(dtype))

    def dim(self, value, axis):
        """One dimension of a value, as a 1-element vector."""
        return self.Unsqueeze(self.Gather(self.Shape(value), axis), [0])

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)

        def add_node(*operands, out=1, **attrs):
            """`out` is the number of results, or a list of their names."""
            names = [x if isinstance(x, str) else self.const(x) for x in operands]
            results = out if isinstance(out, list) else [self.fresh(op.lower()) for _ in range(out)]
            attrs = {k: v.build(k) if isinstance(v, Graph) else v for k, v in attrs.items()}
            self.nodes.append(helper.make_node(op, names, results, self.fresh(op), **attrs))
            return results[0] if len(results) == 1 else results

        return add_node

    def build(self, name):
        graph = helper.make_graph(self.nodes, name, self.inputs, self.outputs, self.initializers)
        _rename(graph, self.renames)
        return graph

    def model(self, opset=17, ir=None):
        opsets = [helper.make_opsetid("", opset)]
        ir = ir or max(4, helper.find_min_ir_version_for(opsets))
        graph = self.build("main")
        if ir < 4:
            # Every initializer had to be an input too, and exporters listed those first.
            weights = [
                helper.make_tensor_value_info(t.name, t.data_type, t.dims)
                for t in graph.initializer
            ]
            del graph.input[:]
            graph.input.extend([*weights, *self.inputs])
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir)


def _rename(graph, renames):
    for node in graph.node:
        node.input[:] = [renames.get(n, n) for n in node.input]
        node.output[:] = [renames.get(n, n) for n in node.output]
        for attr in node.attribute:
            if attr.HasField("g"):
                _rename(attr.g, renames)
