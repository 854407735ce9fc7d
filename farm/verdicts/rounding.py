"""A copy of a model that rounds its values, to show how far rounding alone moves the outputs.

A value x becomes `x * m - x * (m - 1)`, where the multiplier m is a whole number near 2**b. The two
fp32 products are rounded and their difference is exact, so x loses about b of its 24 bits, in a
direction that depends on m. As in a real narrow type, 0.5 or 255 stays exact. Unlike in one,
nothing overflows. The multipliers are inputs, so one session serves any precision and any sample.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from farm.verdicts.graph_analysis import MOVING, SIZING
from farm.verdicts.integer_resize import interpolates_integers, rounded_to_nearest
from farm.verdicts.long_sums import summed_exactly
from farm.verdicts.moderate import ModerateValues
from farm.verdicts.node_list import NodeList
from model_zoo import Feed
from model_zoo.skeleton import all_graphs, default_opset, subgraphs

_PREFIX = "farm.rounding"

# A model's own 16-bit values lose at least these many bits, whatever the job's precision.
_LEAST_BITS_LOST = {TensorProto.FLOAT: 0, TensorProto.FLOAT16: 14, TensorProto.BFLOAT16: 17}

# These only move or select values, so they make no rounding error.
_EXACT = MOVING | {
    "Abs", "Dropout", "GatherElements", "GatherND", "MaxPool", "Neg", "OneHot", "Pad", "Range",
    "Relu", "Where",
}  # fmt: skip

# How many leading inputs are data. The others are settings, such as scales and exponents.
_DATA_INPUTS = {"Pow": 1, "Resize": 1, "Upsample": 1, "NonMaxSuppression": 2}

# The rounding turns an infinity or a mask of -3e38 into NaN, and the two nodes that undo this take
# longer than the rounding. So moderate values go without them, as do these operators' operands.
_FINITE_OPERANDS = frozenset({"BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul"})
_OPSET_OF_WHERE = 9

# Adding this to an fp32 value rounds it to a multiple of 2**-24, the spacing of fp16's subnormals.
_SUBNORMAL_ROUNDER = 0.75
_UNDERFLOW = f"{_PREFIX}.underflow"


def multipliers(bits_lost: int, rng: np.random.Generator, *, underflow: bool) -> Feed:
    """The extra inputs of a rounding model, for one sample.

    With `underflow`, tiny weights lose further bits, as they do in fp16.
    """
    middles = [2 ** max(bits_lost, least) for least in _LEAST_BITS_LOST.values()]
    return _extra_inputs([rng.integers(m * 3 // 4, m * 3 // 2) for m in middles], underflow)


def no_rounding() -> Feed:
    """The extra inputs with which a rounding model computes what the original does."""
    return _extra_inputs([1] * len(_LEAST_BITS_LOST), underflow=False)


def _extra_inputs(factors: Sequence[int | np.integer], underflow: bool) -> Feed:
    values = {_UNDERFLOW: _SUBNORMAL_ROUNDER * underflow}
    for element, factor in zip(_LEAST_BITS_LOST, factors, strict=True):
        values.update(zip(_multiplier_names(element), (int(factor), int(factor) - 1), strict=True))
    return {name: np.array(value, np.float32) for name, value in values.items()}


def add_rounding(model: onnx.ModelProto, types: Mapping[str, int]) -> None:
    """Round the operands and results of each node that computes on the model's inputs.

    `types` has the element type of each value. Arithmetic on shapes and constants stays exact.
    """
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {port.name for port in model.graph.input} - weights
    _Rewriter(types, default_opset(model) or 0).rewrite(model.graph, inputs, set())
    model.graph.input.extend(_multiplier_ports())
    if default_opset(model) is None:
        model.opset_import.append(helper.make_opsetid("", 13))


def declared_types(skeleton: onnx.ModelProto) -> dict[str, int]:
    """The element types that ONNX's inference finds. It stops at an operator of another domain."""
    types: dict[str, int] = {}
    for graph in all_graphs(onnx.shape_inference.infer_shapes(skeleton)):
        ports = (*graph.input, *graph.value_info, *graph.output)
        types |= {port.name: port.type.tensor_type.elem_type for port in ports}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return types


def _multiplier_names(element: int) -> tuple[str, str]:
    return f"{_PREFIX}.m{element}", f"{_PREFIX}.m{element}-1"


def _multiplier_ports() -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(name, TensorProto.FLOAT, ()) for name in no_rounding()]


