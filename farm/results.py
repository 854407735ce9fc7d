"""What a job leaves behind. The names of `Result`'s fields are the store's and the JSON's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

OWN_ENGINE = "compiler"

Shapes = Mapping[str, tuple[int, ...]]


def is_simulated(target: str) -> bool:
    """A simulator's times say nothing about the card."""
    return target.startswith("sim:")


class Status(StrEnum):
    PASS = "pass"
    COMPILED = "compiled"
    INACCURATE = "inaccurate"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OOM = "oom"
    BAD_REFERENCE = "bad_reference"
    INFRA = "infra"

    @property
    def ok(self) -> bool:
        return self in (Status.PASS, Status.COMPILED)


class Stage(StrEnum):
    FETCH = "fetch"
    PARSE = "parse"
    OPTIMIZE = "optimize"
    CODEGEN = "codegen"
    RUN = "run"
    VERIFY = "verify"


class Category(StrEnum):
    INVALID_MODEL = "invalid_model"
    UNSUPPORTED_OPERATOR = "unsupported_operator"
    UNSUPPORTED_ATTRIBUTE = "unsupported_attribute"
    UNSUPPORTED_TYPE = "unsupported_type"
    SHAPE = "shape"
    LIMIT = "limit"
    TOOLCHAIN = "toolchain"
    DEVICE = "device"
    MISMATCH = "mismatch"
    NON_FINITE = "non_finite"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OOM = "oom"
    DOWNLOAD = "download"
    INTERNAL = "internal"
    REFERENCE = "reference"
    """No reference could say what the outputs should be."""
    NODE = "node"
    """The node or its worker died, froze or cannot run jobs."""
    DISK = "disk"


@dataclass(frozen=True)
class Blocker:
    """One of the reasons for which a model was refused."""

    category: str
    message: str
    operator: str | None = None
    node: str | None = None


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    registers: int | None
    spills: int | None
    shared_bytes: int | None


@dataclass(frozen=True)
class KernelTime:
    """The time that one call spends in one kernel, on behalf of some ONNX nodes."""

    name: str
    kind: str
    ms: float
    launches: int
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class OutputError:
    """One output of the model, at its worst over all data sets."""

    name: str
    passed: bool
    rel_error: float | None


@dataclass(frozen=True, kw_only=True)
class Result:
    model: str
    target: str
    precision: str
    engine: str = OWN_ENGINE
    hardware: str
    series_batch: int = 1
    """The `--batch` size whose series the row is in. It is 1 for a job that was given none."""

    status: Status
    stage: str | None = None
    """A `Stage`. Imported rows may have others."""
    category: str | None = None
    """A `Category`. Imported rows may have others."""
    message: str | None = None
    operator: str | None = None
    node: str | None = None
    """The ONNX node at fault. The machine is `host`."""
    pass_name: str | None = None
    blockers: tuple[Blocker, ...] = ()
    signal: str | None = None
    log: str | None = None
    """The last of what a failed job printed."""

    compile_s: float | None = None
    stage_seconds: Mapping[str, float] = field(default_factory=dict)
    latency_ms: float | None = None
    latency_samples_ms: tuple[float, ...] = ()
    kernel_times: tuple[KernelTime, ...] = ()
    batch: int | None = None
    """The items in a timed call."""
    fixed_batch: bool | None = None
    throughput: float | None = None
    """Items a second."""
    cores: int | None = None
    peak_memory_bytes: int | None = None
    peak_device_bytes: int | None = None

    rel_error: float | None = None
    outputs: tuple[OutputError, ...] = ()
    reference: str | None = None
    weak_reference: bool | None = None
    rule: str | None = None
    tolerance: float | None = None
    rules_version: int | None = None
    """The version of the rules that gave the verdict. Reports read None as version 1."""

    top1: float | None = None
    """The share of the user's labelled items whose label has the highest score."""
    top5: float | None = None
    agreement: float | None = None
    """The share of those items on which the reference picks the same class."""
    dataset_sha256: str | None = None

    shapes: Shapes | None = None
    """Of the inputs that were timed."""
    checked_shapes: tuple[Shapes, ...] = ()
    """Every set of input shapes that the one compiled program ran."""
    program_size: int | None = None
    recompiles: int | None = None
    spills: int | None = None
    kernels: tuple[Kernel, ...] = ()
    host_operators: tuple[str, ...] = ()
    code_hash: str | None = None
    tuned: bool | None = None
    """Whether its kernels were chosen by timing them. Reports read None as False."""

    source: str | None = None
    """A SOURCE that names this model alone."""
    model_sha256: str | None = None
    tags: tuple[str, ...] = ()
    exporter: str | None = None
    """The model's `producer_name`."""
    host: str | None = None
    toolchain: str | None = None
    driver: str | None = None
    attempts: int | None = None
    duration_s: float | None = None
