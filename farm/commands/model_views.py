"""What the one-model commands print: facts, which are their JSON, and the same as text."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import compiler
from farm.jobs.job import DetailedResult
from farm.results import is_simulated
from farm.verdicts import Reference
from farm.verdicts.comparison import widened
from model_zoo import Array, Model, format_size
from reports.figures import counted, error_figure, figure
from reports.formats.document import Section, Tone
from reports.signatures import signature_key

Facts = dict[str, Any]

_FIRST_VALUES = 6
_MOST_ORIGINS = 4


def heading(name: str, program: "compiler.Program") -> Facts:
    return {
        "model": name,
        "target": program.target.name,
        "precision": program.precision,
        "hardware": program.target.hardware,
    }


def model_facts(model: Model, summary: "compiler.Summary") -> Facts:
    return {
        "model": model.name,
        "model_sha256": model.sha256,
        "bytes": model.size,
        "seeded": model.seeded,
        "opsets": {domain or "ai.onnx": version for domain, version in summary.opsets.items()},
        "inputs": _port_facts(summary.inputs),
        "outputs": _port_facts(summary.outputs),
        "operators": dict(sorted(summary.operators.items(), key=lambda item: (-item[1], item[0]))),
    }


def model_sections(facts: Facts) -> list[Section]:
    opsets = ", ".join(f"{domain} {version}" for domain, version in facts["opsets"].items())
    weights = ", seeded weights" * facts["seeded"]
    notes = [f"{format_size(facts['bytes'])}{weights}; {opsets}", f"sha256 {facts['model_sha256']}"]
    operators = [(name, str(count)) for name, count in facts["operators"].items()]
    nodes = counted(sum(facts["operators"].values()), "node")
    return [
        Section(facts["model"], notes, *_port_table(facts)),
        Section(nodes, header=("operator", "count"), rows=operators),
        *([Section("Imported graph", facts["graph"].splitlines())] if "graph" in facts else []),
    ]


def program_facts(name: str, program: "compiler.Program", seconds: float | None) -> Facts:
    return heading(name, program) | {
        "compile_s": seconds,
        "stage_seconds": dict(program.stage_seconds),
        "program_size": program.size_bytes,
        "code_hash": program.code_hash,
        "inputs": _port_facts(program.inputs),
        "outputs": _port_facts(program.outputs),
        "host_operators": list(program.host_operators),
        "missed_fast_paths": list(program.missed_fast_paths),
        "kernels": [
            {field: getattr(kernel, field) for field in _KERNEL_FIELDS}
            for kernel in program.kernels
        ],
    }


_KERNEL_FIELDS = ("name", "kind", "registers", "spills", "shared_bytes")


def program_sections(facts: Facts) -> list[Section]:
    kernels = facts["kernels"]
    notes = [
        f"{counted(len(kernels), 'kernel')}; {format_size(facts['program_size'])} of code and plan"
    ]
    if facts["compile_s"] is not None:
        stages = ", ".join(f"{stage} {figure(s)}" for stage, s in facts["stage_seconds"].items())
        notes.append(f"compiled in {figure(facts['compile_s'], ' s')} ({stages})")
    if facts["host_operators"]:
        notes.append(f"on the host: {', '.join(facts['host_operators'])}")
    notes += facts["missed_fast_paths"]
    if facts.get("saved"):
        notes.append(f"saved as {facts['saved']}")
    sections = [Section(_title(facts), notes, *_port_table(facts))]
    rows = [
        [str("-" if kernel[field] is None else kernel[field]) for field in _KERNEL_FIELDS]
        for kernel in kernels
        if kernel["registers"] is not None
    ]
    return sections + [Section("Kernels", header=_KERNEL_FIELDS, rows=rows)] * bool(rows)


def tensor_facts(tensors: Mapping[str, Array]) -> list[Facts]:
    return [
        {
            "name": name,
            "dtype": _dtype(tensor.dtype),
            "shape": tensor.shape,
            **_statistics(tensor),
            "first": [_plain(value) for value in tensor.flat[:_FIRST_VALUES].tolist()],
        }
        for name, tensor in tensors.items()
    ]


def run_sections(facts: Facts) -> list[Section]:
    rows = [
        (
            *(side[:-1], tensor["name"], tensor["dtype"], _shape(tensor["shape"])),
            *(figure(tensor[key]) for key in ("min", "mean", "max")),
            " ".join(f"{v:.4g}" if isinstance(v, float) else str(v) for v in tensor["first"]),
        )
        for side in ("inputs", "outputs")
        for tensor in facts[side]
    ]
    notes = [
        f"{tensor['name']} has {tensor['non_finite']:,} NaNs or infinities"
        for tensor in facts["outputs"]
        if tensor["non_finite"]
    ]
    header = ("", "name", "type", "shape", "min", "mean", "max", "first values")
    return [Section(_title(facts), notes, header, rows)]


def result_facts(result: DetailedResult) -> Facts:
    """Every field of a sweep's row, and `checks`. Those of a run are None, as there is no run."""
    from farm.store.queries import COLUMNS

    fields = dataclasses.asdict(result)
    failure = (
        fields[key] for key in ("model", "status", "stage", "category", "message", "blockers")
    )
    return dict.fromkeys(COLUMNS) | fields | {"signature": signature_key(*failure)}


