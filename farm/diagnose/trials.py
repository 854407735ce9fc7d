"""Running variations of one job."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import model_zoo
from farm.diagnose.cutting import Submodel
from farm.errors import FarmError
from farm.jobs import Job, Supervisor
from farm.jobs.messages import Share
from farm.results import Result, Status
from reports.signatures import Cause, causes

Tell = Callable[[str], None]
"""Takes a line of progress."""


def causes_of(result: Result) -> list[Cause]:
    blockers = [{"category": each.category, "message": each.message} for each in result.blockers]
    failure = (result.stage, result.category, result.message, blockers)
    return causes(result.model, result.status, *failure)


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
    _whole: Supervisor
    _submodels: Supervisor
    count: int = 0

    def run(self, **changes: Any) -> Result:
        """The job itself, with some of its fields changed."""
        self.count += 1
        return checked(self._whole.run(replace(self.job, timed=False, **changes)))

    def run_submodel(self, submodel: Submodel, **changes: Any) -> Result:
        """The job on another model, which brings its own inputs."""
        self.count += 1
        folder = self.scratch / "submodel"
        shutil.rmtree(folder, ignore_errors=True)
        model = model_zoo.resolve_one(str(submodel.save(folder)))
        job = replace(self.job, model=model, hints=model_zoo.InputHints(), timed=False, **changes)
        return checked(self._submodels.run(job))


@contextmanager
def open_trials(job: Job, settings: model_zoo.Settings, tell: Tell) -> Iterator[Trials]:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="farm-diagnose-")))
        # The references of submodels that are seen once would crowd the models out of the cache.
        passing = replace(settings, cache=scratch / "cache")
        whole = stack.enter_context(Supervisor(Share(zoo=settings)))
        submodels = stack.enter_context(Supervisor(Share(zoo=passing)))
        yield Trials(job, settings, scratch, tell, whole, submodels)
