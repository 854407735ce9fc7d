"""OpenVINO, on the CPU."""

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from farm.engines.foreign import classified, device_of
from farm.engines.interface import Compiled, Device, Engine, Feed, Refusal, Request
from farm.results import Category, Stage

# Without this hint, OpenVINO computes in bf16 on the processors that have it.
_PRECISION_HINTS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_SOURCE_LINE = re.compile(r"(Exception from|Check '.*' failed at) \S+:")


class OpenVino(Engine):
    def __init__(self) -> None:
        # OpenVINO reports each import to its makers, unless this module cannot be imported.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        self._openvino = importlib.import_module("openvino")

    def describe(self, target: str) -> Device:
        if target not in ("auto", "cpu"):
            raise Refusal(Category.DEVICE, f"openvino runs on cpu, not on {target}")
        return device_of("cpu", f"openvino {self._openvino.__version__}")

    def compile(self, request: Request) -> Compiled:
        properties = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": request.threads,
            "INFERENCE_PRECISION_HINT": _PRECISION_HINTS[request.precision],
            **request.options,
        }
        with classified(), _cause_first():
            core = self._openvino.Core()
            model = core.read_model(request.path)
            request.on_stage(Stage.CODEGEN)
            return _Model(core.compile_model(model, "CPU", properties))


class _Model(Compiled):
    warm_up_calls = 1

    def __init__(self, compiled: Any) -> None:
        self._request = compiled.create_infer_request()
        # OpenVINO drops the inputs that no node reads.
        self._inputs = {name for port in compiled.inputs for name in port.get_names()}

    def run(self, feed: Feed) -> list[Any]:
        with classified(), _cause_first():
            used = {name: value for name, value in feed.items() if name in self._inputs}
            return list(self._request.infer(used).to_tuple())


@contextmanager
def _cause_first() -> Iterator[None]:
    """OpenVINO's messages all begin with its source lines, which would give them one signature."""
    try:
        yield
    except RuntimeError as error:
        if lacking := re.search(r"No conversion rule found for operations: (.*)", str(error)):
            operators = re.sub(r"-\d+\b", "", lacking[1])
            message = f"unsupported operators: {operators}"
            raise Refusal(Category.UNSUPPORTED_OPERATOR, message) from error
        lines = (line for line in str(error).splitlines() if not _SOURCE_LINE.fullmatch(line))
        raise RuntimeError("\n".join(lines).strip() or str(error)) from error
