"""What the farm costs a job, and its pace on a GPU.

python benchmarks/sweep.py [overhead] [scaling] [memory]
python benchmarks/sweep.py pace --models FOLDER [--target cuda] [--every 4] [--rows FILE]

Run it on a quiet machine with two cores or more. `memory` runs 5,500 jobs.

`pace` sweeps FOLDER with an empty cache, and prints the seconds a job, how busy the GPU and the
cores were, and every job that did not pass. It then sweeps every fourth model again with one job at
a time, and compares the latencies. For the zoo's pace, FOLDER needs 50 models or more, spread over
the zoo's families and sizes, without test data. Further flags go to the first sweep.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import onnx
import psutil
from onnx import TensorProto, helper

from farm.jobs import machine
from farm.sweep.display import outcome

ZOO_JOBS = 4650

# It does nothing but spend processor time, so whatever else a job takes is the farm's.
ENGINE = """
import os, time

class Negate:
    def run(self, inputs):
        return [-inputs[0]]

def prepare(model, device):
    until = time.process_time() + float(os.environ["WORK_S"])
    while time.process_time() < until:
        pass
    return Negate()
"""


def write_models(folder: Path, count: int) -> None:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (2, 8)) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    folder.mkdir()
    for number in range(count):
        onnx.save(model, folder / f"m{number}.onnx")


def sweep(jobs: int, workers: int, work_s: float = 0.0) -> tuple[float, int]:
    """Seconds from one result to the next, and the most bytes that the driver held."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_models(folder / "models", jobs)
        (folder / "engine.py").write_text(ENGINE)
        flags = f"--engine engine.py --precision fp32 --cores 1 --workers {workers} --format json"
        with (folder / "rows").open("w") as rows:
            process = subprocess.Popen(
                [sys.executable, "-m", "farm", "sweep", "models", "--db", "db", *flags.split()],
                cwd=folder,
                env=os.environ | {"FARM_CACHE": str(folder / "cache"), "WORK_S": str(work_s)},
                stdout=rows,
                stderr=subprocess.PIPE,
                text=True,
            )
        assert process.stderr
        arrivals, peak = [], 0
        for line in process.stderr:
            if f"/{jobs} " in line:
                arrivals.append(time.perf_counter())
                if len(arrivals) % 50 == 0:
                    with suppress(psutil.Error, ValueError):
                        drivers = psutil.Process(process.pid).children()
                        peak = max(peak, *(driver.memory_info().rss for driver in drivers))
        assert process.wait() == 0
        statuses = [row["status"] for row in json.loads((folder / "rows").read_text())]
        assert statuses == ["pass"] * jobs
    steady = arrivals[2 * workers - 1 :]  # Past the start of each worker, and the one reference.
    return (steady[-1] - steady[0]) / (len(steady) - 1), peak


def overhead() -> None:
    print(f"overhead: {sweep(100, workers=1)[0]:.3f} s a job")


def scaling() -> None:
    one, two = (sweep(24, workers, work_s=1.0)[0] for workers in (1, 2))
    print(f"scaling: {one:.2f} s a job with one worker, {two:.2f} s with two: {one / two:.2f}x")


def memory() -> None:
    few, many = (sweep(jobs, workers=2)[1] / 1e6 for jobs in (500, 5000))
    print(f"memory: the driver holds {few:.0f} MB for 500 jobs and {many:.0f} MB for 5,000")


def gpu_percent() -> float | None:
    """The share of the last moment in which a kernel ran on the first GPU."""
    if shutil.which("nvidia-smi"):
        query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        return float(subprocess.check_output(["nvidia-smi", *query]).split()[0])
    files = sorted(Path("/sys/class/drm").glob("card*/device/gpu_busy_percent"))
    return float(files[0].read_text()) if files else None


def watched_sweep(folder: Path, *arguments: str) -> tuple[list[dict], float, list[float]]:
    """The rows, the seconds that the whole command took, and samples of the GPU's use."""
    command = [sys.executable, "-m", "farm", "sweep", *arguments, "--format", "json"]
    environment = os.environ | {"FARM_CACHE": str(folder / "cache"), "FARM_DB": str(folder / "db")}
    start, samples = time.perf_counter(), []
    with (
        (folder / "rows").open("w") as rows,
        subprocess.Popen(command, env=environment, stdout=rows) as process,
    ):
        while process.returncode is None:
            samples.append(gpu_percent())
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=1)
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"the sweep exited with {process.returncode}")
    return json.loads((folder / "rows").read_text()), seconds, [s for s in samples if s is not None]


