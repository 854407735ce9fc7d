"""The implementations that compute references."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper

from farm.verdicts.candidates import without_selection
from farm.verdicts.old_opsets import is_old, upgraded
from farm.verdicts.records import Outputs, Reference
from farm.verdicts.rounding import add_rounding, declared_types
from farm.verdicts.saturation import may_saturate, with_unsigned_weights
from farm.verdicts.zero_points import has_ignored_zero_points, with_float_zero_points
from model_zoo import Array, Feed, Model, pinned_shapes
from model_zoo.external import load_with_weights
from model_zoo.model import declared_dtype
from model_zoo.skeleton import all_nodes

Run = Callable[[Feed], Outputs]

OUTSIDE = (Reference.ONNXRUNTIME, Reference.ONNX_REFERENCE)

_FROM_AN_EXTENSION = 2  # NumPy's mark on bfloat16, the 8-bit floats and the sub-byte types.

_FLOAT_TYPES = {
    "tensor(float)": TensorProto.FLOAT,
    "tensor(float16)": TensorProto.FLOAT16,
    "tensor(bfloat16)": TensorProto.BFLOAT16,
}


class Refused(Exception):
    """An engine cannot load this model, or cannot run it on this input."""


class InvalidInput(Refused):
    """An engine that knows the model's operators rejects every input that was tried."""


def open_engine(reference: Reference, model: Model, threads: int | None = None) -> Run:
    with _refusals():
        if reference is Reference.ONNXRUNTIME:
            call = _onnxruntime(model, threads)
        elif reference is Reference.ONNX_REFERENCE:
            call = _onnx_reference(model, load_with_weights(model.path))
        else:
            import compiler

            call = compiler.compile(model.path, "ref", shapes=pinned_shapes(model)).run
    return _by_name(model.output_names, call)


def open_rounding_engine(reference: Reference, model: Model, threads: int | None) -> Run:
    """An outside engine for the model as `add_rounding` changes it."""
    with _refusals():
        if reference is Reference.ONNX_REFERENCE:
            proto = _inlined(load_with_weights(model.path))
            add_rounding(proto, declared_types(_inlined(model.skeleton)))
            return _by_name(model.output_names, _onnx_reference(model, proto))
        proto = _inlined(_load(model))
        add_rounding(proto, _element_types(model, threads))
        session = _session(model, threads, proto)
    return _by_name(model.output_names, lambda feed: session.run(model.output_names, feed))


def open_rounding_nodes(
    model: Model, nodes: Sequence[onnx.NodeProto], inputs: Mapping[str, Array], output: str
) -> Run:
    """ONNX Runtime for some of the model's nodes, as `add_rounding` changes them."""
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(t.dtype), t.shape)
        for name, t in inputs.items()
    ]
    graph = helper.make_graph(nodes, "part", ports, [onnx.ValueInfoProto(name=output)])
    versions = {
        "opset_imports": model.skeleton.opset_import,
        "ir_version": model.skeleton.ir_version,
    }
    proto = helper.make_model(graph, **versions)
    with _refusals():
        add_rounding(proto, declared_types(proto))
        session = _plain_session(proto.SerializeToString(), _options(threads=1))
    return _by_name([output], lambda feed: session.run(None, feed))


def intermediates(model: Model, feed: Feed, names: Sequence[str], threads: int | None) -> Outputs:
    """Values from inside the graph, by ONNX Runtime."""
    with _refusals():
        session = _session(model, threads, _with_outputs(_load(model), names))
        return dict(zip(names, session.run(list(names), feed), strict=True))


def open_candidates(model: Model, outputs: Sequence[str], threads: int | None) -> Run:
    """ONNX Runtime for a detector as `without_selection` changes it."""
    with _refusals():
        proto = _inlined(_load(model))
        if not without_selection(proto.graph, outputs):
            raise ValueError("no Gather selects its detections")
        session = _session(model, threads, proto)
    return _by_name(outputs, lambda feed: session.run(None, feed))


def peaks(
    model: Model, feed: Feed, threads: int | None
) -> tuple[onnx.GraphProto, dict[str, float]]:
    """The graph that runs on `feed`, and the largest magnitude of each fp32 value in it."""
    with _refusals():
        proto, types = _inlined(_load(model)), _element_types(model, threads)
        with suppress(Refused):  # Two branches may use one name, which one graph cannot.
            proto = _with_taken_branches(model, proto, feed, threads)
        values = [name for node in proto.graph.node for name in node.output]
        values += [tensor.name for tensor in proto.graph.initializer]
        peak_of = {n: f"farm.peak.{n}" for n in values if types.get(n) == TensorProto.FLOAT}
        for name, peak in peak_of.items():
            proto.graph.node.append(helper.make_node("Abs", [name], [f"{peak}.abs"]))
            proto.graph.node.append(helper.make_node("ReduceMax", [f"{peak}.abs"], [peak]))
        names = list(peak_of.values())
        found = _session(model, threads, _with_outputs(proto, names)).run(names, feed)
    largest = (float(np.max(peak, initial=0)) for peak in found)
    return proto.graph, dict(zip(peak_of, largest, strict=False))


