"""The four detectors at fp16 beside eager PyTorch, on one NVIDIA GPU in one run.

    python benchmarks/detectors.py REPLICAS [--models A,B] [--profile]

REPLICAS is a folder that replicas.py has filled. Height and width stay symbolic. Each timed call is
given an image that was not seen before, so the counts of boxes are new too; `again` repeats one
image. A time is the median wall clock around a synchronised call, with data on the device.

A box of ONNX Runtime's at fp32 is matched if the result has one with the same label whose corners
are within 2 pixels. Needs torch and torchvision.
"""

import argparse
import collections
import fcntl
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import replicas
import torch

import compiler

MODELS = "retinanet-resnext50,ssd-vgg16,faster-rcnn,mask-rcnn"
WARM_UP, TIMED, MATCHED = 10, 40, 6
PIXELS = 2


def median_ms(call: Callable[[object], object], images: Sequence[object]) -> float:
    times = []
    for image in images:
        started = time.perf_counter()
        call(image)
        times.append(time.perf_counter() - started)
    return statistics.median(times[WARM_UP:]) * 1e3


def matching_share(results: list[list[np.ndarray]], references: list[list[np.ndarray]]) -> float:
    found = []
    for pair in zip(results, references, strict=True):
        boxes, wanted = (outputs[0].astype(np.float32) for outputs in pair)
        labels, wanted_labels = (next(y for y in each if y.dtype == np.int64) for each in pair)
        near = (np.abs(wanted[:, None] - boxes) <= PIXELS).all(2)
        found.extend((near & (wanted_labels[:, None] == labels)).any(1))
    return 100 * float(np.mean(found))


def profile(program: compiler.Program, feed: dict[str, np.ndarray]) -> list[str]:
    launches = program.profile(feed)
    kinds, kernels = collections.defaultdict(list), collections.defaultdict(list)
    for launch in launches:
        kinds[launch.kind].append(launch.ms)
        kernels[launch.name].append(launch)
    totals = (f"{kind} {sum(ms):.2f} ({len(ms)})" for kind, ms in kinds.items())
    lines = [f"  ms (launches): {', '.join(totals)}"]
    for same in sorted(kernels.values(), key=lambda same: -sum(each.ms for each in same))[:14]:
        operators = dict.fromkeys(origin.split()[0] for origin in same[0].origins)
        last = "".join(same[0].origins[-1:])[-44:]
        total = sum(each.ms for each in same)
        lines.append(f"  {total:.3f} x{len(same)} {same[0].name[:-12]} {last} {[*operators][:4]}")
    return lines


@torch.no_grad()
def measure(name: str, folder: Path, lock_path: Path, profiled: bool) -> str:
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    torch.backends.cudnn.benchmark = True
    path, replica, model = (
        folder / name / "model.onnx",
        replicas.REPLICAS[name],
        replicas.build(name),
    )
    images = [replica.sample(replica.shapes[0]) for _ in range(WARM_UP + TIMED)]
    feeds = [{"input": image.numpy()} for image in images]
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        session = replicas.reference(path)
        references = [session.run(None, feed) for feed in feeds[-MATCHED:]]
        started = time.perf_counter()
        program = compiler.compile(path, "cuda", "fp16", options=compiler.Options(cache=False))
        compile_s = time.perf_counter() - started
        for feed in feeds[:WARM_UP]:
            program.run(feed)
        megabytes = program.peak_device_bytes / 1e6
        model = model.to("cuda", torch.float16, memory_format=torch.channels_last)
        images = [x.to("cuda", torch.float16, memory_format=torch.channels_last) for x in images]
        theirs = [[y.cpu().numpy() for y in model(x)] for x in images[-MATCHED:]]

        fcntl.flock(lock, fcntl.LOCK_EX)
        ours_ms = median_ms(program.run, [program.to_device(feed) for feed in feeds])
        again_ms = statistics.median(program.benchmark(feeds[0], TIMED))
        eager_ms = median_ms(lambda x: (model(x), torch.cuda.synchronize()), images)
        ours = [program.run(feed) for feed in feeds[-MATCHED:]]
        details = profile(program, feeds[0]) if profiled else []
    shares = (f"{matching_share(each, references):.1f}" for each in (ours, theirs))
    summary = (
        f"{name}: {ours_ms:.2f} ms (again {again_ms:.2f}), eager {eager_ms:.2f} ms; "
        f"matched {'%, eager '.join(shares)}%; {megabytes:.0f} MB, "
        f"{program.host_reads} host reads, compiled in {compile_s:.1f} s"
    )
    return "\n".join([summary, *details])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("replicas", type=Path)
    parser.add_argument("--models", default=MODELS)
    parser.add_argument("--profile", action="store_true", help="add the time of kinds and kernels")
    args = parser.parse_args()
    names, failed = args.models.split(","), False
    print(torch.cuda.get_device_name())
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(len(names), multiprocessing.get_context("spawn")) as pool,
    ):
        settings = args.replicas, Path(scratch, "gpu.lock"), args.profile
        for name, job in [(name, pool.submit(measure, name, *settings)) for name in names]:
            try:
                print(job.result(), flush=True)
            except Exception as error:
                print(f"{name}: FAILED {type(error).__name__}: {error}", flush=True)
                failed = True
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