class _Rewriter:
    def __init__(self, types: Mapping[str, int], opset: int) -> None:
        self._types = types
        self._opset = opset
        self._moderate = ModerateValues()
        self._names: Iterator[str] = (f"{_PREFIX}.{number}" for number in itertools.count())

    def rewrite(self, graph: onnx.GraphProto, variable: set[str], rounded: set[str]) -> None:
        """`variable` names the values that depend on the input data; `rounded`, those done."""
        nodes = []
        self._moderate.enter(graph)
        # A Softmax that a MatMul reads is attention. Its rows are short, and too many for fp64.
        multiplied = {node.input[0] for node in graph.node if node.op_type == "MatMul"}
        for node in graph.node:
            inner = subgraphs(node)
            for body in inner:
                self.rewrite(body, variable | {port.name for port in body.input}, set(rounded))
                if node.op_type == "SequenceMap":  # `onnx.reference` hides outer values from it.
                    body.input.extend(_multiplier_ports())
                    node.input.extend(port.name for port in _multiplier_ports())
            floats = set(filter(self._is_float, node.input))
            self._moderate.follow(node, floats)
            reads_data = node.op_type not in SIZING and variable.intersection(node.input)
            if inner or reads_data:
                variable.update(filter(None, node.output))
            if reads_data and not inner and node.op_type not in _EXACT:
                attends = node.op_type == "Softmax" and node.output[0] in multiplied
                nodes += self._with_rounding(node, rounded, exact_sums=not attends)
                continue
            nodes.append(node)
            if reads_data and not inner and floats <= rounded:
                rounded.update(node.output)
        del graph.node[:]
        graph.node.extend(nodes)

    def _with_rounding(
        self, node: onnx.NodeProto, rounded: set[str], *, exact_sums: bool
    ) -> list[onnx.NodeProto]:
        def is_guarded(name: str) -> bool:
            is_finite = node.op_type in _FINITE_OPERANDS or name in self._moderate
            return not is_finite and self._opset >= _OPSET_OF_WHERE

        element = self._types.get(node.input[0], TensorProto.UNDEFINED)
        if interpolates_integers(node, element):
            return rounded_to_nearest(node, element, self._names)
        exact_sums &= element == TensorProto.FLOAT
        before, after = [], []
        for position, name in enumerate(node.input[: _DATA_INPUTS.get(node.op_type)]):
            if self._is_float(name) and name not in rounded:
                copy = node.input[position] = next(self._names)
                tiny = node.op_type in _FINITE_OPERANDS and self._moderate.has_tiny_channel(name)
                if position == 1 and node.op_type in ("Conv", "ConvTranspose"):
                    before += self._round_flattened(name, copy, tiny)
                else:
                    before += self._round(name, copy, self._types[name], is_guarded(name), tiny)
        for position, name in enumerate(node.output):
            if self._is_float(name):
                node.output[position] = next(self._names)
                after += self._round(
                    node.output[position], name, self._types[name], is_guarded(name)
                )
                rounded.add(name)
        return [*before, *(summed_exactly(node, self._names) if exact_sums else [node]), *after]

    def _is_float(self, name: str) -> bool:
        return self._types.get(name) in _LEAST_BITS_LOST

    def _round_flattened(self, source: str, result: str, tiny: bool) -> list[onnx.NodeProto]:
        """ONNX Runtime multiplies 40 times slower if the last axis is 1, as in a 1 x 1 filter."""
        flat, rounded, shape = itertools.islice(self._names, 3)
        return [
            helper.make_node("Flatten", [source], [flat], axis=0),
            *self._round(flat, rounded, self._types[source], guarded=False, tiny=tiny),
            helper.make_node("Shape", [source], [shape]),
            helper.make_node("Reshape", [rounded, shape], [result]),
        ]

    def _round(
        self, source: str, result: str, element: int, guarded: bool, tiny: bool = False
    ) -> list[onnx.NodeProto]:
        nodes = NodeList(self._names)
        emit = nodes.emit
        narrow = element != TensorProto.FLOAT
        wide = emit("Cast", source, to=TensorProto.FLOAT) if narrow else source
        products = [emit("Mul", wide, name) for name in _multiplier_names(element)]
        if tiny:
            products = [emit("Add", product, _UNDERFLOW) for product in products]
        value = emit("Sub", *products)
        if guarded:
            value = emit("Where", emit("IsNaN", value), wide, value)
        if narrow:
            emit("Cast", value, to=element)
        return nodes.ending_in(result)
