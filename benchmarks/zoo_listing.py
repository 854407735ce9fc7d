"""Time `farm sweep zoo:all --dry-run` against a loopback hub that lists the whole zoo.

    python -m benchmarks.zoo_listing FILES_TSV

FILES_TSV has a header, and then the path, size and sha256 of each of the zoo's files.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from model_zoo import ZOO_REPO, format_size
from tests.hub import serve_hub

DRY_RUN = [sys.executable, "-m", "farm", "sweep", "zoo:all", "--dry-run", "--format", "json"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    rows = [line.split("\t") for line in arguments.files.read_text().splitlines()[1:]]
    seconds = []
    with serve_hub({ZOO_REPO: [(path, int(size), sha256) for path, size, sha256 in rows]}) as hub:
        for _ in range(arguments.repeats):
            with tempfile.TemporaryDirectory() as empty:
                environment = os.environ | {"HF_ENDPOINT": hub.url, "FARM_CACHE": empty}
                start = time.perf_counter()
                printed = subprocess.check_output(DRY_RUN, env=environment, cwd=empty)
                seconds.append(time.perf_counter() - start)
    processor = os.times().children_user + os.times().children_system
    plan = json.loads(printed)
    names = {model["name"] for model in plan["models"]}
    listed = sum(path.endswith(".onnx") for path, _, _ in rows)
    print(
        f"{listed} models listed, {len(names)} names, {plan['jobs']} jobs, "
        f"{format_size(plan['download_bytes'])} to download\n"
        f"median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s; "
        f"{processor / len(seconds):.2f} s of processor time a run"
    )


if __name__ == "__main__":
    main()
