"""What a sweep tests: the project's compiler, ONNX Runtime, OpenVINO, or a user's module."""

import importlib
import sys
from typing import Any

from farm.engines.interface import Compiled, Device, Engine, Feed, Refusal, Request
from farm.results import OWN_ENGINE, Category

__all__ = ["Compiled", "Device", "Engine", "Feed", "Refusal", "Request", "load_engine"]

ONNXRUNTIME = "onnxruntime"
OPENVINO = "openvino"
FOREIGN_TARGETS = ("auto", "cpu", "cuda", "hip")


def load_engine(name: str) -> Engine:
    """Imports the engine, which may do anything: call it in a job's process."""
    if name == OWN_ENGINE:
        from farm.engines.own import OwnCompiler

        return OwnCompiler()

    from farm.engines.custom import CustomEngine
    from farm.engines.foreign import Backend, OnnxRuntime
    from farm.engines.openvino import OpenVino

    if name == ONNXRUNTIME:
        return OnnxRuntime()
    if name == OPENVINO:
        return OpenVino()
    module, _, attribute = name.partition(":")
    imported = importlib.import_module(module)
    found: Any = getattr(imported, attribute, None) if attribute else imported
    package_version = getattr(sys.modules[module.partition(".")[0]], "__version__", "")
    if hasattr(found, "prepare"):
        return Backend(name, found, package_version)
    if hasattr(found, "compile"):
        return CustomEngine(name, found, getattr(found, "__version__", package_version))
    raise Refusal(
        Category.TOOLCHAIN, f"the engine {name} has no prepare(model, device) or compile(request)"
    )
