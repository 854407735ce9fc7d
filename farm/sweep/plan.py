"""From settings to the list of jobs, in the order in which they should start."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path

import model_zoo
from farm.config import Config
from farm.errors import FarmError, UsageError
from farm.files import strip_weights
from farm.jobs import Job
from farm.results import OWN_ENGINE, Status

History = Mapping[tuple[str, str, str, int | None], tuple[Status, float]]
"""The last status and duration of each job, as `Store.latest` gives them."""

# A rough guess at the duration of a job that has never run.
_SECONDS_OF_ANY_JOB = 2.0
_BYTES_PER_SECOND = 20e6


@contextmanager
def zoo_errors() -> Iterator[None]:
    try:
        yield
    except model_zoo.SourceError as error:
        raise UsageError(str(error)) from None
    except model_zoo.FetchError as error:
        raise FarmError(str(error)) from None


def zoo_settings(config: Config) -> model_zoo.Settings:
    with zoo_errors():
        return model_zoo.Settings.from_environment(
            cache=config.cache,
            limit=config.cache_limit,
            mirror=config.mirror,
            offline=config.offline,
            strip_weights=strip_weights,
        )


def select_models(config: Config) -> list[model_zoo.ModelRef]:
    with zoo_errors():
        every = model_zoo.resolve(config.sources, zoo_settings(config))
    chosen = model_zoo.Filter(
        names=config.name,
        exclude=config.exclude,
        tags=config.tag,
        min_opset=config.min_opset,
        max_opset=config.max_opset,
        min_size=config.min_size,
        max_size=config.max_size,
    ).apply(every)
    if not chosen:
        raise UsageError(f"the filters leave none of the {len(every):,} models")
    return chosen


def make_job(
    config: Config, model: model_zoo.ModelRef, precision: str, engine: str, batch: int | None = None
) -> Job:
    settings = config.model(model.name)
    return Job(
        model=model,
        target=config.target,
        precision=precision,
        engine=engine,
        engine_options=config.engine_option,
        tune=config.tune and engine == OWN_ENGINE,
        batch=batch,
        dataset=str(settings.dataset.absolute()) if settings.dataset else None,
        locate_s=config.locate_timeout,
        hints=model_zoo.InputHints(
            shapes=settings.shapes, values=settings.values, ranges=settings.ranges
        ),
        tolerance=settings.tolerance.get(precision),
        timeout_s=settings.timeout or config.timeout,
        memory_bytes=settings.memory,
    )


def plan_jobs(config: Config, models: Sequence[model_zoo.ModelRef], history: History) -> list[Job]:
    """Long models first, so that none is left to run alone at the end; a model's jobs together."""
    batches: Sequence[int | None] = sorted(config.batch) or [None]
    every = (
        replace(make_job(config, *setup, batch), first_batch=batch == batches[0])
        for setup in product(models, config.precision, config.engine)
        for batch in batches
    )
    jobs = [job for job in every if _wanted(last_of(job, history), config.last_status)]
    for dataset in {job.dataset for job in jobs if job.dataset}:
        if not Path(dataset).is_file():
            raise UsageError(f"the dataset {dataset} is not a file")
    seconds: defaultdict[str, float] = defaultdict(float)
    for job in jobs:
        _, took = last_of(job, history) or (None, 0.0)
        seconds[job.model.name] += took or guessed_seconds(job)
    return sorted(jobs, key=lambda job: -seconds[job.model.name])


def last_of(job: Job, history: History) -> tuple[Status, float] | None:
    setup = job.model.name, job.precision, job.engine
    return history.get((*setup, None)) or history.get((*setup, job.batch or 1))


def guessed_seconds(job: Job) -> float:
    return _SECONDS_OF_ANY_JOB + job.model.size / _BYTES_PER_SECOND


def _wanted(last: tuple[Status, float] | None, statuses: Sequence[str]) -> bool:
    if not statuses:
        return True
    if last is None:
        return "new" in statuses
    return last[0] in statuses or ("failed" in statuses and not last[0].ok)