def _with_taken_branches(
    model: Model, proto: onnx.ModelProto, feed: Feed, threads: int | None
) -> onnx.ModelProto:
    """A copy in which each If is replaced by the branch that it takes on `feed`."""
    if not (names := sorted({node.input[0] for node in proto.graph.node if node.op_type == "If"})):
        return proto
    with _refusals():
        values = _session(model, threads, _with_outputs(proto, names)).run(names, feed)
    conditions, flat = dict(zip(names, values, strict=True)), copy.deepcopy(proto)
    del flat.graph.node[:]
    for node in proto.graph.node:
        if node.op_type != "If":
            flat.graph.node.append(node)
            continue
        taken = "then_branch" if conditions[node.input[0]].item() else "else_branch"
        branch = helper.get_node_attr_value(node, taken)
        flat.graph.initializer.extend(branch.initializer)
        flat.graph.node.extend(branch.node)
        for port, name in zip(branch.output, node.output, strict=True):
            flat.graph.node.append(helper.make_node("Identity", [port.name], [name]))
    with _refusals():
        _session(model, threads, flat)
    return _with_taken_branches(model, flat, feed, threads)


def _by_name(names: Sequence[str], call: Callable[[Feed], Sequence[Any]]) -> Run:
    def run(feed: Feed) -> Outputs:
        with _refusals(), np.errstate(all="ignore"):
            return dict(zip(names, map(_as_value, call(feed)), strict=True))

    return run


def _load(model: Model) -> onnx.ModelProto:
    """Without external data, which ONNX Runtime reads itself."""
    return upgraded(onnx.load(model.path, format="protobuf", load_external_data=False))


def _inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.inliner.inline_local_functions(proto) if proto.functions else proto


def _with_outputs(proto: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    present = {port.name for port in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in present)
    return proto


def _element_types(model: Model, threads: int | None) -> dict[str, int]:
    """ONNX Runtime is asked for those that follow one of its own operators."""
    skeleton = upgraded(model.skeleton)
    types = declared_types(_inlined(skeleton))
    computed = (name for node in skeleton.graph.node for name in node.output)
    if unknown := [name for name in computed if name and name not in types]:
        ports = _session(model, threads, _with_outputs(_load(model), unknown)).get_outputs()
        types |= {port.name: _FLOAT_TYPES[port.type] for port in ports if port.type in _FLOAT_TYPES}
    return types


@contextmanager
def _refusals() -> Iterator[None]:
    # These libraries raise every kind of exception, and each means the same here.
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise Refused(" ".join(str(error).split())[:300] or type(error).__name__) from error


def _as_value(output: Any) -> Any:
    if isinstance(output, list):
        return [_as_value(item) for item in output]
    return output if output is None or isinstance(output, dict) else np.asarray(output)


def _onnxruntime(model: Model, threads: int | None) -> Callable[[Feed], Sequence[Any]]:
    for port in (*model.required_inputs, *model.skeleton.graph.output):
        dtype = declared_dtype(port.type)
        if dtype is not None and dtype.isbuiltin == _FROM_AN_EXTENSION:
            raise ValueError(f"its Python interface cannot pass {dtype} tensors")
    session = _session(model, threads)
    return lambda feed: list(session.run(model.output_names, feed))


def _options(threads: int | None) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or 0
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A few runs don't repay a second, packed copy of the weights.
    options.add_session_config_entry("session.disable_prepacking", "1")
    # Planning which buffers to reuse takes time that is quadratic in the number of nodes.
    options.enable_mem_reuse = False
    return options


def _plain_session(source: str | bytes, options: Any) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _session(model: Model, threads: int | None, changed: onnx.ModelProto | None = None) -> Any:
    """A session for the model, or for a changed copy of it."""
    options = _options(threads)
    source: str | bytes = str(model.path)
    saturates, ignores = may_saturate(model.skeleton), has_ignored_zero_points(model.skeleton)
    if saturates or ignores or is_old(model.skeleton) or changed is not None:
        proto = _load(model) if changed is None else changed
        proto = with_float_zero_points(proto) if ignores else proto
        source = (with_unsigned_weights(proto) if saturates else proto).SerializeToString()
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(model.path.parent))
    return _plain_session(source, options)


def _onnx_reference(model: Model, proto: onnx.ModelProto) -> Callable[[Feed], Sequence[Any]]:
    from onnx.reference import ReferenceEvaluator

    for node in all_nodes(model.skeleton):
        if flaw := _known_flaw(node, model.opset or 0):
            raise ValueError(f"it is known to be wrong on {flaw}")
    evaluator = ReferenceEvaluator(proto)
    return lambda feed: list(evaluator.run(None, feed))


def _known_flaw(node: onnx.NodeProto, opset: int) -> str | None:
    """Where `onnx.reference` returns a wrong answer in place of an error."""
    numbers = {attribute.name: attribute.i for attribute in node.attribute}
    if numbers.get("ceil_mode"):
        return "pooling with ceil_mode"
    if numbers.get("broadcast") and "axis" in numbers:
        return "broadcasting along an axis, before opset 7"
    if node.op_type in {"Softmax", "LogSoftmax", "Hardmax"} and opset < 13:
        return None if numbers.get("axis") == -1 else f"{node.op_type} before opset 13"
    if node.op_type == "BatchNormalization" and 7 <= opset < 14:
        return "BatchNormalization in opsets 7 to 13"
    if node.op_type in {"RNN", "GRU", "LSTM"}:
        has_lengths = len(node.input) > 4 and node.input[4]
        if has_lengths or numbers.keys() & {"clip", "activations"} or numbers.get("input_forget"):
            return f"{node.op_type} with clip, activations, input_forget or sequence_lens"
    return None
