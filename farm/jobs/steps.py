"""What runs inside a job's processes. Each step reports fields of `Result` as it learns them."""

import copy
import resource
import statistics
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import model_zoo
from farm import verdicts
from farm.engines import Compiled, Device, Feed, Refusal, Request, load_engine
from farm.jobs.job import Job
from farm.jobs.watch import Report, peak_bytes
from farm.results import Category, Shapes, Stage, Status

_FEWEST_SAMPLES = 3
_MOST_SAMPLES = 50
_SAMPLING_S = 1.0


@dataclass(frozen=True)
class Steps:
    job: Job
    zoo: model_zoo.Settings
    device: Device
    cores: int

    def fetch(self, report: Report) -> None:
        with failures_reported(report):
            model_zoo.pull(self.job.model, self.zoo)

    def reference(self, report: Report) -> None:
        """Fills the cache, so that the reference's time, memory and crashes are not the job's."""
        with failures_reported(report), model_zoo.fetch(self.job.model, self.zoo) as model:
            verdicts.expect(model, self.zoo, self.job.hints, threads=self.cores)

    def measure(self, report: Report, no_reference: str | None) -> None:
        with failures_reported(report), model_zoo.fetch(self.job.model, self.zoo) as model:
            report(model_sha256=model.sha256, stage=Stage.PARSE)
            compiled = self._compile(model, report)
            if not self.device.runnable:
                report(status=Status.COMPILED, stage=None, **_peak_memory())
            elif no_reference is None:
                self._check(model, compiled, report)
            else:
                # A model that hangs or exhausts the reference may do the same to the engine.
                feed = model_zoo.sample_feed(model, self.job.hints)
                report(stage=Stage.RUN)
                compiled.run(feed)
                report(stage=Stage.VERIFY)
                raise verdicts.NoReference(no_reference)

    def _compile(self, model: model_zoo.Model, report: Report) -> Compiled:
        job = self.job
        engine = load_engine(job.engine)
        request = Request(
            path=model.path,
            target=self.device.target,
            precision=job.precision,
            shapes=model_zoo.pinned_shapes(model, job.hints),
            threads=self.cores,
            cold=job.timed,
            skip_passes=job.skip_passes,
            verify_passes=job.verify_passes,
            on_stage=lambda stage: report(stage=stage),
        )
        start = perf_counter()
        compiled = engine.compile(request)
        seconds = perf_counter() - start
        report(compile_s=seconds if job.timed else None, **compiled.facts())
        return compiled

    def _check(self, model: model_zoo.Model, compiled: Compiled, report: Report) -> None:
        report(stage=Stage.VERIFY)
        expectation = verdicts.expect(model, self.zoo, self.job.hints, threads=self.cores)
        feeds = [case.feed for case in expectation.cases]
        shapes = tuple(map(_shapes, expectation.shapes))
        report(stage=Stage.RUN, shapes=shapes[0], checked_shapes=shapes)

        outputs, seconds = [], []
        for feed in feeds:
            start = perf_counter()
            given = compiled.run(feed)
            seconds.append(perf_counter() - start)
            # An engine may write its next outputs over these.
            outputs.append(copy.deepcopy(given))
        if self.job.timed and not self.device.simulated:
            samples = self._sample(compiled, feeds[0], seconds[0])
            report(latency_ms=round(statistics.median(samples), 9), latency_samples_ms=samples)

        report(stage=Stage.VERIFY, **compiled.facts(), **_peak_memory())
        verdict = verdicts.judge(expectation, outputs, self.job.precision, self.job.tolerance)
        report(**verdict.as_fields())

    def _sample(self, compiled: Compiled, feed: Feed, first_s: float) -> tuple[float, ...]:
        """For about a second; and a slow model must not time out because it was timed."""
        if first_s > self.job.timeout_s / 20:
            return (first_s * 1e3,)
        samples = compiled.benchmark(feed, _FEWEST_SAMPLES)
        affordable = int(_SAMPLING_S * 1e3 / max(statistics.median(samples), 1e-3))
        if (more := min(affordable, _MOST_SAMPLES) - len(samples)) >= _FEWEST_SAMPLES:
            samples += compiled.benchmark(feed, more)
        return tuple(float(f"{sample:.5g}") for sample in samples)


def _peak_memory() -> dict[str, int]:
    return {"peak_memory_bytes": peak_bytes(resource.getrusage(resource.RUSAGE_SELF))}


def _shapes(lists: dict[str, list[int]]) -> Shapes:
    return {name: tuple(shape) for name, shape in lists.items()}


@contextmanager
def failures_reported(report: Report) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        fields = _classify(error)
        if fields["category"] == Category.INTERNAL:
            traceback.print_exception(error.__cause__ if isinstance(error, Refusal) else error)
        report(**fields)


def _classify(error: Exception) -> dict[str, Any]:
    match error:
        case Refusal():
            status = Status.OOM if error.category == Category.OOM else Status.ERROR
            return {"status": status} | {key: told for key, told in vars(error).items() if told}
        case model_zoo.HintError():
            message = f"the settings in farm.toml do not fit the model: {error}"
            return _failure(Status.BAD_REFERENCE, Category.REFERENCE, message, stage=Stage.VERIFY)
        case model_zoo.FetchError():
            status = Status.INFRA if error.transient else Status.ERROR
            return _failure(status, error.category, str(error), stage=error.stage)
        case verdicts.NoReference():
            return _failure(Status.BAD_REFERENCE, Category.REFERENCE, str(error))
        case MemoryError():
            return _failure(Status.OOM, Category.OOM, f"out of memory: {error}")
    return _failure(Status.ERROR, Category.INTERNAL, f"{type(error).__name__}: {error}")


def _failure(status: Status, category: str, message: str, **more: str) -> dict[str, Any]:
    return {"status": status, "category": str(category), "message": message, **more}