def verdict_sections(result: DetailedResult) -> list[Section]:
    notes = (result.message or "").splitlines()
    if result.reference:
        reference = "our own ref target" if result.reference == Reference.SELF else result.reference
        notes.append(
            f"reference: {reference}; rule: {result.rule}; tolerance {result.tolerance:.3g}"
        )
    if result.weak_reference:
        notes.append(
            "The reference is weak: rounding moves its outputs nearly as far as other inputs do, "
            "so a pass says little."
        )
    rows = [
        (
            check["case"],
            " ".join(dict.fromkeys(map(_shape, check["shapes"].values()))),
            check["name"],
            error_figure(check["rel_error"]),
            error_figure(check["max_error"]),
            "-" if check["limit_used"] is None else f"{check['limit_used']:.2g}",
            "FAILED" if check["problem"] else "ok",
        )
        for check in result.checks
    ]
    header = ("case", "input shapes", "output", "RMS error", "largest", "of limit", "")
    tone = Tone.GOOD if result.status.ok else Tone.BAD
    title = f"{_title(vars(result))}: {result.status}"
    return [Section(title, notes, header if rows else (), rows, tone)]


def perf_sections(facts: Facts, top: int) -> list[Section]:
    samples = facts["latency_samples_ms"]
    total = sum(kernel["ms"] for kernel in facts["kernels"])
    notes = [
        ", ".join(f"{name} {_shape(shape)}" for name, shape in facts["shapes"].items()),
        f"{figure(facts['latency_ms'], ' ms')} a call: the median of {len(samples)}, "
        f"from {figure(min(samples))} to {figure(max(samples))}",
        f"{counted(len(facts['kernels']), 'launch', 'launches')}, {figure(total, ' ms')} "
        f"when timed one by one; {counted(facts['host_reads'], 'host read')}",
    ]
    if facts["peak_device_bytes"] is not None:
        notes.append(f"{format_size(facts['peak_device_bytes'])} of device memory")
    notes += facts["missed_fast_paths"]
    if is_simulated(facts["target"]):
        notes.append("These times are the simulator's and say nothing about the card.")

    def timed(rows: Sequence[Facts]) -> list[tuple[Facts, str, str]]:
        slowest = sorted(rows, key=lambda row: -row["ms"])
        return [(row, figure(row["ms"]), f"{row['ms'] / (total or 1):.1%}") for row in slowest]

    kernels = [
        (*times, row["kind"], row["name"], _origins(row["origins"]))
        for row, *times in timed(facts["kernels"])[: top or None]
    ]
    kinds = [(*times, row["kind"], str(row["launches"])) for row, *times in timed(facts["kinds"])]
    sections = [
        Section("Kernels", header=("ms", "share", "kind", "kernel", "ONNX nodes"), rows=kernels),
        Section("Totals by kind", header=("ms", "share", "kind", "launches"), rows=kinds),
    ]
    return [*(sections if kernels else []), Section(_title(facts), notes)]


def _title(facts: Facts) -> str:
    return f"{facts['model']} on {facts['target']} ({facts['hardware']}) at {facts['precision']}"


def _port_facts(ports: "Sequence[compiler.Port]") -> list[Facts]:
    return [
        {
            "name": port.name,
            "kind": str(port.kind),
            "dtype": _dtype(port.dtype),
            "shape": port.shape,
            "required": port.required,
        }
        for port in ports
    ]


def _port_table(facts: Facts) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
    return ("", "name", "type", "shape"), [
        (
            side[:-1] if port["required"] else "default",
            port["name"],
            port["dtype"] if port["kind"] == "tensor" else f"{port['kind']} of {port['dtype']}",
            _shape(port["shape"]),
        )
        for side in ("inputs", "outputs")
        for port in facts[side]
    ]


def _shape(shape: Sequence[int | str] | None) -> str:
    if shape is None:
        return "any"
    separator = "x" if all(isinstance(size, int) for size in shape) else " x "
    return separator.join(map(str, shape)) or "scalar"


def _dtype(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "OSU" else dtype.name


def _statistics(tensor: Array) -> Facts:
    numbers = np.empty(0) if tensor.dtype.kind in "OSU" else widened(tensor).real
    finite = numbers[np.isfinite(numbers)]
    figures = (
        (finite.min(), (finite / finite.size).sum(), finite.max()) if finite.size else [None] * 3
    )
    named = dict(zip(("min", "mean", "max"), figures, strict=True))
    return named | {"non_finite": numbers.size - finite.size}


def _plain(value: object) -> object:
    """JSON has no NaN, infinity or complex number."""
    is_json = isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)


def _origins(origins: Sequence[str]) -> str:
    more = len(origins) - _MOST_ORIGINS
    return ", ".join(origins[:_MOST_ORIGINS]) + f" and {more} more" * (more > 0)
