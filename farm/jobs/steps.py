"""What runs inside a job's processes. Each step reports fields of `Result` as it learns them."""

import resource
import statistics
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import model_zoo
from farm import verdicts
from farm.engines import Compiled, Device, Refusal, Request, load_engine
from farm.jobs import tasks
from farm.jobs.calls import Calls, make_calls
from farm.jobs.gpu_access import GpuAccess
from farm.jobs.job import Job
from farm.jobs.messages import Wait
from farm.jobs.profiles import profile
from farm.jobs.watch import Report, peak_bytes, waiting
from farm.results import Category, Stage, Status

# A call is slow, and is repeated only once, if the time limit allows fewer than this many.
_AFFORDABLE_CALLS = 20


def expectation_of(
    job: Job,
    model: model_zoo.Model,
    zoo: model_zoo.Settings,
    threads: int | None = None,
    minimal: bool = False,
) -> verdicts.Expectation:
    """A job with a batch size runs at the shapes that the model is usually timed at, but for it."""
    usual = verdicts.expect(model, zoo, job.hints, threads=threads, minimal=minimal)
    shapes = usual.shapes[0]
    if job.batch is None or (wanted := model_zoo.with_batch(model, shapes, job.batch)) == shapes:
        return usual
    hints = replace(job.hints, shapes=[wanted])
    return verdicts.expect(model, zoo, hints, threads=threads, minimal=minimal)


