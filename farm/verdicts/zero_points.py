"""Makes ONNX Runtime honour the zero points of a MatMulNBits that has `g_idx`.

Its CPU kernel then ignores zero points that are packed in bytes, and uses 8 for every block. It
does read the same zero points as floats.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from model_zoo.skeleton import all_graphs, all_nodes


def has_ignored_zero_points(model: onnx.ModelProto) -> bool:
    types = _initializer_types(model)
    return any(_ignores(node, types) for node in all_nodes(model))


def with_float_zero_points(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that unpacks those zero points before each node."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    types = _initializer_types(copy)
    # Inner graphs come first: putting nodes back into a graph copies those that they hold.
    for index, graph in reversed(list(enumerate(all_graphs(copy)))):
        nodes = []
        for number, node in enumerate(graph.node):
            if _ignores(node, types):
                name = f"farm.zero_points.{index}.{number}"
                nodes += _unpack(node, name, types.get(node.input[2], TensorProto.FLOAT))
                node.input[3] = name
            nodes.append(node)
        del graph.node[:]
        graph.node.extend(nodes)
    return copy


def _initializer_types(model: onnx.ModelProto) -> dict[str, int]:
    return {each.name: each.data_type for graph in all_graphs(model) for each in graph.initializer}


def _ignores(node: onnx.NodeProto, types: dict[str, int]) -> bool:
    has_groups = node.op_type == "MatMulNBits" and any(node.input[4:5])
    return has_groups and types.get(node.input[3]) == TensorProto.UINT8


def _unpack(node: onnx.NodeProto, result: str, element: int) -> list[onnx.NodeProto]:
    """ONNX Runtime takes `g_idx` only with 4 bits, so a table has each byte's two halves."""
    sizes = {attribute.name: attribute.i for attribute in node.attribute}
    blocks, byte = -(-sizes.get("K", 0) // max(sizes.get("block_size", 0), 1)), np.arange(256)
    constants = {
        "table": np.stack([byte % 16, byte // 16], 1).astype(
            helper.tensor_dtype_to_np_dtype(element)
        ),
        "shape": np.array([sizes.get("N", 0), -1]),
        "used": np.arange(blocks),
    }
    table, shape, used, wide, pairs, rows = (
        f"{result}.{part}" for part in (*constants, "wide", "pairs", "rows")
    )
    return [
        *(
            helper.make_node("Constant", [], [f"{result}.{name}"], value=numpy_helper.from_array(x))
            for name, x in constants.items()
        ),
        helper.make_node("Cast", [node.input[3]], [wide], to=TensorProto.INT32),
        helper.make_node("Gather", [table, wide], [pairs]),
        helper.make_node("Reshape", [pairs, shape], [rows]),
        helper.make_node("Gather", [rows, used], [result], axis=1),
    ]
