"""Other compilers and runtimes as engines."""

import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from farm.engines.interface import Compiled, Device, Engine, Feed, Refusal, Request, processor_name
from farm.results import Category, Stage
from model_zoo.external import load_with_weights

_PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "hip": "MIGraphXExecutionProvider",
}

# Other engines have no categories, so their words decide. The first match holds.
_UNSUPPORTED = r"(unsupported|not[ _]?(supported|implemented)|unknown)"
_CATEGORIES = [
    (Category.OOM, r"out of memory|bad_alloc|failed to allocate|unable to allocate|MemoryError"),
    (Category.UNSUPPORTED_ATTRIBUTE, rf"{_UNSUPPORTED} attribute"),
    (Category.UNSUPPORTED_TYPE, rf"{_UNSUPPORTED} (data ?|d|element )?type|Type Error.*float16"),
    (
        Category.UNSUPPORTED_OPERATOR,
        rf"{_UNSUPPORTED} op|NotImplemented|no op registered|not a registered function"
        rf"|\bop(erator)?\b.*{_UNSUPPORTED}",
    ),
    (Category.INVALID_MODEL, r"invalid[ _]?(graph|model|protobuf)|ValidationError|not acyclic"),
    (Category.SHAPE, r"ShapeInferenceError|invalid (dimensions|rank)"),
]


class OnnxRuntime(Engine):
    def __init__(self) -> None:
        self._runtime = importlib.import_module("onnxruntime")

    def describe(self, target: str) -> Device:
        target = "cpu" if target == "auto" else target
        if _PROVIDERS[target] not in self._runtime.get_available_providers():
            raise Refusal(Category.DEVICE, f"this onnxruntime has no {_PROVIDERS[target]}")
        return device_of(target, f"onnxruntime {self._runtime.__version__}")

    def compile(self, request: Request) -> Compiled:
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = request.threads
        options.log_severity_level = 3
        provider = _PROVIDERS[request.target]
        with classified():
            model = request.path if request.precision == "fp32" else _load(request)
            session = self._runtime.InferenceSession(
                model.SerializeToString() if isinstance(model, onnx.ModelProto) else model,
                options,
                providers=[provider],
            )
        if provider not in session.get_providers():
            raise Refusal(Category.DEVICE, f"onnxruntime fell back from {provider} to the CPU")
        return _Function(lambda feed: session.run(None, dict(feed)))


class Backend(Engine):
    """`MODULE` or `MODULE:NAME`, with the `prepare` of `onnx.backend.base.Backend`."""

    def __init__(self, name: str, backend: Any, version: str) -> None:
        self._name = name
        self._backend = backend
        self._version = version

    def describe(self, target: str) -> Device:
        target = "cpu" if target == "auto" else target
        supports = getattr(self._backend, "supports_device", lambda _: True)
        if not supports(_onnx_device(target)):
            raise Refusal(Category.DEVICE, f"{self._name} does not support the target {target}")
        return device_of(target, f"{self._name} {self._version}".strip())

    def compile(self, request: Request) -> Compiled:
        with classified():
            model = _load(request)
            inputs = [value.name for value in model.graph.input]
            outputs = [value.name for value in model.graph.output]
            request.on_stage(Stage.CODEGEN)
            prepared = self._backend.prepare(model, _onnx_device(request.target), **request.options)

        def run(feed: Feed) -> list[Any]:
            return in_order(prepared.run([feed[name] for name in inputs if name in feed]), outputs)

        return _Function(run)


def in_order(given: Any, names: Sequence[str]) -> list[Any]:
    """A call's outputs as a list, whether they came as one, by name, or as a single array."""
    if isinstance(given, Mapping):
        return [given[name] for name in names]
    return [given] if hasattr(given, "shape") else list(given)


class _Function(Compiled):
    def __init__(self, function: Callable[[Feed], list[Any]]) -> None:
        self._function = function

    def run(self, feed: Feed) -> list[Any]:
        with classified():
            return self._function(feed)


def _onnx_device(target: str) -> str:
    """The interface knows two devices, and backends for AMD cards answer to the second."""
    return "CPU" if target == "cpu" else "CUDA"


def device_of(target: str, toolchain: str) -> Device:
    hardware = processor_name() if target == "cpu" else _gpu_name(target)
    return Device(target=target, hardware=hardware, toolchain=toolchain)


def _gpu_name(target: str) -> str:
    """Under the name that the project's compiler gives the card, so that rows compare."""
    import compiler

    try:
        return compiler.describe_target(target).hardware
    except compiler.Error as error:
        raise Refusal(error.category.value, str(error)) from error


def _load(request: Request) -> onnx.ModelProto:
    """The interface has no word for precision, so for fp16 the model itself is converted."""
    try:
        model: onnx.ModelProto = load_with_weights(request.path)
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise Refusal(Category.INVALID_MODEL, f"cannot read the model: {error}") from error
    if request.precision == "fp32":
        return model
    if request.precision != "fp16":
        raise Refusal(Category.UNSUPPORTED_TYPE, f"this engine has no {request.precision} mode")

    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    try:
        model = convert_float_to_float16(model, keep_io_types=True)
        OnnxModel.graph_topological_sort(model.graph)  # The converter appends its casts last.
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise Refusal(Category.UNSUPPORTED_TYPE, f"cannot convert to fp16: {error}") from error
    return model


@contextmanager
def classified() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        matches = (kind for kind, words in _CATEGORIES if re.search(words, message[:2000], re.I))
        raise Refusal(next(matches, Category.INTERNAL), message) from error
