"""What passes between a `Supervisor` and its process, beside jobs and results."""

from dataclasses import dataclass, field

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
    """Whether jobs wait until no other has their cores and their GPU."""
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


@dataclass(frozen=True)
class Progress:
    stage: Stage
    waiting: bool = False
    """For cores or a GPU that another sweep holds."""
