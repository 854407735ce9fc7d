"""Time and memory of the reading commands on a simulated year of nights.

python benchmarks/history_cost.py FOLDER [--nights 365] [--models 2325]

The database is made in FOLDER once. The page, the site and a picture of it are left there. The
site's views are timed in Chromium, so run this from the root of the checkout.
"""

import argparse
import hashlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from farm.store import Run, RunState, Store
from reports.signatures import signature_key
from tests.reports import browser

FAMILIES = ["resnet", "efficientnet", "vit", "swin", "convnext", "bert", "densenet", "regnet"]
OPERATORS = ["DeformConv", "GridSample", "STFT", "Einsum", "RoiAlign", "Unique"]
_NOW = "return performance.now()"
COLUMNS = (
    "run_id, model, target, precision, engine, hardware, cores, reference, shapes, model_sha256, "
    "source, code_hash, program_size, recompiles, spills, "
    "status, stage, category, message, signature, compile_s, latency_ms, rel_error"
)


def fault(job, value):
    """Status, stage, category and message. Some messages differ every night, as real ones do."""
    operator = OPERATORS[job // 2 % len(OPERATORS)]
    refusal = ("error", "parse", "unsupported_operator", f"{operator} node 'n{job}': no importer")
    return [
        refusal,
        refusal,
        refusal,
        ("inaccurate", "verify", "mismatch", f"output 'y' differs: relative error {value:.2f}"),
        ("error", "optimize", "shape", f"Reshape node 'r{job}': cannot take [1, {job}] to [7]"),
        ("crash", "run", "crash", "killed by SIGSEGV"),
        ("timeout", "codegen", "timeout", "no result after 600 s"),
    ][job // 2 % 7]


def simulate(path, nights, models):
    random = np.random.default_rng(0)
    jobs = 2 * models
    end = datetime.now(UTC) - timedelta(hours=6)
    runs = [
        Run(
            name=f"nightly-{night + 1}",
            started=end - timedelta(days=nights - 1 - night),
            state=RunState.FINISHED,
            commit=hashlib.sha1(bytes(night)).hexdigest(),
            jobs=jobs,
        )
        for night in range(nights)
    ]
    with Store.open(str(path)) as store:
        store.import_runs((run, []) for run in runs)

    # A tenth of the models fail, most until some night. A few break, or slow, in the last week.
    fails_until = np.where(random.random(models) < 0.15, random.integers(0, 2 * nights, models), 0)
    fails_until = np.repeat(fails_until, 2)
    fails_until[1::48] = 2 * nights  # Some fail at fp16 alone.
    fails_from = np.full(jobs, nights)
    fails_from[random.choice(jobs, 3)] = nights - 2
    slows_from = np.full(jobs, nights)
    slows_from[random.choice(jobs, 3)] = nights - 5
    base = np.repeat(random.lognormal(1, 0.8, models), 2) * np.tile([1, 0.45], models)
    names = [f"{FAMILIES[model % 8]}_{model}_Opset17" for model in range(models)]
    digests = [hashlib.sha256(name.encode()).hexdigest() for name in names]
    shapes = json.dumps({"input": [1, 3, 224, 224]})

    def row(night, job, noise):
        name, half = names[job // 2], job % 2
        what = [night + 1, name, "hip", ("fp32", "fp16")[half], "compiler", "a simulated GPU", 8]
        what += ["onnxruntime", shapes, digests[job // 2], f"zoo:{name}", f"{job}-{night // 3}"]
        what += [50_000 + job, 0, 0]
        if night < fails_until[job] or night >= fails_from[job]:
            failure = fault(job, noise[0])
            return [*what, *failure, signature_key(name, *failure), None, None, None]
        latency = base[job] * noise[0] * (1.2 if night >= slows_from[job] else 1)
        figures = [(1 + base[job - half] / 2) * noise[1], latency, (4e-7, 9e-4)[half]]
        return [*what, "pass", None, None, None, None, *figures]

    insert = f"INSERT INTO results ({COLUMNS}) VALUES ({', '.join('?' * 23)})"
    with closing(sqlite3.connect(path)) as database, database:
        for night in range(nights):
            noise = random.normal(1, 0.03, (jobs, 2))
            noise *= np.where(
                random.random((jobs, 2)) < 0.002, random.uniform(1.2, 2, (jobs, 2)), 1
            )
            database.executemany(insert, (row(night, job, noise[job]) for job in range(jobs)))


def measure(arguments, repeats=3):
    """The best wall-clock and processor seconds, and the peak megabytes."""
    samples = []
    for _ in range(repeats):
        start = time.perf_counter()
        command = [sys.executable, "-m", "farm", *arguments]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"farm {' '.join(arguments)} failed")
        seconds = time.perf_counter() - start
        samples.append((seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
    return np.min(samples, axis=0)


def time_views(index, run):
    """The best of three loads of each view in a fresh page, and a picture of the overview."""
    views = {
        "overview": {},
        "a search": {"models.search": "resnet_1"},
        "a run": {"view": "run", "name": run},
        "a model": {"view": "model", "name": "resnet_0_Opset17"},
    }
    with tempfile.TemporaryDirectory() as profile, browser.start(profile) as driver:
        reader = browser.Reader(driver, index.absolute().as_uri())
        for name, state in views.items():
            seconds = []
            for _ in range(3):
                driver.get("about:blank")
                seconds.append(reader.open(**state).driver.execute_script(_NOW) / 1e3)
            print(f"the site: {name:<22}{min(seconds):>8.2f}")
        reader.open(**{"models.show": "worse", "models.sort": "findings"})
        driver.save_screenshot(index.parent.with_suffix(".png"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--models", type=int, default=2325)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    database = options.folder / f"{options.nights}x{options.models}.db"
    if not database.exists():
        simulate(database, options.nights, options.models)
    os.environ["FARM_DB"] = str(database)

    page = options.folder / "report.html"
    print(f"{'command':<32}{'wall s':>8}{'cpu s':>8}{'MB':>6}")
    for command in ("--help", "report --since 7d", "triage", "report --since 7d --format html"):
        output = ["--output", str(page)] * command.endswith("html")
        wall, processor, megabytes = measure([*command.split(), *output])
        print(f"{command:<32}{wall:>8.2f}{processor:>8.2f}{megabytes:>6.0f}")
    print(f"{page}: {page.stat().st_size / 1e6:.1f} MB")

    site = options.folder / "site"
    publish = ["publish", str(site), "--since", "7d", "--repo-url", "https://example.com/compiler"]
    wall, processor, megabytes = measure(publish, repeats=1)
    print(f"{'publish --since 7d':<32}{wall:>8.2f}{processor:>8.2f}{megabytes:>6.0f}")
    print(f"{site}: {sum(path.stat().st_size for path in site.rglob('*.*')) / 1e6:.0f} MB")
    time_views(site / "index.html", f"nightly-{options.nights}")


if __name__ == "__main__":
    main()
