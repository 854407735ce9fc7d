"""An engine that is written for the farm, to the protocol of docs/engines.md."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from farm.engines.foreign import classified, device_of, in_order
from farm.engines.interface import Compiled, Device, Engine, Feed, Refusal, Request
from farm.results import Category, KernelTime, Stage

# The attributes that a program may have, each with its field of `Result` and its type.
_FACTS = {
    "code_hash": ("code_hash", str),
    "size_bytes": ("program_size", int),
    "peak_device_bytes": ("peak_device_bytes", int),
}


class CustomEngine(Engine):
    def __init__(self, name: str, implementation: Any, version: str) -> None:
        self._implementation = implementation
        self._toolchain = f"{name} {version}".strip()

    def describe(self, target: str) -> Device:
        apart = bool(getattr(self._implementation, "compiles_without_device", False))
        device = self._device("cpu" if target == "auto" else target)
        return replace(device, compiles_without_device=apart)

    def _device(self, target: str) -> Device:
        if not hasattr(self._implementation, "device_name"):
            return device_of(target, self._toolchain)
        with classified():
            hardware = self._implementation.device_name(target)
        if not hardware:
            raise Refusal(Category.DEVICE, f"{self._toolchain} has no device for {target}")
        return Device(target=target, hardware=str(hardware), toolchain=self._toolchain)

    def compile(self, request: Request) -> Compiled:
        request.on_stage(Stage.CODEGEN)
        with classified():
            return _Program(self._implementation.compile(request), request.outputs)


class _Program(Compiled):
    def __init__(self, program: Any, outputs: Sequence[str]) -> None:
        self._program = program
        self._outputs = outputs
        self.warm_up_calls = int(getattr(program, "warm_up_calls", 0))

    def run(self, feed: Feed) -> list[Any]:
        with classified():
            return in_order(self._program.run(dict(feed)), self._outputs)

    def run_timed(self, feed: Feed) -> tuple[list[Any], float]:
        if not hasattr(self._program, "run_timed"):
            return super().run_timed(feed)
        with classified():
            outputs, ms = self._program.run_timed(dict(feed))
            return in_order(outputs, self._outputs), _milliseconds(ms, "run_timed")

    def kernel_times(self, feed: Feed) -> list[KernelTime]:
        if not hasattr(self._program, "kernel_times"):
            return []
        with classified():
            return list(map(_kernel_time, self._program.kernel_times(dict(feed))))

    def facts(self) -> dict[str, Any]:
        with classified():
            return {
                field: kind(value)
                for attribute, (field, kind) in _FACTS.items()
                if (value := _value_of(self._program, attribute)) is not None
            }


def _value_of(program: Any, attribute: str) -> Any:
    """A method's text would have its address in it, and so would differ for equal code."""
    value = getattr(program, attribute, None)
    return value() if callable(value) else value


def _kernel_time(launch: Mapping[str, Any]) -> KernelTime:
    nodes = launch.get("nodes") or ()
    return KernelTime(
        name=str(launch["name"]),
        kind=str(launch.get("kind") or ""),
        ms=_milliseconds(launch["ms"], "kernel_times"),
        launches=1,
        nodes=(nodes,) if isinstance(nodes, str) else tuple(map(str, nodes)),
    )


def _milliseconds(value: Any, method: str) -> float:
    if not 0 <= (ms := float(value)) < math.inf:
        raise ValueError(f"{method} gave {value!r} as a time in milliseconds")
    return ms
