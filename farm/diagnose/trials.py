"""Running variations of one job."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import model_zoo
from farm.diagnose.cutting import Submodel
from farm.errors import FarmError
from farm.jobs import Job, Supervisor
from farm.jobs.messages import Share
from farm.results import Result, Status
from reports.signatures import Cause, causes

Tell = Callable[[str], None]
"""Takes a line of progress."""


class Runner(Protocol):
    def run(self, job: Job) -> Result: ...


def causes_of(result: Result, *, located: bool = False) -> list[Cause]:
    """Trials look for no first wrong node, so its operator counts only with `located`."""
    blockers = [{"category": each.category, "message": each.message} for each in result.blockers]
    failure = (result.stage, result.category, result.message, blockers)
    return causes(result.model, result.status, *failure, result.operator if located else None)


def shows(result: Result, cause: Cause) -> bool:
    return any(each.signature == cause.signature for each in causes_of(result))


def works(result: Result) -> bool:
    return result.status.ok or result.status is Status.BAD_REFERENCE


def checked(result: Result) -> Result:
    if result.status is Status.INFRA:
        raise FarmError(f"cannot run {result.model}: {result.message}")
    return result


@dataclass
class Trials:
    job: Job
    settings: model_zoo.Settings
    scratch: Path
    tell: Tell
    _whole: Runner
    _submodels: Runner
    count: int = 0

    @property
    def _plain(self) -> Job:
        return replace(self.job, timed=False, locate_s=0, dataset=None)

    def run(self, **changes: Any) -> Result:
        """The job itself, with some of its fields changed."""
        self.count += 1
        return checked(self._whole.run(replace(self._plain, **changes)))

    def run_submodel(self, submodel: Submodel, **changes: Any) -> Result:
        """The job on another model, which brings its own inputs."""
        self.count += 1
        folder = self.scratch / "submodel"
        shutil.rmtree(folder, ignore_errors=True)
        model = model_zoo.resolve_one(str(submodel.save(folder)))
        job = replace(self._plain, model=model, hints=model_zoo.InputHints(), batch=None, **changes)
        return checked(self._submodels.run(job))


def _supervisor(settings: model_zoo.Settings) -> Supervisor:
    return Supervisor(Share(zoo=settings))


@contextmanager
def open_trials(
    job: Job,
    settings: model_zoo.Settings,
    tell: Tell,
    runner: Callable[[model_zoo.Settings], AbstractContextManager[Runner]] = _supervisor,
) -> Iterator[Trials]:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="farm-diagnose-")))
        # The references of submodels that are seen once would crowd the models out of the cache.
        passing = replace(settings, cache=scratch / "cache")
        whole = stack.enter_context(runner(settings))
        submodels = stack.enter_context(runner(passing))
        yield Trials(job, settings, scratch, tell, whole, submodels)
