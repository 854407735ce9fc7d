"""What a job needs from an engine."""

import copy
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from farm.results import Blocker, KernelTime, Stage, is_simulated

Feed = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Device:
    """What a target means on one machine."""

    target: str
    hardware: str
    runnable: bool = True
    toolchain: str | None = None
    driver: str | None = None
    compiles_without_device: bool = False
    """Whether the engine leaves the GPU alone until it has called `Request.before_device`."""

    @property
    def simulated(self) -> bool:
        return is_simulated(self.target)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What to compile. A user's engine gets it too, so docs/engines.md lists its fields."""

    path: Path
    target: str
    precision: str
    shapes: Mapping[str, Sequence[int]] | None
    threads: int
    cold: bool
    skip_passes: frozenset[str]
    verify_passes: bool
    on_stage: Callable[[Stage], None]
    outputs: Sequence[str] = ()
    """The names of the model's outputs, in order."""
    options: Mapping[str, Any] = field(default_factory=dict)
    tune: bool = False
    before_device: Callable[[], None] | None = None
    """Where jobs share a GPU: waits until this one may load its program."""


@dataclass
class Refusal(Exception):
    """A failure that the engine could classify."""

    category: str
    message: str
    stage: str | None = None
    operator: str | None = None
    node: str | None = None
    pass_name: str | None = None
    blockers: tuple[Blocker, ...] = ()

    def __str__(self) -> str:
        return self.message


class Compiled(ABC):
    warm_up_calls = 0
    """How many calls on placed inputs it takes until a call's time is typical."""

    @abstractmethod
    def run(self, feed: Feed) -> list[Any]: ...

    def run_timed(self, feed: Feed) -> tuple[list[Any], float]:
        """The outputs of a call, and the milliseconds that it took."""
        start = perf_counter()
        outputs = self.run(feed)
        return outputs, (perf_counter() - start) * 1e3

    def kernel_times(self, feed: Feed) -> list[KernelTime]:
        """Each launch of one call, if the engine can tell."""
        return []

    def place(self, feed: Feed) -> dict[str, Any]:
        """A copy of the inputs, in the memory from which timed calls read them."""
        return copy.deepcopy(dict(feed))

    def overwrite(self, placed: dict[str, Any], feed: Feed) -> None:
        """Put other values of the same shapes into placed inputs, at the same addresses."""
        for name, value in feed.items():
            if isinstance(placed.get(name), np.ndarray):
                np.copyto(placed[name], value)
            else:
                placed[name] = copy.deepcopy(value)

    def restore(self, placed: dict[str, Any], feed: Feed) -> None:
        """Undo what a call has written over its placed inputs, as an in-place engine may."""
        for name, value in feed.items():
            if isinstance(value, np.ndarray) and not np.array_equal(placed[name], value):
                np.copyto(placed[name], value)

    def to_host(self, outputs: list[Any]) -> list[Any]:
        """The outputs of a call on placed inputs, in host memory."""
        return outputs

    def facts(self) -> dict[str, Any]:
        """Fields of `Result` that this engine can tell, as they stand now."""
        return {}


class Engine(ABC):
    @abstractmethod
    def describe(self, target: str) -> Device: ...

    @abstractmethod
    def compile(self, request: Request) -> Compiled: ...


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
