"""From settings to the list of jobs, in the order in which they should start."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import model_zoo
from farm.config import Config
from farm.errors import FarmError, UsageError
from farm.files import strip_weights
from farm.jobs import Job
from farm.results import Status

History = Mapping[tuple[str, str], tuple[Status, float]]
"""By model and precision, the last status and duration."""

# Only to rank a model that has never run among those that have.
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


def make_job(config: Config, model: model_zoo.ModelRef, precision: str) -> Job:
    settings = config.model(model.name)
    return Job(
        model=model,
        target=config.target,
        precision=precision,
        engine=config.engine,
        hints=model_zoo.InputHints(
            shapes=settings.shapes, values=settings.values, ranges=settings.ranges
        ),
        tolerance=settings.tolerance.get(precision),
        timeout_s=settings.timeout or config.timeout,
        memory_bytes=settings.memory,
    )


def plan_jobs(config: Config, models: Sequence[model_zoo.ModelRef], history: History) -> list[Job]:
    """Long models first, so that none is left to run alone at the end; a model's jobs together."""
    jobs = [
        make_job(config, model, precision)
        for model in models
        for precision in config.precision
        if _wanted(history.get((model.name, precision)), config.last_status)
    ]
    seconds: defaultdict[str, float] = defaultdict(float)
    for job in jobs:
        _, took = history.get((job.model.name, job.precision), (None, 0.0))
        seconds[job.model.name] += took or job.model.size / _BYTES_PER_SECOND
    return sorted(jobs, key=lambda job: -seconds[job.model.name])


def _wanted(last: tuple[Status, float] | None, statuses: Sequence[str]) -> bool:
    if not statuses:
        return True
    if last is None:
        return "new" in statuses
    return last[0] in statuses or ("failed" in statuses and not last[0].ok)
