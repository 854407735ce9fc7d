"""The implementations that compute references."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from farm.verdicts.records import Outputs, Reference
from farm.verdicts.saturation import may_saturate, with_unsigned_weights
from model_zoo import Feed, Model, pinned_shapes
from model_zoo.external import load_with_weights
from model_zoo.model import declared_dtype
from model_zoo.skeleton import all_nodes

Run = Callable[[Feed], Outputs]

OUTSIDE = (Reference.ONNXRUNTIME, Reference.ONNX_REFERENCE)

_FROM_AN_EXTENSION = 2  # NumPy's mark on bfloat16, the 8-bit floats and the sub-byte types.


class Refused(Exception):
    """An engine cannot load this model, or cannot run it on this input."""


class InvalidInput(Refused):
    """An engine that knows the model's operators rejects every input that was tried."""


def open_engine(reference: Reference, model: Model, threads: int | None = None) -> Run:
    with _refusals():
        if reference is Reference.ONNXRUNTIME:
            call = _onnxruntime(model, threads)
        elif reference is Reference.ONNX_REFERENCE:
            call = _onnx_reference(model)
        else:
            import compiler

            call = compiler.compile(model.path, "ref", shapes=pinned_shapes(model)).run

    def run(feed: Feed) -> Outputs:
        with _refusals(), np.errstate(all="ignore"):
            return dict(zip(model.output_names, map(_as_value, call(feed)), strict=True))

    return run


def intermediates(model: Model, feed: Feed, names: Sequence[str], threads: int | None) -> Outputs:
    """Values from inside the graph, by ONNX Runtime."""
    with _refusals():
        inner = [name for name in names if name not in model.output_names]
        return dict(zip(names, _session(model, threads, inner).run(list(names), feed), strict=True))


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


def _session(model: Model, threads: int | None, more_outputs: Sequence[str] = ()) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or 0
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A few runs don't repay a second, packed copy of the weights.
    options.add_session_config_entry("session.disable_prepacking", "1")
    source: str | bytes = str(model.path)
    if (saturates := may_saturate(model.skeleton)) or more_outputs:
        proto = onnx.load(model.path, format="protobuf", load_external_data=False)
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in more_outputs)
        source = (with_unsigned_weights(proto) if saturates else proto).SerializeToString()
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(model.path.parent))
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _onnx_reference(model: Model) -> Callable[[Feed], Sequence[Any]]:
    from onnx.reference import ReferenceEvaluator

    for node in all_nodes(model.skeleton):
        if flaw := _known_flaw(node, model.opset or 0):
            raise ValueError(f"it is known to be wrong on {flaw}")
    evaluator = ReferenceEvaluator(load_with_weights(model.path))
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
    return None
