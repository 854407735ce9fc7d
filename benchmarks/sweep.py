"""What the farm costs a job, how it scales with workers, and how its driver's memory grows.

python benchmarks/sweep.py [overhead] [scaling] [memory]

Run it on a quiet machine with two cores or more. `memory` runs 5,500 jobs.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import onnx
import psutil
from onnx import TensorProto, helper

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


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (overhead, scaling, memory)}
    for chosen in sys.argv[1:] or benchmarks:
        benchmarks[chosen]()
