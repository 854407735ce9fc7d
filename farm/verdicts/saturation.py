"""Makes ONNX Runtime's 8-bit products exact on every processor.

On x86 without VNNI, its product of uint8 and int8 adds pairs in 16 bits, which saturate. That of
two uint8 operands is exact, and adding 128 to the weights and to their zero point changes no
result. Its own switch for this, `session.x64quantprecision`, does nothing with optimisations off.
"""

from collections.abc import Iterator
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from model_zoo.skeleton import all_graphs, all_nodes, default_opset

_OFFSET = 128
_OPSET = 13


class _Operands(NamedTuple):
    """Positions among a node's inputs."""

    weights: int
    zero_point: int
    data: tuple[int, ...] = ()
    """The other factor and its zero point. Where those are signed too, nothing saturates."""


_PRODUCTS = {
    "QLinearConv": [_Operands(3, 5, (0, 2))],
    "QLinearMatMul": [_Operands(3, 5, (0, 2))],
    "QGemm": [_Operands(3, 5, (0, 2))],
    "MatMulInteger": [_Operands(1, 3, (0, 2))],
    "ConvInteger": [_Operands(0, 2, (1, 3))],  # Its kernel has the image in the weights' place.
    "MatMulIntegerToFloat": [_Operands(1, 5, (0, 4))],
    "DynamicQuantizeMatMul": [_Operands(1, 3)],
    "QAttention": [_Operands(1, 7, (0, 6))],
    "DynamicQuantizeLSTM": [_Operands(1, 9), _Operands(2, 11)],
}


def may_saturate(model: onnx.ModelProto) -> bool:
    signed = set(_signed_names(model))
    return any(_mixed(node, signed) for node in all_nodes(model))


def with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that computes the same, with no product of uint8 and int8."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    signed = set(_signed_names(copy))
    # Inner graphs come first: putting nodes back into a graph copies those that they hold.
    for index, graph in reversed(list(enumerate(all_graphs(copy)))):
        nodes = []
        for number, node in enumerate(graph.node):
            for weights, zero_point, _ in _mixed(node, signed):
                node.input.extend([""] * (zero_point + 1 - len(node.input)))
                for position in (weights, zero_point):
                    name = f"farm.unsigned.{index}.{number}.{position}"
                    nodes += _offset(node.input[position], name)
                    node.input[position] = name
            nodes.append(node)
        del graph.node[:]
        graph.node.extend(nodes)
    if default_opset(copy) is None:
        copy.opset_import.append(helper.make_opsetid("", _OPSET))
    return copy


def _mixed(node: onnx.NodeProto, signed: set[str]) -> list[_Operands]:
    def any_signed(*positions: int) -> bool:
        return any(node.input[at] in signed for at in positions if at < len(node.input))

    return [
        each
        for each in _PRODUCTS.get(node.op_type, ())
        if any_signed(each.weights, each.zero_point) and not any_signed(*each.data)
    ]


def _signed_names(model: onnx.ModelProto) -> Iterator[str]:
    """The values that the model itself declares as int8."""
    for graph in all_graphs(model):
        yield from (each.name for each in graph.initializer if each.data_type == TensorProto.INT8)
        yield from (x.name for x in graph.input if x.type.tensor_type.elem_type == TensorProto.INT8)
        for node in graph.node:
            if node.op_type == "Constant" and any(
                attribute.t.data_type == TensorProto.INT8 for attribute in node.attribute
            ):
                yield from node.output


def _offset(source: str, result: str) -> list[onnx.NodeProto]:
    """Nodes for `source` plus 128, as uint8. An absent source is a zero point of 0."""
    offset, wide, total = (f"{result}.{part}" for part in ("offset", "wide", "total"))
    value = helper.make_tensor(offset, TensorProto.INT32, [], [_OFFSET])
    nodes = [helper.make_node("Constant", [], [offset], value=value)]
    if source:
        nodes.append(helper.make_node("Cast", [source], [wide], to=TensorProto.INT32))
        nodes.append(helper.make_node("Add", [wide, offset], [total]))
    narrowed = total if source else offset
    return [*nodes, helper.make_node("Cast", [narrowed], [result], to=TensorProto.UINT8)]
