"""How long a sweep will take, and how much it will download and store."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import model_zoo
from farm.cluster import gpus
from farm.cluster.division import GPU_TARGETS, divide_cores, divide_gpus, usual_jobs_per_gpu
from farm.config import Config
from farm.jobs import Job, machine
from farm.results import OWN_ENGINE, Status
from farm.store import Run
from farm.sweep.plan import History, guessed_seconds, last_of

_FEWEST_TO_SCALE = 5
_OF_THE_PACE = ("address", "workers", "jobs_per_gpu", "cores")


@dataclass(frozen=True)
class Durations:
    seconds: Mapping[int, float]
    """By the job's number."""
    measured: int
    """How many of them are the job's own last duration, and not a guess from its size."""

    @classmethod
    def of(cls, jobs: Mapping[int, Job], history: History) -> "Durations":
        """Guesses are scaled to fit the jobs that have run, and so to machine and engine."""
        lasts = {number: last_of(job, history) for number, job in jobs.items()}
        known = {n: last[1] for n, last in lasts.items() if last and _tells_a_duration(*last)}
        ratios = [seconds / guessed_seconds(jobs[number]) for number, seconds in known.items()]
        scale = statistics.median(ratios) if len(ratios) >= _FEWEST_TO_SCALE else 1
        guessed = {number: scale * guessed_seconds(job) for number, job in jobs.items()}
        return cls(guessed | known, len(known))


def _tells_a_duration(status: Status, seconds: float) -> bool:
    return status is not Status.INFRA and seconds > 0


def wall_seconds(durations: Iterable[float], at_once: int) -> float:
    """The longest jobs start first, so all lanes end at about the same time."""
    seconds = [*durations, 0]
    return max(sum(seconds) / max(at_once, 1), *seconds)


def jobs_at_once(config: Config, runs: Sequence[Run]) -> int:
    """As in the last run with the same settings. Otherwise as on this machine, with one GPU."""
    for options in (run.options for run in reversed(runs)):
        same = all(options.get(key) == getattr(config, key) for key in _OF_THE_PACE)
        if same and config.target in ("auto", options.get("target")) and "at_once" in options:
            return int(options["at_once"])
    cpus = len(machine.usable_cores())
    if _uses_a_gpu(config):
        per_gpu = config.jobs_per_gpu or usual_jobs_per_gpu(config.engine[0], config.workers, 1)
        per_gpu = 1 if config.tune else per_gpu
        division = divide_gpus(cpus, 1, machine.usable_memory(), config.cores, per_gpu)
    else:
        division = divide_cores(cpus, config.cores, config.workers)
    fit = max(division.workers * division.lanes, 1)
    return config.workers if config.address and config.workers else min(fit, config.workers or fit)


def _uses_a_gpu(config: Config) -> bool:
    if config.target == "auto":
        return tuple(config.engine) == (OWN_ENGINE,) and gpus.any_visible()
    return config.target in GPU_TARGETS


def _downloads(models: Iterable[model_zoo.ModelRef], zoo: model_zoo.Settings) -> dict[str, int]:
    lacking = (m for m in models if m.download_size and not model_zoo.is_cached(m, zoo))
    return {model.name: model.download_size for model in lacking}


@dataclass(frozen=True)
class Storage:
    """For this machine's cache. References, which are small beside most models, are left out."""

    downloads: Mapping[str, int]
    """By model, for those that the cache lacks."""
    disk_bytes: int
    """By how much the cache grows."""
    evicts: bool
    """Whether the cache reaches its limit, so that a later sweep downloads some models again."""

    @classmethod
    def of(cls, models: Sequence[model_zoo.ModelRef], zoo: model_zoo.Settings) -> "Storage":
        if not (needed := sum(model_zoo.cache_growth(model, zoo) for model in models)):
            return cls({}, 0, False)
        cache = model_zoo.Cache(zoo)
        used = sum(entry.size for entry in cache.entries())
        room = max(cache.limit(used) - used, 0)
        return cls(_downloads(models, zoo), min(needed, room), needed > room)

    def __str__(self) -> str:
        download, disk = map(model_zoo.format_size, (sum(self.downloads.values()), self.disk_bytes))
        if not (self.disk_bytes or self.evicts):
            return f"{download} to download"
        full = ", after which it evicts the least recently used" * self.evicts
        return f"{download} to download; the cache grows by {disk}{full}"


class Forecast:
    """What is left of a sweep. It learns from each result how far off the estimates are."""

    def __init__(self, jobs: Mapping[int, Job], history: History, zoo: model_zoo.Settings) -> None:
        models = {job.model.name: job.model for job in jobs.values()}
        self._jobs = jobs
        self._left = dict(Durations.of(jobs, history).seconds)
        self._downloads = _downloads(models.values(), zoo)
        # As if a few jobs had taken as long as expected, so that one odd result moves it little.
        usual = statistics.fmean([*self._left.values(), 1])
        self._expected = self._taken = _FEWEST_TO_SCALE * usual

    def finish(self, number: int, seconds: float | None) -> None:
        expected = self._left.pop(number)
        self._downloads.pop(self._jobs[number].model.name, None)
        if seconds:
            self._expected += expected
            self._taken += seconds

    def seconds_left(self, running: Mapping[int, float], at_once: int) -> float:
        """`running` has the seconds that each started job has taken so far."""
        scale = self._taken / self._expected
        left = (max(scale * each - running.get(n, 0), 0) for n, each in self._left.items())
        return wall_seconds(left, at_once)

    def describe(self, running: Mapping[int, float], at_once: int) -> str:
        text = f"about {spelled(self.seconds_left(running, at_once))} left"
        if download := sum(self._downloads.values()):
            text += f", {model_zoo.format_size(download)} to download"
        return text


def spelled(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes < 2:
        return f"{max(round(seconds), 1)} s"
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
