"""What `Options.dump` writes after the passes: kernel source, code objects and the launch plan."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from compiler.ir.dims import Dim
from compiler.ir.graph import Graph
from compiler.ir.text import format_graph
from compiler.ir.types import static
from compiler.plan import (
    STATUS,
    Block,
    Branch,
    Buffer,
    Host,
    Kernel,
    Launch,
    LaunchSequence,
    Plan,
    Reservation,
    Step,
)
from compiler.runtime.binding import slot_offsets
from compiler.schedule import Schedule
from compiler.schedule.spec import KernelSpec
from compiler.toolchains.sources import included_files
from compiler.toolchains.toolchain import CodeObject, Toolchain

_Json: TypeAlias = dict[str, Any]


def dump_graph(folder: Path, name: str, graph: Graph) -> None:
    _write(folder / f"{name}.txt", format_graph(graph).encode())


def dump_schedule(folder: Path, schedule: Schedule) -> None:
    """Each distinct kernel spec, with the ONNX nodes of every call of it."""
    calls: dict[KernelSpec, list[str]] = {}
    for call in schedule.calls():
        calls.setdefault(call.spec, []).append(f"# {', '.join(map(str, call.origins))}\n")
    text = "\n".join(f"{''.join(origins)}{spec}\n" for spec, origins in calls.items())
    _write(folder / "schedule.txt", text.encode())


def dump_sources(folder: Path, toolchain: Toolchain, kernels: Sequence[Kernel]) -> None:
    """With the headers, so that each file builds where it lies."""
    files = included_files(toolchain.source(kernels))
    files |= {f"{k.name}{toolchain.source_suffix}": toolchain.source([k]) for k in kernels}
    for name, text in files.items():
        _write(folder / "kernels" / name, text.encode())


def dump_code(folder: Path, toolchain: Toolchain, code: Sequence[CodeObject]) -> list[str]:
    names = [f"code/{number}{toolchain.image_suffix}" for number in range(len(code))]
    for name, each in zip(names, code, strict=True):
        _write(folder / name, each.image)
    return names


def dump_plan(
    folder: Path,
    toolchain: Toolchain,
    plan: Plan,
    weights: Collection[Buffer],
    code: Sequence[CodeObject],
) -> None:
    files = zip(dump_code(folder, toolchain, code), code, strict=True)
    document = {
        "architecture": toolchain.architecture.name,
        "toolchain": toolchain.description,
        "flags": toolchain.flags,
        "code": {name: list(each.kernels) for name, each in files},
        **describe_plan(plan, weights),
    }
    _write(folder / "plan.json", json.dumps(document, indent=1).encode())


def describe_plan(plan: Plan, weights: Collection[Buffer]) -> _Json:
    describer = _Describer(weights)
    return {**describer.block(plan.main), "buffers": list(describer.buffers.values())}


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _dim(dim: Dim) -> int | str:
    return dim if isinstance(dim, int) else repr(dim)


class _Describer:
    def __init__(self, weights: Collection[Buffer]) -> None:
        self.buffers: dict[Buffer, _Json] = {}
        self._weights = weights

    def block(self, block: Block) -> _Json:
        return {
            "inputs": self._numbers(block.params),
            "steps": [self._step(step) for step in block.steps],
            "outputs": self._numbers(block.results),
        }

    def _buffer(self, buffer: Buffer) -> _Json:
        place = "status" if buffer is STATUS else "weights" if buffer in self._weights else "own"
        described = {
            "id": len(self.buffers),
            "dtype": buffer.dtype.name,
            "shape": [_dim(dim) for dim in buffer.shape],
            "bytes": _dim(buffer.bytes),
            "place": place,
        }
        return self.buffers.setdefault(buffer, described)

    def _numbers(self, buffers: Sequence[Buffer]) -> list[int]:
        return [self._buffer(buffer)["id"] for buffer in buffers]

    def _step(self, step: Step) -> _Json:
        if isinstance(step, LaunchSequence):
            return self._sequence(step)
        edges = {"inputs": self._numbers(step.inputs), "outputs": self._numbers(step.outputs)}
        if isinstance(step, Host):
            return {"step": "host", **edges, "graph": format_graph(step.graph).splitlines()}
        if isinstance(step, Reservation):
            return {"step": "reserve", **edges, "lengths": [_dim(x.length) for x in step.reserves]}
        if isinstance(step, Branch):
            blocks = {"then": self.block(step.then), "otherwise": self.block(step.otherwise)}
            return {"step": "branch", **edges, "condition": _dim(step.condition), **blocks}
        control = {"trips": _dim(step.trips), "proceed": _dim(step.proceed)}
        return {"step": "repeat", **edges, **control, "body": self.block(step.body)}

    def _sequence(self, sequence: LaunchSequence) -> _Json:
        """Offsets are known where every size is."""
        launches = [self._launch(launch) for launch in sequence.launches]
        sizes = [static(buffer.bytes for buffer in slot) for slot in sequence.slots]
        known = [max(each) for each in sizes if each]
        offsets = slot_offsets(known) if len(known) == len(sizes) else [None] * (len(sizes) + 1)
        for number, slot in enumerate(sequence.slots):
            for buffer in slot:
                self._buffer(buffer).update(place="arena", slot=number, offset=offsets[number])
        return {"step": "stretch", "arena_bytes": offsets[-1], "launches": launches}

    def _launch(self, launch: Launch) -> _Json:
        buffers = [
            {"buffer": self._buffer(each)["id"], "written": each in launch.written}
            for each in launch.buffers
        ]
        return {
            "kernel": launch.kernel.name,
            "kind": launch.kernel.kind,
            "grid": [_dim(launch.blocks), 1, 1],
            "block": [launch.kernel.threads, 1, 1],
            "shared_bytes": launch.kernel.shared_bytes,
            "arguments": [*buffers, *({"int64": _dim(size)} for size in launch.sizes)],
            "origins": [str(origin) for origin in launch.origins],
        }
