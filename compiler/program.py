"""A compiled model, as its users see it."""

import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import During, Stage
from compiler.ir.graph import Graph, Node
from compiler.ir.signature import Kind, Port
from compiler.ir.types import STRING
from compiler.locks import cached_property
from compiler.plan import Host
from compiler.runtime.dlpack import Importer
from compiler.runtime.engine import Engine
from compiler.saved import file
from compiler.saved.compiled import Compiled, kernels_of

# The first call grows the arena, the next binds sequences to it, and the last records graphs.
_GPU_WARM_UP_CALLS = 3
_RUNNING = During(Stage.RUN)


@dataclass(frozen=True)
class KernelInfo:
    """The figures are None where the kernel runs on a CPU."""

    name: str
    kind: str
    registers: int | None
    spills: int | None
    shared_bytes: int | None


@dataclass(frozen=True)
class KernelTime:
    name: str
    kind: str
    ms: float
    origins: tuple[str, ...]
    """The ONNX nodes that the launch computes."""


class Program:
    """Comes from `compile` or `load`. It runs every shape that the model allows, on any thread."""

    def __init__(self, compiled: Compiled, engine: Engine, stage_seconds: dict[str, float]) -> None:
        self.inputs = compiled.signature.inputs
        self.outputs = compiled.signature.outputs
        self.target = compiled.target
        self.precision = compiled.precision
        self.code_hash = compiled.code_hash
        self.stage_seconds = stage_seconds
        self.missed_fast_paths = compiled.missed_fast_paths
        """The compiler's notes: a sentence for each fast path that it could not take, with why."""
        self.notes: dict[str, str] = {}
        """The user's own, which are saved and loaded with the program."""
        self._compiled = compiled
        self._signature = compiled.signature
        self._engine = engine
        self._may_stay_on_device = [flag for port in self.outputs for flag in _device_flags(port)]

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """The outputs, in the model's order. If any input is on the GPU, they stay there too."""
        with _RUNNING:
            results = self._engine.run(self._arguments(feed), self._may_stay_on_device)
            return self._signature.results(results)

    def to_device(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The feed with its tensors copied to the GPU. Without a GPU they stay NumPy arrays."""
        with _RUNNING:
            arguments = iter(self._arguments(feed))
            placed = dict(feed)
            for port in self.inputs:
                # A sequence or an optional has several arguments, and stays on the host.
                argument, *_ = [next(arguments) for _ in range(port.parts)]
                if port.kind is Kind.TENSOR and isinstance(argument, np.ndarray):
                    placed[port.name] = self._engine.to_device(argument)
            return placed

    def benchmark(self, feed: Mapping[str, Any], repeats: int = 10) -> list[float]:
        """Milliseconds of wall clock for each call, after a warm-up, with data on the device."""
        placed = self.to_device(feed)
        samples = []
        warm_up = _GPU_WARM_UP_CALLS if self.target.gpu else 1
        for _ in range(warm_up + repeats):
            started = time.perf_counter()
            self.run(placed)
            samples.append((time.perf_counter() - started) * 1e3)
        return samples[warm_up:]

    def profile(self, feed: Mapping[str, Any]) -> list[KernelTime]:
        """The time of each launch in one call, after a warm-up."""
        placed = self.to_device(feed)
        self.run(placed)
        with _RUNNING:
            return [
                KernelTime(each.kernel.name, each.kernel.kind, ms, tuple(map(str, each.origins)))
                for each, ms in self._engine.profile(self._arguments(placed))
            ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, whole or not at all. Raises `OSError` if it cannot."""
        file.write(Path(path), self._compiled, self._engine, self.notes)

    @property
    def compile_count(self) -> int:
        """Kernels compiled or loaded so far. All of them are, before the first run."""
        return len(self.kernels)

    @cached_property
    def kernels(self) -> tuple[KernelInfo, ...]:
        body = self._compiled.body
        resources = {name: r for each in self._compiled.code for name, r in each.kernels.items()}
        infos = []
        for kernel in [] if isinstance(body, Graph) else kernels_of(body.main):
            if used := resources[kernel.name]:
                shared = used.shared_bytes + kernel.shared_bytes
                infos.append(
                    KernelInfo(kernel.name, kernel.kind, used.registers, used.spills, shared)
                )
            else:
                infos.append(KernelInfo(kernel.name, kernel.kind, None, None, None))
        return tuple(infos)

    @cached_property
    def host_operators(self) -> tuple[str, ...]:
        """The ONNX operators that have no kernel, and that NumPy evaluates on every target."""
        nodes = (node for node in self._host_nodes() if _has_no_kernel(node))
        return tuple(sorted({node.origin.operator for node in nodes if node.origin}))

    @cached_property
    def size_bytes(self) -> int:
        """What the code and the plan take in a saved file."""
        return file.size_without_weights(self._compiled, self._engine)

    @property
    def peak_device_bytes(self) -> int | None:
        """The most GPU memory that it has held, weights included. None without a GPU."""
        return self._engine.gpu.peak_bytes if self._engine.gpu else None

    @property
    def host_reads(self) -> int:
        """How often, in the last run, the host waited for a size or a condition."""
        return self._engine.host_reads

    def __repr__(self) -> str:
        return f"<Program for {self.target.name} at {self.precision}, {self.compile_count} kernels>"

    def _host_nodes(self) -> Iterator[Node]:
        body = self._compiled.body
        if isinstance(body, Graph):
            yield from body.walk()
        else:
            for step in body.main.walk():
                if isinstance(step, Host):
                    yield from step.graph.walk()

    def _arguments(self, feed: Mapping[str, Any]) -> list[Any]:
        """One for each of the graph's parameters: a NumPy array, or a `Tensor` on the GPU."""
        importer = Importer(self._engine.gpu, self.target.name)
        return self._signature.arguments(feed, importer.adopt)


def _device_flags(port: Port) -> list[bool]:
    """For each of the arrays that stand for the port, whether it can be on a device."""
    is_pair = port.is_packed or port.key_dtype is not None
    return [False] * (port.parts - 1) + [not is_pair and port.dtype != STRING]


def _has_no_kernel(node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    has_strings = bool(node.inputs) and any(value.dtype == STRING for value in values)
    return node.op.host_only or (has_strings and not node.op.regions)
