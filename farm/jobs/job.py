"""A job: one model, one target, one precision."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from farm.config import DEFAULT_TIMEOUT_S
from farm.jobs.trees import Tree
from farm.results import OWN_ENGINE, Category, Result, Stage, Status
from farm.verdicts import RULES_VERSION
from model_zoo import InputHints, ModelRef
from reports.paired import Timing


@dataclass(frozen=True, kw_only=True)
class DetailedResult(Result):
    checks: Sequence[Mapping[str, Any]] = ()
    """Each output on each input. `farm verify` prints them, and the store does not keep them."""


@dataclass(frozen=True, kw_only=True)
class Duplicate(Result):
    """No result: the model's batch is fixed, and the job at the first batch size stands for it."""


@dataclass(frozen=True, kw_only=True)
class PairedResult(Result):
    """The candidate's result, with the base's."""

    base: Result
    timing: Timing | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    model: ModelRef
    target: str = "cpu"
    precision: str = "fp32"
    engine: str = OWN_ENGINE
    engine_options: Mapping[str, Any] = field(default_factory=dict)
    tree: Tree | None = None
    """Where the engine is imported from, if not from where it is installed."""
    batch: int | None = None
    first_batch: bool = True
    """Whether this is the one of a model's jobs that runs if the model's batch is fixed."""
    dataset: str | None = None
    """A file of labelled items, for task accuracy."""
    locate_s: float = 0
    """The time to spend on finding the first wrong node."""
    hints: InputHints = field(default_factory=InputHints)
    tolerance: float | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S
    memory_bytes: int | None = None
    """None: a share of the machine's."""
    timed: bool = True
    """Off: kernels may come from the cache, and neither compile time nor latency is measured."""
    tune: bool = False
    skip_passes: frozenset[str] = frozenset()
    verify_passes: bool = False
    detailed: bool = False
    """Whether the result is a `DetailedResult`."""

    def result(self, **fields: Any) -> Result:
        known: dict[str, Any] = {
            "model": self.model.name,
            "source": self.model.source,
            "model_sha256": self.model.sha256,
            "target": self.target,
            "precision": self.precision,
            "engine": self.engine,
            "series_batch": self.batch or 1,
            "batch": self.batch,
            "tags": self.model.tags,
            "rules_version": RULES_VERSION,
            "tuned": self.tune,
        }
        return (DetailedResult if self.detailed else Result)(**(known | fields))

    def lost(self, message: str, *, stage: Stage, hardware: str, host: str) -> Result:
        """The result when whatever ran the job has gone."""
        return self.result(
            status=Status.INFRA,
            stage=stage,
            category=Category.NODE,
            message=message,
            hardware=hardware,
            host=host,
        )

    def to_json(self) -> dict[str, Any]:
        """Kept for `--resume`, so a new field needs a default."""
        return vars(self) | {
            "model": self.model.to_json(),
            "hints": dataclasses.asdict(self.hints),
            "skip_passes": sorted(self.skip_passes),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        hints = stored["hints"]
        decoded: dict[str, Any] = {
            "model": ModelRef.from_json(stored["model"]),
            "hints": InputHints(
                shapes=tuple(map(_tuples, hints["shapes"])),
                values=hints["values"],
                ranges=_tuples(hints["ranges"]),
            ),
            "skip_passes": frozenset(stored["skip_passes"]),
        }
        return cls(**{**stored, **decoded})


@dataclass(frozen=True, kw_only=True)
class PairedJob(Job):
    """A job of `farm check`. Its own `tree` is the candidate."""

    base: Tree
    budget_s: float
    """For timed calls, on both sides together."""
    threshold: float
    force_timing: bool

    def side(self, tree: Tree | None) -> Job:
        """The job for a verdict on one side. Timing and locating come later, where needed."""
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(Job)}
        return dataclasses.replace(Job(**fields), tree=tree, timed=False, locate_s=0)


def _tuples(lists: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(values) for name, values in lists.items()}
