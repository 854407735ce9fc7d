"""What runs inside a job's processes. Each step reports fields of `Result` as it learns them."""

import resource
import statistics
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import model_zoo
from farm import verdicts
from farm.engines import Compiled, Device, Refusal, Request, load_engine
from farm.jobs.calls import make_calls
from farm.jobs.job import Job
from farm.jobs.watch import Report, peak_bytes
from farm.results import Category, Stage, Status

# A call is slow, and is repeated only once, if the time limit allows fewer than this many.
_AFFORDABLE_CALLS = 20


@dataclass(frozen=True)
class Steps:
    job: Job
    zoo: model_zoo.Settings
    device: Device
    cores: int
    minimal_reference: bool = False
    """As `minimal` for `verdicts.expect`."""

    def fetch(self, report: Report) -> None:
        with failures_reported(report):
            model_zoo.pull(self.job.model, self.zoo)

    def reference(self, report: Report) -> None:
        """Fills the cache, so that the reference's time, memory and crashes are not the job's."""
        with failures_reported(report), self._model() as model:
            minimal = replace(self, minimal_reference=True)._expect(model)
            report(reference=minimal.reference)  # The job can go on even if the rest fails.
            verdicts.noise_floor(self._expect(model), self.job.precision)

    def measure(self, report: Report, no_reference: str | None) -> None:
        with failures_reported(report), self._model() as model:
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

    @contextmanager
    def _model(self) -> Iterator[model_zoo.Model]:
        with (
            model_zoo.fetch(self.job.model, self.zoo) as model,
            verdicts.unchanged(model, self.zoo),
        ):
            yield model

    def _expect(self, model: model_zoo.Model) -> verdicts.Expectation:
        return verdicts.expect(
            model, self.zoo, self.job.hints, threads=self.cores, minimal=self.minimal_reference
        )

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
        job, expectation = self.job, self._expect(model)
        shapes = expectation.shapes
        report(stage=Stage.RUN, shapes=shapes[0], checked_shapes=shapes)

        timed = job.timed and not self.device.simulated
        slow_s = job.timeout_s / _AFFORDABLE_CALLS
        calls = make_calls(compiled, expectation.cases, timed=timed, slow_s=slow_s)
        if samples := tuple(calls.samples_ms):
            report(latency_ms=round(statistics.median(samples), 9), latency_samples_ms=samples)

        report(stage=Stage.VERIFY, **compiled.facts(), **_peak_memory())
        verdict = verdicts.judge(
            expectation, calls.first, job.precision, job.tolerance, calls.later
        )
        report(**verdict.as_fields())
        if job.detailed:
            report(checks=verdict.checks(expectation.cases))


def _peak_memory() -> dict[str, int]:
    return {"peak_memory_bytes": peak_bytes(resource.getrusage(resource.RUSAGE_SELF))}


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
            return {"status": status} | {key: value for key, value in vars(error).items() if value}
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
