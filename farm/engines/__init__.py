"""What a sweep tests: the project's compiler, ONNX Runtime, or any `onnx.backend` module."""

from farm.engines.interface import Compiled, Device, Engine, Feed, Refusal, Request
from farm.results import OWN_ENGINE

__all__ = ["Compiled", "Device", "Engine", "Feed", "Refusal", "Request", "load_engine"]

ONNXRUNTIME = "onnxruntime"
FOREIGN_TARGETS = ("auto", "cpu", "cuda", "hip")


def load_engine(name: str) -> Engine:
    """Imports the engine, which may do anything: call it in a job's process."""
    if name == OWN_ENGINE:
        from farm.engines.own import OwnCompiler

        return OwnCompiler()

    from farm.engines.foreign import Backend, OnnxRuntime

    return OnnxRuntime() if name == ONNXRUNTIME else Backend(name)
