"""ONNX Runtime as the tests' reference: unoptimised, on one thread, and quiet."""

import os

# Also for commands that pytest does not start. It must be set before the library loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as _errors

from farm.verdicts.saturation import may_saturate, with_unsigned_weights
from farm.verdicts.zero_points import has_ignored_zero_points, with_float_zero_points

REFUSALS = (
    _errors.Fail,
    _errors.InvalidArgument,
    _errors.InvalidGraph,
    _errors.NotImplemented,
    _errors.RuntimeException,
)

onnxruntime.set_default_logger_severity(4)


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    model = with_float_zero_points(model) if has_ignored_zero_points(model) else model
    serialized = (
        with_unsigned_weights(model) if may_saturate(model) else model
    ).SerializeToString()
    return onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])
