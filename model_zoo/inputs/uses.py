"""What a graph does with its inputs, which says what values and sizes they may have."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

import onnx

from model_zoo.model import declared_shape
from model_zoo.refs import Shape
from model_zoo.skeleton import all_graphs, all_nodes

# Operators whose result holds the values of these operands (None: of all), perhaps rearranged.
_CARRIERS: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(
        (
            *("Cast", "Compress", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
            *("Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"),
            "Unsqueeze",
        ),
        (0,),
    ),
    "Concat": None,
    "Where": (1, 2),
}
_INDEXED_ALONG_AXIS = {"Gather", "GatherElements", "Scatter", "ScatterElements"}
_SIZE_OPERANDS = {("ConstantOfShape", 0), ("Expand", 1), ("Tile", 1), ("TopK", 1), ("Loop", 0)}
_AXES_OPERANDS = {("CumSum", 1), ("Pad", 3), ("Slice", 3), ("Unsqueeze", 1)}
_CACHE_OPERANDS = {"GroupQueryAttention": (3, 4), "MultiHeadAttention": (6, 7), "QAttention": (8,)}
_EMBEDDINGS = {0: 2, 1: 4, 8: 3}
"""The table that each input of indices to EmbedLayerNormalization looks into."""


class Uses:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._consumers: defaultdict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in all_nodes(model):
            for slot, name in enumerate(node.input):
                self._consumers[name].append((node, slot))
        self._declared = {
            value.name: declared_shape(value.type) or ()
            for graph in all_graphs(model)
            for value in (*graph.input, *graph.value_info)
        }
        self._constants = {t.name: t for graph in all_graphs(model) for t in graph.initializer}
        for node in all_nodes(model):
            if node.op_type == "Constant" and node.output and node.attribute:
                self._constants[node.output[0]] = node.attribute[0].t

    def of(self, name: str) -> Iterator[tuple[onnx.NodeProto, int]]:
        """Each node and operand that the values of `name` reach unchanged."""
        pending, seen = [name], {name}
        while pending:
            for node, slot in self._consumers[pending.pop()]:
                yield node, slot
                carried = _CARRIERS.get(node.op_type, ())
                if carried is None or slot in carried:
                    pending += (output for output in node.output if output not in seen)
                    seen.update(node.output)

    def is_operand(self, name: str, operator: str, position: int) -> bool:
        return any((node.op_type, slot) == (operator, position) for node, slot in self.of(name))

    def is_cache(self, name: str) -> bool:
        """Whether it holds the past keys or values of an attention operator."""
        return any(
            slot in _CACHE_OPERANDS.get(node.op_type, ())
            or (node.op_type == "Attention" and slot in ((4,) if node.domain else (4, 5)))
            for node, slot in self._consumers[name]
        )

    def cache_window(self) -> int:
        """The longest sliding window that a key-value cache holds, or 0."""
        return max(map(_cache_window, all_nodes(self._model)), default=0)

    def is_size(self, name: str) -> bool:
        """Whether the values are counts or sizes, which must be small and positive."""
        return any(
            (node.op_type, slot) in _SIZE_OPERANDS or node.op_type == "Range"
            for node, slot in self.of(name)
        )

    def is_target_shape(self, name: str) -> bool:
        return any(node.op_type == "Reshape" and slot == 1 for node, slot in self._consumers[name])

    def is_axes(self, name: str) -> bool:
        return any(
            (node.op_type, slot) in _AXES_OPERANDS or (slot == 1 and "Reduce" in str(node.op_type))
            for node, slot in self._consumers[name]
        )

    def is_resize_scales(self, name: str) -> bool:
        return any(
            node.op_type in {"Resize", "Upsample"} and slot == min(len(node.input) - 1, 2)
            for node, slot in self._consumers[name]
        )

    def weight_sizes(self, name: str) -> tuple[int | None, dict[int, int]]:
        """The rank and the sizes by axis that weights applied directly to `name` demand."""
        for node, slot in self._consumers[name]:
            if node.op_type == "GroupQueryAttention" and slot in (3, 4):
                return 4, self._cache_sizes(node)
            if node.op_type in {"MatMulNBits", "MatMulBnb4"} and slot == 0:
                return None, {-1: _integer(node, "K", 1)}
            weight = self._constants.get(node.input[1]) if len(node.input) > 1 else None
            if slot != 0 or weight is None or len(weight.dims) < 2:
                continue
            if node.op_type == "Conv":
                return len(weight.dims), {1: weight.dims[1] * _integer(node, "group", 1)}
            if node.op_type == "MatMul":
                return None, {-1: weight.dims[-2]}
            if node.op_type == "Gemm" and not _integer(node, "transA", 0):
                return 2, {1: weight.dims[bool(_integer(node, "transB", 0))]}
        return None, {}

    def _cache_sizes(self, node: onnx.NodeProto) -> dict[int, int]:
        """onnxruntime-genai's builder leaves the size of a cache's heads open. It follows from the
        declared width of the queries, which may have the keys and the values beside them."""
        heads, groups = _integer(node, "num_heads", 1), _integer(node, "kv_num_heads", 1)
        heads += 0 if node.input[1] else 2 * groups
        width = (0, *self._declared.get(node.input[0], ()))[-1]
        is_known = isinstance(width, int) and width >= heads > 0
        sizes = {1: groups, 3: int(width) // heads} if is_known else {1: groups}
        # Such a cache keeps its length, however many tokens it has seen.
        return sizes | ({2: window} if (window := _cache_window(node)) else {})

    def index_bounds(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """For each input that is used as an index, the least size of what it indexes."""
        sites = {name: [(n, s) for n, s in self.of(name) if _is_index(n, s)] for name in shapes}
        known = self._infer(shapes) if any(sites.values()) else {}
        bounds = {}
        for name, uses in sites.items():
            if sizes := [size for use in uses for size in self._extents(*use, known)]:
                bounds[name] = min(sizes)
        return bounds

    def vocabulary(self, name: str) -> list[str]:
        """The strings that the model knows, where it looks `name` up."""
        return [
            word.decode("utf-8", "replace")
            for node, _ in self.of(name)
            for attribute in node.attribute
            if attribute.name in {"cats_strings", "keys_strings", "pool_strings"}
            for word in attribute.strings
        ]

    def _extents(
        self, node: onnx.NodeProto, slot: int, known: Mapping[str, tuple[int | str, ...]]
    ) -> list[int]:
        if node.op_type == "OneHot":
            with suppress(KeyError, IndexError, TypeError, ValueError):
                return [int(onnx.numpy_helper.to_array(self._constants[node.input[1]]).item())]
            return []
        shape = known.get(node.input[0], ())
        if node.op_type.endswith("EmbedLayerNormalization"):
            shape = known.get(node.input[_EMBEDDINGS[slot]], ())[:1]
        elif node.op_type == "GatherBlockQuantized":
            shape = shape[_integer(node, "gather_axis", 0) :][:1]
        elif node.op_type in _INDEXED_ALONG_AXIS:
            axis = _integer(node, "axis", 0)
            shape = shape[axis:][:1]
        return [size for size in shape if isinstance(size, int) and size > 0]

    def _infer(self, shapes: Mapping[str, Shape]) -> dict[str, tuple[int | str, ...]]:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        del model.graph.value_info[:]  # Often stale.
        for port in model.graph.input:
            if port.name in shapes and port.type.HasField("tensor_type"):
                element = port.type.tensor_type.elem_type
                port.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, shapes[port.name]))
        with suppress(onnx.shape_inference.InferenceError, ValueError, RuntimeError):
            model = onnx.shape_inference.infer_shapes(model)
        known = {
            value.name: declared_shape(value.type) or ()
            for graph in all_graphs(model)
            for value in (*graph.input, *graph.value_info, *graph.output)
        }
        return known | {name: tuple(tensor.dims) for name, tensor in self._constants.items()}


def _cache_window(node: onnx.NodeProto) -> int:
    is_window = _integer(node, "sliding_window_cache", 0)
    return _integer(node, "local_window_size", 0) if is_window else 0


def _is_index(node: onnx.NodeProto, slot: int) -> bool:
    if node.op_type == "OneHot":
        return slot == 0
    if node.op_type in {"EmbedLayerNormalization", "QEmbedLayerNormalization"}:
        return slot in _EMBEDDINGS
    others = {"GatherND", "ScatterND", "GatherBlockQuantized"}
    return slot == 1 and node.op_type in {*_INDEXED_ALONG_AXIS, *others}


def _integer(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)
