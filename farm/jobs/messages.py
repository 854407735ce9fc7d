"""What passes between a `Supervisor` and its process, beside jobs and results."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import model_zoo
from farm.jobs.trees import Tree
from farm.results import Stage, Status


@dataclass(frozen=True, kw_only=True)
class Share:
    """What the jobs of one supervisor may use."""

    zoo: model_zoo.Settings = field(default_factory=model_zoo.Settings.from_environment)
    cores: int | None = None
    """None: all."""
    gpu: str | None = None
    """The one GPU that jobs see, as the vendor's runtime numbers them."""
    exclusive: bool = False
    """Whether jobs wait until no other has their cores. They always take turns on their GPU."""
    locks: Path | None = None
    """The folder in which jobs take their locks. None: one in the cache."""
    jobs_at_once: int = 1
    """How many supervisors divide the machine's memory."""


@dataclass(frozen=True)
class Describe:
    engine: str
    target: str
    trees: tuple[Tree, ...] = ()
    """Where the engine is imported from. The first in which it works gives the answer."""


@dataclass(frozen=True)
class Unusable:
    """Why the engine cannot work for the target here."""

    status: Status
    category: str
    message: str


class Wait(StrEnum):
    CORES = "waiting for cores or memory"
    GPU = "waiting for the GPU"
    REFERENCE = "waiting for the reference"


@dataclass(frozen=True)
class Progress:
    stage: Stage = Stage.FETCH
    waiting: Wait | None = None
    preparing: bool = True
    """Whether it is still at the download or the reference, which a model's jobs share."""


@dataclass(frozen=True)
class Lost:
    """The supervisor of a job has died or frozen."""

    why: str