@dataclass(frozen=True)
class Steps:
    job: Job
    zoo: model_zoo.Settings
    device: Device
    cores: int
    minimal_reference: bool = False
    """As `minimal` for `verdicts.expect`."""
    gpu: GpuAccess | None = None
    """Where other jobs may want the same GPU."""

    @property
    def shares_gpu(self) -> bool:
        """Whether other jobs may use the GPU while this one compiles. Tuning times kernels."""
        return self.device.compiles_without_device and self.job.tree is None and not self.job.tune

    def fetch(self, report: Report) -> None:
        with failures_reported(report):
            model_zoo.pull(self.job.model, self.zoo)

    def inspect(self, report: Report) -> None:
        with failures_reported(report), self.model() as model:
            report(fixed_batch=not model_zoo.open_batch_axes(model))

    def reference(self, report: Report) -> None:
        """Fills the cache, so that the reference's time, memory and crashes are not the job's."""
        with failures_reported(report), self.model() as model:
            minimal = replace(self, minimal_reference=True).expect(model)
            report(reference=minimal.reference)  # The job can go on even if the rest fails.
            verdicts.quick_floor(expectation := self.expect(model), self.job.precision)
            if dataset := self._dataset(expectation):
                tasks.reference_classes(dataset, expectation)

    def measure(self, report: Report, no_reference: str | None) -> None:
        with self._until_the_end(report), failures_reported(report), self.model() as model:
            exporter = model.skeleton.producer_name or None
            report(model_sha256=model.sha256, exporter=exporter, stage=Stage.PARSE)
            report(fixed_batch=not model_zoo.open_batch_axes(model))
            compiled = self.compile(model, report)
            if not self.device.runnable:
                report(status=Status.COMPILED, stage=None, **_peak_memory())
            elif no_reference is None:
                self._check(model, compiled, report)
            else:
                # A model that hangs or exhausts the reference may do the same to the engine.
                feed = model_zoo.sample_feed(model, self.job.hints)
                report(stage=Stage.RUN)
                with self._alone(report):
                    compiled.run(feed)
                report(stage=Stage.VERIFY)
                raise verdicts.NoReference(no_reference)

    @contextmanager
    def model(self) -> Iterator[model_zoo.Model]:
        with (
            model_zoo.fetch(self.job.model, self.zoo) as model,
            verdicts.unchanged(model, self.zoo),
        ):
            yield model

    @contextmanager
    def _alone(self, report: Report) -> Iterator[None]:
        if self.gpu is None:
            yield
            return
        self.gpu.run(report)
        try:
            yield
        finally:
            self.gpu.pause()

    @contextmanager
    def _until_the_end(self, report: Report) -> Iterator[None]:
        yield
        if self.gpu is not None:
            self.gpu.end(report)

    def expect(self, model: model_zoo.Model) -> verdicts.Expectation:
        return expectation_of(self.job, model, self.zoo, self.cores, self.minimal_reference)

    def compile(self, model: model_zoo.Model, report: Report) -> Compiled:
        job, path = self.job, model.path.absolute()
        if job.tree is not None:
            job.tree.enter(job.engine)
        engine = load_engine(job.engine)
        loading = _Loading(self.gpu, report) if self.gpu and self.shares_gpu else None
        request = Request(
            path=path,
            target=self.device.target,
            precision=job.precision,
            shapes=model_zoo.pinned_shapes(model, job.hints),
            threads=self.cores,
            cold=job.timed,
            skip_passes=job.skip_passes,
            verify_passes=job.verify_passes,
            on_stage=lambda stage: report(stage=stage),
            outputs=model.output_names,
            options=job.engine_options,
            tune=job.tune,
            before_device=loading.begin if loading else None,
        )
        start = perf_counter()
        compiled = engine.compile(request)
        end = loading.finish() if loading else perf_counter()
        facts = compiled.facts()
        if loading is not None:
            facts["stage_seconds"] = loading.apart(facts.get("stage_seconds", {}))
        report(compile_s=end - start if job.timed else None, **facts)
        return compiled

    def _check(self, model: model_zoo.Model, compiled: Compiled, report: Report) -> None:
        report(stage=Stage.VERIFY)
        job, expectation = self.job, self.expect(model)
        shapes = expectation.shapes
        report(stage=Stage.RUN, shapes=shapes[0], checked_shapes=shapes)
        batch = model_zoo.batch_of(model, shapes[0])
        report(batch=batch)

        with self._alone(report):
            calls = self._run(compiled, expectation, batch, report)

        report(stage=Stage.VERIFY)
        verdict = verdicts.judge(
            expectation,
            calls.first,
            job.precision,
            job.tolerance,
            calls.later,
            while_measuring=lambda: waiting(report, Wait.REFERENCE),
        )
        report(**verdict.as_fields())
        if job.detailed:
            report(checks=verdict.checks(expectation.cases))

    def _run(
        self, compiled: Compiled, expectation: verdicts.Expectation, batch: int, report: Report
    ) -> Calls:
        """All that needs the device."""
        timed = self.job.timed and not self.device.simulated
        slow_s = self.job.timeout_s / _AFFORDABLE_CALLS
        calls = make_calls(compiled, expectation.cases, timed=timed, slow_s=slow_s)
        if samples := tuple(calls.samples_ms):
            latency_ms = round(statistics.median(samples), 9)
            throughput = float(f"{batch * 1e3 / latency_ms:.6g}") if latency_ms else None
            report(latency_ms=latency_ms, latency_samples_ms=samples, throughput=throughput)

        facts = compiled.facts()
        facts.pop("stage_seconds", None)  # The compile has reported them.
        report(**facts, **_peak_memory())
        if len(samples) > 1:
            report(kernel_times=profile(compiled, compiled.place(expectation.cases[0].feed)))
        if dataset := self._dataset(expectation):
            reference = tasks.reference_classes(dataset, expectation)
            report(**tasks.score(dataset, lambda feed: compiled.run(feed)[0], reference))
        return calls

    def _dataset(self, expectation: verdicts.Expectation) -> tasks.Dataset | None:
        if self.job.dataset is None:
            return None
        batch = model_zoo.batch_of(expectation.model, expectation.shapes[0])
        return tasks.Dataset.load(Path(self.job.dataset), expectation.model, batch)


class _Loading:
    """The end of a compile on a shared GPU.

    How long it takes depends on the other jobs, so it is no part of the compile time.
    """

    def __init__(self, gpu: GpuAccess, report: Report) -> None:
        self._gpu, self._report = gpu, report
        self._asked = self._began = self._ended = 0.0

    def begin(self) -> None:
        if not self._asked:
            self._asked = perf_counter()
            self._gpu.load(self._report)
            self._began = perf_counter()

    def finish(self) -> float:
        """Returns when the work on the cores ended."""
        self.begin()  # An engine may load its program only when it is first called.
        self._ended = perf_counter()
        self._gpu.pause()
        return self._asked

    def apart(self, stage_seconds: Mapping[str, float]) -> dict[str, float]:
        """The compile's stages, with loading as one of its own and the wait in none."""
        seconds = {**stage_seconds, "load": self._ended - self._began}
        if Stage.CODEGEN in seconds:
            seconds[Stage.CODEGEN] = max(seconds[Stage.CODEGEN] - (self._ended - self._asked), 0)
        return seconds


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