def print_pace(rows: list[dict], seconds: float, gpu: list[float], cores_percent: float) -> None:
    def mean(values) -> str:
        present = [value for value in values if value is not None]
        return f"{statistics.fmean(present):.2f}" if present else "not measured"

    each, longest = seconds / len(rows), max(row["duration_s"] or 0 for row in rows)
    print(f"{len(rows)} jobs on {rows[0]['hardware']} with {len(machine.usable_cores())} cores")
    print(f"references: {dict(Counter(row['reference'] for row in rows))}")
    print(f"pace: {each:.2f} s a job; {seconds:.0f} s in all, and {longest:.0f} s for the longest")
    print(f"the zoo's {ZOO_JOBS:,} jobs at that pace: {each * ZOO_JOBS / 60:.0f} min")
    print(f"percent busy: the GPU {mean(gpu)}, the cores {cores_percent:.0f}")
    loads = ((row["stage_seconds"] or {}).get("load") for row in rows)
    print(
        f"mean seconds: job {mean(row['duration_s'] for row in rows)}, "
        f"compile {mean(row['compile_s'] for row in rows)}, load {mean(loads)}"
    )
    failed = [row for row in rows if row["status"] != "pass"]
    print(f"{len(rows) - len(failed)} of {len(rows)} jobs pass")
    for row in failed:
        print(f"  {row['model']} {row['precision']}: {row['status']}: {outcome(row)}", flush=True)


def print_disturbance(together: list[dict], alone: list[dict]) -> None:
    quiet = {(row["model"], row["precision"]): row["latency_ms"] for row in alone}
    ratios = [
        row["latency_ms"] / quiet[job]
        for row in together
        if row["latency_ms"] and quiet.get(job := (row["model"], row["precision"]))
    ]
    if not ratios:
        print("latency: no job was timed in both sweeps")
        return
    distances = [abs(ratio - 1) for ratio in ratios]
    print(
        f"latency beside one job at a time, over {len(ratios)} jobs: median ratio "
        f"{statistics.median(ratios):.3f}, median difference {statistics.median(distances):.1%}, "
        f"largest {max(distances):.1%}"
    )


def pace(options: argparse.Namespace, flags: list[str]) -> None:
    common = [options.models, "--target", options.target]
    with tempfile.TemporaryDirectory() as name:
        psutil.cpu_percent(percpu=True)
        rows, seconds, gpu = watched_sweep(Path(name), *common, *flags)
        by_core = psutil.cpu_percent(percpu=True)
        print_pace(rows, seconds, gpu, statistics.fmean(by_core[n] for n in machine.usable_cores()))
        if options.rows:
            options.rows.write_text(json.dumps(rows))
        by_latency = sorted(rows, key=lambda row: row["latency_ms"] or 0)
        models = list(dict.fromkeys(row["model"] for row in by_latency if row["latency_ms"]))
        if chosen := models[:: options.every]:
            names = ["--name", ",".join(chosen), "--workers", "1", "--locate-timeout", "0"]
            print_disturbance(rows, watched_sweep(Path(name), *common, *names)[0])


def main() -> None:
    costs = {each.__name__: each for each in (overhead, scaling, memory)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("benchmarks", nargs="*", metavar="NAME", help=f"{', '.join(costs)} or pace")
    parser.add_argument("--models", metavar="FOLDER")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--every", type=int, default=4)
    parser.add_argument("--rows", type=Path, help="a file for the first sweep's rows")
    options, flags = parser.parse_known_args()
    if options.benchmarks == ["pace"] and options.models:
        pace(options, flags)
    elif flags or not set(options.benchmarks) <= set(costs):
        parser.error(f"give some of {', '.join(costs)}; or pace with --models")
    else:
        for chosen in options.benchmarks or costs:
            costs[chosen]()


if __name__ == "__main__":
    main()
