"""What a job needs from an engine."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from farm.results import Blocker, Stage

Feed = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Device:
    """What a target means on one machine."""

    target: str
    hardware: str
    runnable: bool = True
    toolchain: str | None = None
    driver: str | None = None

    @property
    def simulated(self) -> bool:
        return self.target.startswith("sim:")


@dataclass(frozen=True, kw_only=True)
class Request:
    path: Path
    target: str
    precision: str
    shapes: Mapping[str, Sequence[int]] | None
    threads: int
    cold: bool
    skip_passes: frozenset[str]
    verify_passes: bool
    on_stage: Callable[[Stage], None]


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
    @abstractmethod
    def run(self, feed: Feed) -> list[Any]: ...

    def benchmark(self, feed: Feed, repeats: int) -> list[float]:
        """Milliseconds for each call. The feed has been run before."""
        samples = []
        for _ in range(repeats):
            start = perf_counter()
            self.run(feed)
            samples.append((perf_counter() - start) * 1e3)
        return samples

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
