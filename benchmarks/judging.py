"""What judging adds to a sweep whose references are cached.

python benchmarks/judging.py [--precisions P,P] [SOURCE ...]      the default is `starter`

Each job's steps run in this process, on one core. Judging is the step that looks up the reference,
and the job's `verify` stage. Times are processor seconds, the C compiler's included.
"""

import argparse
import os
from collections import Counter
from functools import partial
from typing import Any

import model_zoo
from farm.config import Config
from farm.engines import load_engine
from farm.jobs.steps import Steps
from farm.results import OWN_ENGINE, Stage
from farm.sweep.plan import make_job


def processor_seconds() -> float:
    return sum(os.times()[:4])


def seconds_by_stage(steps: Steps) -> tuple[Counter[str], str]:
    """Also the job's status."""
    seconds: Any = Counter()
    row: dict[str, Any] = {"stage": Stage.VERIFY}
    steps.reference(lambda **_: None)  # Fills the cache.
    start = processor_seconds()

    def report(**fields: Any) -> None:
        nonlocal start
        now = processor_seconds()
        seconds[row["stage"]] += now - start
        row.update(fields)
        start = now

    steps.reference(report)
    report(stage=Stage.FETCH)
    steps.measure(report, no_reference=None)
    return seconds, row["status"]


def describe(seconds: Counter[str]) -> str:
    judging = seconds[Stage.VERIFY]
    rest = seconds.total() - judging
    return f"judging adds {judging:.2f} s to {rest:.2f} s, or {judging / rest:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="*", default=["starter"], metavar="SOURCE")
    parser.add_argument("--precisions", type=partial(str.split, sep=","), default=["fp32", "fp16"])
    options = parser.parse_args()
    zoo, device = model_zoo.Settings.from_environment(), load_engine(OWN_ENGINE).describe("cpu")
    total: Counter[str] = Counter()
    for model in sorted(model_zoo.resolve(options.sources), key=lambda model: model.size):
        for precision in options.precisions:
            job = make_job(Config(target="cpu"), model, precision, OWN_ENGINE)
            seconds, status = seconds_by_stage(Steps(job, zoo, device, cores=1))
            print(f"{model.name} {precision}: {status}; {describe(seconds)}", flush=True)
            total += seconds
    print(f"In all, {describe(total)}")


if __name__ == "__main__":
    main()
